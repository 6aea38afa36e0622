"""DecentralizedOptimizer, with ranks as threads and under torchrun."""

import io
import re
import sys

import pytest
import torch
from torch import nn

import gradwire
from small_data import write_small_data_set
from support import (
    MixedTypes,
    adamw,
    assert_close,
    digest,
    fit,
    loss_of,
    new_model,
    new_sgd,
    on_ranks,
)
from tools.loopback import peer_groups
from tools.processes import ROOT, output_of

FIXTURES = ROOT / "tests/fixtures/v1/decentralized"
SAVED = {
    "choco": {"overlap": True, "density": 0.2, "consensus_stepsize": 0.9},
    "deepsqueeze": {"consensus_stepsize": 0.9},
    "dcd": {},
    "ecd": {},
    "gossip": {"overlap": True},
    "relaysum-mix": {"overlap": True},
}


@pytest.fixture(scope="module")
def pair():
    with peer_groups(2) as groups:
        yield groups


def start(group, algorithm="choco", model=None, inner=new_sgd, **options):
    model = model or new_model(group.rank, width=4)
    optimizer = gradwire.DecentralizedOptimizer(
        inner(model), model, algorithm, group=group, **options
    )
    return optimizer, model


def test_gossip_among_two_is_sgd_on_the_mean_gradient(pair):
    def work(rank):
        optimizer, model = start(pair[rank], "gossip")
        schedule = torch.optim.lr_scheduler.StepLR(optimizer, 2, 0.5)
        with optimizer:
            for step in range(6):
                optimizer.zero_grad()
                optimizer.step(lambda step=step: loss_of(model, step, rank).backward())
                schedule.step()
        return model

    expected = new_model(0, width=4)
    sgd = new_sgd(expected)
    schedule = torch.optim.lr_scheduler.StepLR(sgd, 2, 0.5)
    for step in range(6):
        sgd.zero_grad()
        ((loss_of(expected, step, 0) + loss_of(expected, step, 1)) / 2).backward()
        sgd.step()
        schedule.step()
    for model in on_ranks(2, work):
        assert_close(model, expected, 1e-6)


def test_stats_count_real_bytes_and_the_distance(pair):
    def work(rank):
        optimizer, model = start(pair[rank], model=new_model(rank, width=2000))
        with optimizer:
            before = optimizer.stats()["bytes_sent"]
            fit(optimizer, model, 10, rate=0.001)
            return optimizer.stats(), before

    (stats, before), _ = on_ranks(2, work)
    signs = 26 * 2000 / 8
    assert signs < (stats["bytes_sent"] - before) / 10 < signs + 200
    assert stats["steps"] == 10
    assert stats["neighbour_distance"] > 0


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_resumed_run_has_the_same_bits(pair, dtype):
    def work(rank):
        def begin(seed):
            model = new_model(seed, width=4).to(dtype)
            model.register_forward_pre_hook(lambda _, inputs: inputs[0].to(dtype))
            return start(pair[rank], "choco", model, lambda m: adamw(m.parameters()), overlap=True)

        saved = io.BytesIO()
        optimizer, first = begin(0)
        with optimizer:
            fit(optimizer, first, 3)
            torch.save(optimizer.state_dict(), saved)
            fit(optimizer, first, 6)
        assert optimizer.state_dict()["gradwire_decentralized"]["steps"] == 6
        optimizer, second = begin(5)
        with optimizer:
            optimizer.load_state_dict(torch.load(io.BytesIO(saved.getvalue()), weights_only=True))
            fit(optimizer, second, 6)
        return {digest(first), digest(second)}

    assert len(set.union(*on_ranks(2, work))) == 1


def run_from(groups, algorithm, states=None):
    """Each rank's state at step 3, or the given one, and the weights at step 6."""

    def work(rank):
        optimizer, model = start(groups[rank], algorithm, **SAVED[algorithm])
        with optimizer:
            if states:
                optimizer.load_state_dict(states[rank])
            fit(optimizer, model, 3)
            state = optimizer.state_dict()
            fit(optimizer, model, 6)
        return state, gradwire.pack(list(model.parameters()))[0]

    return tuple(zip(*on_ranks(2, work), strict=True))


@pytest.mark.parametrize("algorithm", SAVED)
def test_states_of_version_1_still_load(pair, algorithm):
    """The fixture is `{name: run_from(pair, name) for name in SAVED}`."""
    states, expected = torch.load(FIXTURES / "states.pt", weights_only=True)[algorithm]
    torch.testing.assert_close(run_from(pair, algorithm, states)[1], expected, atol=1e-4, rtol=0)


def test_float64_and_complex_parameters_are_mixed(pair):
    def work(rank):
        optimizer, model = start(pair[rank], "gossip", MixedTypes())
        with optimizer:
            fit(optimizer, model, 1)
        return model

    expected = MixedTypes()
    ((loss_of(expected, 0, 0) + loss_of(expected, 0, 1)) / 2).backward()
    new_sgd(expected).step()
    for model in on_ranks(2, work):
        assert_close(model, expected, 1e-6)


def test_buffers_are_averaged_and_frozen_weights_only_copied(pair):
    def work(rank):
        model = nn.Sequential(new_model(rank, width=4), nn.BatchNorm1d(5))
        model.register_buffer("mask", torch.tensor([-torch.inf, 0.1]))
        frozen = model[0][0].weight.requires_grad_(False)
        optimizer, _ = start(pair[rank], "deepsqueeze", model)
        with optimizer:
            fit(optimizer, model, 3)
            own = model[1].running_mean.clone()
        assert torch.equal(frozen, new_model(0, width=4)[0].weight)
        assert torch.equal(model.mask, torch.tensor([-torch.inf, 0.1]))
        return own, model[1].running_mean

    (first, shared), (second, _) = on_ranks(2, work)
    assert not torch.equal(first, second)
    torch.testing.assert_close(shared, (first + second) / 2)


def test_an_overflow_skips_only_the_local_step_and_nan_changes_nothing(pair):
    def work(rank):
        optimizer, model = start(pair[rank], "gossip")
        with optimizer:
            before = digest(model)
            (loss_of(model, 0, rank) * torch.nan).backward()
            with pytest.raises(gradwire.NotFiniteError, match=r"0\.weight"):
                optimizer.step()
            assert digest(model) == before
            optimizer.zero_grad()
            scaler = torch.amp.GradScaler("cpu")
            scaler.scale(loss_of(model, 0, rank) * (torch.inf if rank else 1)).backward()
            scaler.step(optimizer)
            return model, optimizer.steps

    expected = new_model(0, width=4)
    loss_of(expected, 0, 0).backward()
    new_sgd(expected, lr=0.025).step()
    for model, steps in on_ranks(2, work):
        assert steps == 1
        assert_close(model, expected, 1e-6)


def test_other_models_states_and_step_counts_are_refused(pair):
    def work(rank):
        with pytest.raises(gradwire.MismatchError, match=r'rank 1 has parameter="0.weight" \[5, '):
            start(pair[rank], model=new_model(0, width=4 + rank))
        optimizer, model = start(pair[rank], "dcd")
        with pytest.raises(gradwire.MismatchError, match="not a DecentralizedOptimizer's"):
            optimizer.load_state_dict(new_sgd(model).state_dict())
        with pytest.raises(gradwire.MismatchError, match="algorithm=choco"):
            optimizer.load_state_dict(torch.load(FIXTURES / "states.pt")["choco"][0][rank])
        with pytest.raises(gradwire.MismatchError, match="a sync or close"), optimizer:
            fit(optimizer, model, 2 + rank)

    on_ranks(2, work)


def test_the_example_runs_under_torchrun(tmp_path):
    data = write_small_data_set(tmp_path / "data", images=8192)
    torchrun = ["-m", "torch.distributed.run", "--standalone", "--local-addr", "127.0.0.1"]
    example = [ROOT / "examples/serverless.py", "--data", data, "--epochs", 1]
    printed = output_of(sys.executable, *torchrun, "--nproc-per-node", 2, *example)
    assert float(re.search(r"test accuracy (.*)%", printed)[1]) > 70
