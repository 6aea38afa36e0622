"""Under "delta", a rank that evaluates or saves by itself gets the job's weights."""

import copy
import io
import threading
from functools import partial

import pytest
import safetensors.torch
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import gradwire
from schemes import Scheme, plain_run
from support import adamw, cli, digest, loss_of, new_model
from tools.processes import servers

PROBE = torch.linspace(-1, 1, 60).view(3, 20)


@pytest.fixture(params=["delta", "overlap"])
def scheme(request, start):
    return Scheme(request.param, start)


def by_state_dict(model):
    (other := new_model()).load_state_dict(model.state_dict())
    return other(PROBE)


def by_a_part(model):
    (other := new_model())[2].load_state_dict(model[2].state_dict())
    other[0].load_state_dict(model[0].state_dict())
    return other(PROBE)


def by_pickling(model):
    torch.save(model, file := io.BytesIO())
    assert b"gradwire" not in file.getvalue()
    return torch.load(io.BytesIO(file.getvalue()), weights_only=False)(PROBE)


def by_copying(model):
    return copy.deepcopy(model)(PROBE)


def by_eval(model):
    try:
        return model.eval()(PROBE)
    finally:
        model.train()


def by_no_grad(model):
    with torch.no_grad():
        return model(PROBE)


def by_inference_mode(model):
    with torch.inference_mode():
        return model(PROBE)


LOOKS = [by_state_dict, by_a_part, by_pickling, by_copying, by_eval, by_no_grad, by_inference_mode]


def test_every_way_to_look_shows_the_jobs_weights_and_changes_no_bit(scheme):
    seen = {}
    barrier = threading.Barrier(2, timeout=120)

    def work(optimizer, model, looks):
        for step in range(2 * len(LOOKS) + 4):
            optimizer.zero_grad()
            loss_of(model, step, optimizer.rank).backward()
            optimizer.step()
            # Each rank in turn, while the other waits for it.
            for rank in range(2) if looks and step < 2 * len(LOOKS) else ():
                if optimizer.rank == rank:
                    seen[step, rank] = (by_no_grad if rank else LOOKS[step // 2])(model).clone()
                barrier.wait()

    looked = scheme.run(partial(work, looks=True))
    assert all(torch.equal(seen[step, 0], seen[step, 1]) for step in range(2 * len(LOOKS)))
    assert not torch.equal(seen[2, 0], seen[4, 0])
    assert digest(looked) == digest(scheme.run(partial(work, looks=False)))


def test_looking_between_forward_and_backward_changes_no_bit(scheme):
    def work(optimizer, model, looks):
        for step in range(8):
            optimizer.zero_grad()
            hidden = checkpoint(model[0], PROBE.clone().requires_grad_(), use_reentrant=True)
            loss = model[2](hidden).square().mean() + loss_of(model, step, optimizer.rank)
            if looks and step == 5:
                seen.append(digest(model.state_dict()))
                by_no_grad(model)
                by_eval(model)
            loss.backward()
            optimizer.step()

    seen = []
    assert digest(scheme.run(partial(work, looks=True))) == digest(
        scheme.run(partial(work, looks=False))
    )
    assert seen[0] == seen[1]


def test_a_model_that_trains_in_eval_mode_trains_as_any_other(scheme):
    work = partial(plain_run, steps=8)
    assert digest(scheme.run(work, lambda: new_model().eval())) == digest(scheme.run(work))


@pytest.mark.parametrize("steps", [8, 9])
def test_the_last_save_is_what_the_job_ends_with(scheme, tmp_path, steps):
    saved = {}

    def build():
        return new_model().insert(1, nn.BatchNorm1d(64))

    def work(optimizer, model):
        plain_run(optimizer, model, steps)
        if optimizer.rank == 0:
            both = {"model": model.state_dict(), "optimizer": optimizer.state_dict()}
            saved.update(copy.deepcopy(both["model"]))

    model = scheme.run(work, build)
    path = tmp_path / "model.safetensors"
    assert cli("export", "--servers", servers(scheme.shards), "--job", "run1", path)[0] == 0
    assert digest(saved) == digest(model.state_dict()) == digest(safetensors.torch.load_file(path))


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "error::UserWarning")
def test_the_model_still_compiles_and_is_left_as_it_was():
    model = new_model()
    with gradwire.Optimizer(adamw(model.parameters()), model) as optimizer:
        compiled = torch.compile(model, backend="eager", fullgraph=True)
        plain_run(optimizer, compiled, 3)
        assert torch.equal(by_no_grad(compiled), by_state_dict(model))
        assert torch.equal(by_no_grad(torch.jit.script(model)), by_state_dict(model))
    assert not {"train", "state_dict", "__getstate__"} & vars(model).keys()


@pytest.mark.parametrize("overlap", [False, True])
def test_a_model_whose_optimizer_is_dropped_has_the_jobs_weights(overlap):
    model = new_model()
    optimizer = gradwire.Optimizer(adamw(model.parameters()), model, overlap=overlap)
    plain_run(optimizer, model, 5)
    shared = optimizer.state_dict()["gradwire"]["tensors"]["0.weight"]["weights"]
    assert not torch.equal(model[0].weight, shared)
    del optimizer
    assert torch.equal(model[0].weight, shared)
