"""An optimizer's state reaches other workers as plain data."""

import io
import random

import pytest
import torch

import gradwire
from gradwire import _plain_state
from support import adamw, attach, fit, new_model

STATE = {
    "state": {
        0: {"step": torch.tensor(3.0), "half": torch.ones(2, 3, dtype=torch.bfloat16).t()},
        1: {
            "empty": torch.ones(0, 2),
            "sparse": torch.eye(3).to_sparse(1),
            "phase": torch.tensor(1j),
        },
    },
    "param_groups": [{"betas": (0.9, 1 / 3), "most": float("inf"), "fused": None, "on": True}],
}


def test_a_state_comes_back_as_it_was():
    torch.testing.assert_close(_plain_state.loads(_plain_state.dumps(STATE)), STATE, rtol=0, atol=0)
    others = ["a\nb", torch.float16, torch.device("cpu"), torch.Size([2]), (1, [2]), {3}, 2**70]
    again = _plain_state.loads(_plain_state.dumps(others))
    assert (again, list(map(type, again))) == (others, list(map(type, others)))


def test_what_is_no_plain_data_is_refused_by_its_sender():
    with pytest.raises(gradwire.InvalidArgumentError, match="has a Random"):
        _plain_state.dumps({"state": random.Random()})


@pytest.mark.parametrize(
    "text",
    [
        "",
        "[" * 10**5,
        '{"tensor": ["torch.float32", [1099511627776]]}\nabcd',
        '{"tensor": ["torch.load", [1]]}\nabcd',
        '{"call": "print"}',
        '{"dict": [[[], 1]]}',
    ],
    ids=lambda text: text[:40],
)
def test_a_malformed_state_is_refused(text):
    with pytest.raises(gradwire.MismatchError, match="does not load"):
        _plain_state.loads(b"gwstate2" + text.encode())


def test_a_pickle_from_another_worker_is_never_loaded(start, monkeypatch):
    def pickled(state):
        torch.save(state, stream := io.BytesIO())
        return stream.getvalue()

    def worker(**options):
        model = new_model()
        return attach(shards, adamw(model.parameters()), model, recipe="gradient", **options), model

    shards = start()
    monkeypatch.setattr(_plain_state, "dumps", pickled)
    monkeypatch.setattr(torch, "load", lambda *_, **__: pytest.fail("it was unpickled"))
    optimizer, model = worker()
    with optimizer:
        fit(optimizer, model, 2)
    with pytest.raises(gradwire.DeniedError, match="pickle"):
        worker(if_exists="resume")
