"""The plans, and exchanges in fragments."""

import copy
import re
import time

import pytest
import torch
from torch import nn

import gradwire
from proxy import Proxy
from support import adamw, attach, digest, export, fit, loss_of, new_model, new_sgd, on_ranks

LARGE = 8_000_000


def flat_model(elements=LARGE):
    model = nn.ParameterList([torch.zeros(elements), torch.zeros(10)])
    model[1].requires_grad_(False)  # It does not count.
    return model


def sgd(parameters):
    return torch.optim.SGD(parameters, 0.1, momentum=0.9)


def take_steps(optimizer, model, steps):
    for _ in range(steps):
        model[0].grad = torch.linspace(-1, 1, len(model[0]))
        optimizer.step()


@pytest.mark.parametrize(
    ("elements", "make", "options", "rounds"),
    [
        (LARGE, adamw, {}, 1),
        (LARGE, sgd, {}, 1),
        (LARGE, sgd, {"quorum": 1}, 1),
        (LARGE - 1, adamw, {}, 4),
        (100, sgd, {}, 8),
        (100, sgd, {"overlap": True}, 4),
        (100, sgd, {"plan": " Far"}, 1),
        (LARGE, adamw, {"plan": "sparse"}, 4),
        (LARGE, adamw, {"overlap": False}, 4),
        (LARGE, adamw, {"traffic": 4}, 4),
        (LARGE, adamw, {"traffic": 4, "local_steps": 8}, 1),
        (100, adamw, {"traffic": 2}, 8),
        (LARGE, adamw, {"outer_optimizer": "nesterov"}, 4),
        (LARGE, sgd, {"density": 1}, 8),
    ],
)
def test_a_large_model_with_no_tuning_gets_the_plan_far(elements, make, options, rounds):
    model = flat_model(elements)
    with gradwire.Optimizer(make(model.parameters()), model, **options) as optimizer:
        take_steps(optimizer, model, 8)
        assert optimizer.stats()["round"] == rounds


def test_a_plan_that_cannot_be_followed_is_refused():
    model = new_model()
    with pytest.raises(ValueError, match=r"plan.*near"):
        gradwire.Optimizer(new_sgd(model), model, plan="fast")
    with pytest.raises(ValueError, match='is for the recipe "delta"'):
        gradwire.Optimizer(new_sgd(model), model, plan="far", recipe="dgc")


@pytest.mark.parametrize(
    ("elements", "make", "options", "density"),
    [
        (1000, sgd, {}, 1 / 8),
        (1000, adamw, {}, 1 / 4),
        (2**19, sgd, {}, 1 / 32),
        (2**22, sgd, {}, 0.005),
        (2**22, adamw, {}, 0.043),
        (1000, sgd, {"traffic": 0.25}, 1 / 32),
        (1000, adamw, {"traffic": 4}, 1 / 2),
        (1000, sgd, {"traffic": 100}, 1),
        (1000, sgd, {"plan": "near", "pull_density": 0.01}, 0.005),
        (1000, sgd, {"density": 0.01, "guard": 8}, 0.01),
        (1000, sgd, {"plan": "near", "density": 0.01, "traffic": 2}, 0.01),
        (1000, sgd, {"plan": "sparse", "warmup_steps": 0, "traffic": 2}, 0.002),
    ],
)
def test_the_density_follows_the_models_size_and_the_traffic(elements, make, options, density):
    model = flat_model(elements)
    with gradwire.Optimizer(make(model.parameters()), model, **options) as optimizer:
        take_steps(optimizer, model, 2)
        assert optimizer.stats()["density"] == pytest.approx(density)


@pytest.mark.parametrize("traffic", [0, -1, float("nan"), float("inf")])
def test_impossible_traffic_is_refused(traffic):
    model = new_model()
    with pytest.raises(ValueError, match="traffic is"):
        gradwire.Optimizer(new_sgd(model), model, traffic=traffic)


@pytest.mark.parametrize("elements", [100, LARGE])
@pytest.mark.parametrize("make", [sgd, adamw])
def test_a_job_with_the_plan_sparse_keeps_it(start, make, elements):
    shards = start()
    model = flat_model(elements)
    with attach(shards, make(model.parameters()), model, plan="sparse") as optimizer:
        take_steps(optimizer, model, 2)
        state, rounds = copy.deepcopy(optimizer.state_dict()), optimizer.round
    with attach(shards, make(model.parameters()), model, if_exists="resume") as optimizer:
        optimizer.load_state_dict(state)
        take_steps(optimizer, model, 2)
        assert (optimizer.steps, optimizer.round) == (4, 2 * rounds)


@pytest.mark.parametrize("make", [sgd, adamw])
def test_a_state_with_the_plan_sparse_loads_whole_into_a_new_job(make):
    model = flat_model()
    with gradwire.Optimizer(make(model.parameters()), model, plan="sparse") as optimizer:
        take_steps(optimizer, model, 2)
        state, weights = copy.deepcopy(optimizer.state_dict()), digest(model.state_dict())
    model = flat_model()
    inner = make(model.parameters())
    with gradwire.Optimizer(inner, model) as optimizer:
        optimizer.load_state_dict(state)
        assert (optimizer.steps, digest(model.state_dict())) == (2, weights)
        before, after = (
            each["gradwire"]["tensors"]["0"] for each in (state, optimizer.state_dict())
        )
        assert after["residual"].equal(before["residual"])
        if make is sgd:
            assert inner.state[model[0]]["momentum_buffer"].equal(before["momentum"])
        rounds = optimizer.round
        take_steps(optimizer, model, 8)
        assert (optimizer.steps, optimizer.round) == (10, rounds + 1)


def test_a_fitted_plan_suits_a_slow_link_and_outlives_the_shard(start, capfd):
    """A round takes 20 times as long as a step, or longer on a busy machine."""
    (shard,) = start()

    def work(rank):
        model = new_model(width=512)
        with attach([proxy], adamw(model.parameters()), model, rank, 2, plan="fit") as optimizer:
            fit(optimizer, model, 160, rate=0.02)
            if rank == 0:
                shard.kill()
                shard.start()
            before = optimizer.round
            fit(optimizer, model, 160 + 64, rate=0.02)
            rounds = optimizer.round - before
        return digest(model), rounds

    with Proxy(shard.address, delay=0.05) as proxy:
        ((_, rounds),) = set(on_ranks(2, work))
    (steps,) = set(re.findall(r'set plan="far", local_steps=(\d+)', capfd.readouterr().err))
    assert int(steps) > 8
    assert abs(rounds - 64 / int(steps)) < 1


@pytest.mark.parametrize("overlap", [False, True])
def test_fragments_learn_and_repeat_whatever_the_timing(start, overlap):
    def run(slow_rank):
        shards = start(2, name=f"fleet{slow_rank}")
        options = {"fragments": 3, "local_steps": 1, "overlap": overlap, "density": 0.2}

        def work(rank):
            model = new_model()
            with attach(shards, adamw(model.parameters()), model, rank, 2, **options) as optimizer:
                pause = (lambda _: time.sleep(0.002)) if rank == slow_rank else None
                fit(optimizer, model, 61, pause, rate=0.02)
            assert loss_of(model, 0, 0) < 0.5 * loss_of(new_model(), 0, 0)
            return digest(model)

        return on_ranks(2, work)

    assert len({*run(0), *run(1)}) == 1


def test_a_round_carries_one_fragment_and_closing_carries_the_rest(start, tmp_path):
    shards = start()
    model, alone = new_model(), new_model()
    options = {"fragments": 2, "local_steps": 1, "density": 1}
    with attach(shards, adamw(model.parameters()), model, **options) as optimizer:
        fit(optimizer, model, 1)
        shared = export(shards, tmp_path / "out")[1]
        moved = {name for name, each in alone.named_parameters() if not shared[name].equal(each)}
        assert moved == {"0.weight"}
        fit(optimizer, model, 7)
    plain = adamw(alone.parameters())
    for step in range(7):
        plain.param_groups[0]["lr"] = 0.05 / (1 + step) ** 0.5
        plain.zero_grad()
        loss_of(alone, step, 0).backward()
        plain.step()
    torch.testing.assert_close(model.state_dict(), alone.state_dict())


def test_ranks_that_compress_nothing_must_agree_on_overlap(start):
    shards = start()
    options = {"recipe": "delta", "local_steps": 1, "density": 1}
    first, second = new_model(), new_model()
    with (
        attach(shards, adamw(first.parameters()), first, 0, 1, overlap=True, **options),
        pytest.raises(gradwire.MismatchError, match="overlap"),
    ):
        attach(shards, adamw(second.parameters()), second, 1, 2, **options)


@pytest.mark.parametrize("ending", ["close", "flush"])
@pytest.mark.parametrize("steps", [5, 45, 48])
def test_a_short_run_ends_with_most_of_its_progress(start, steps, ending):
    """At so low a rate a worker hardly makes up for its residual, so settling loses some."""

    def run(name, **options):
        def work(rank):
            model = new_model(width=512)
            inner = adamw(model.parameters())
            with attach(shards, inner, model, rank, 2, job=name, plan="far", **options) as ours:
                fit(ours, model, steps, rate=0.001)
                if ending == "flush":
                    ours.flush()
                    saved = digest(model.state_dict())
            assert ours.steps == steps
            assert ending != "flush" or digest(model) == saved
            return loss_of(new_model(width=512), 1000, 0).item() - loss_of(model, 1000, 0).item()

        (progress,) = set(on_ranks(2, work))
        return progress

    shards = start(2)
    assert run("sparse") > 0.75 * run("dense", density=1, outer_lr=2**0.5)
    model = new_model(width=512)
    options = {"job": "sparse", "plan": "far", "if_exists": "resume"}
    with attach(shards, adamw(model.parameters()), model, **options) as optimizer:
        assert optimizer.steps == steps


MAKERS = {"adamw": lambda model: adamw(model.parameters()), "sgd": new_sgd}


@pytest.mark.parametrize(("steps", "fragments"), [(5, 1), (45, 1), (48, 1), (64, 2)])
@pytest.mark.parametrize("kind", MAKERS)
def test_a_short_run_ends_at_the_mean_of_the_workers_own_weights(start, steps, fragments, kind):
    shards, options = start(2), {"plan": "far", "overlap": False, "fragments": fragments}

    def work(rank):
        model = new_model(width=512)
        with attach(shards, MAKERS[kind](model), model, rank, 4, **options) as optimizer:
            fit(optimizer, model, steps, rate=0.003)
            own = flat(model)
            model.eval()
            shared = flat(model)
            model.train()
            loss_of(model, 0, 0)
        return own, shared, flat(model)

    def flat(model):
        return torch.nn.utils.parameters_to_vector(model.parameters()).detach()

    own, shared, last = zip(*on_ranks(4, work), strict=True)
    mean = torch.stack(own).mean(0)
    assert all(each.equal(last[0]) for each in last)
    assert (last[0] - mean).norm() < 0.35 * (shared[0] - mean).norm()


@pytest.mark.parametrize("kind", MAKERS)
def test_a_shard_that_is_killed_after_a_flush_changes_no_bit(start, kind):
    def run(name, kills):
        shards, models = start(name=name), (new_model(), new_model())
        ranks = on_ranks(
            2, lambda r: attach(shards, MAKERS[kind](models[r]), models[r], r, 2, plan="far")
        )
        on_ranks(2, lambda r: (fit(ranks[r], models[r], 45, rate=0.003), ranks[r].flush()))
        if kills:
            shards[0].kill()
            shards[0].start()
        on_ranks(2, lambda r: (fit(ranks[r], models[r], 70, rate=0.003), ranks[r].close()))
        return digest(models[0])

    assert run("killed", kills=True) == run("undisturbed", kills=False)


@pytest.mark.parametrize("flushes", [False, True])
@pytest.mark.parametrize("steps", [60, 64])
@pytest.mark.parametrize("kind", MAKERS)
def test_a_short_run_that_resumes_only_to_close_ends_as_it_did(start, kind, steps, flushes):
    shards, states = start(), {}

    def work(rank):
        model = new_model()
        options = {"plan": "far", "if_exists": "resume"}
        with attach(shards, MAKERS[kind](model), model, rank, 2, **options) as optimizer:
            if rank in states:
                optimizer.load_state_dict(states[rank])
            else:
                fit(optimizer, model, steps, rate=0.003)
                if flushes:
                    optimizer.flush()
                assert optimizer.checkpoint()
                states[rank] = optimizer.state_dict()
        return digest(model)

    assert on_ranks(2, work) == on_ranks(2, work)


def test_a_short_run_leaves_a_tensor_that_it_has_frozen_alone(start):
    model = new_model()
    with attach(start(), new_sgd(model), model, plan="far", overlap=False) as optimizer:
        fit(optimizer, model, 16)
        model[0].weight.requires_grad_(False)
        fit(optimizer, model, 32)
        frozen = model[0].weight.detach().clone()
    assert model[0].weight.equal(frozen)


def test_what_one_rank_saved_is_what_a_short_run_ends_with(start):
    shards = start()

    def work(rank):
        model = new_model()
        with attach(shards, adamw(model.parameters()), model, rank, 2, plan="far") as optimizer:
            fit(optimizer, model, 16)
            saved = [digest(model.state_dict())] if rank == 0 else []
        return [*saved, digest(model)]

    assert len({each for digests in on_ranks(2, work) for each in digests}) == 1


def test_a_state_takes_the_local_steps_of_each_job_that_loads_it():
    state, model = None, new_model()
    for plan, steps, rounds in [("far", 11, 1), ("near", 20, 4), ("far", 37, 6), ("sparse", 48, 9)]:
        with gradwire.Optimizer(adamw(model.parameters()), model, plan=plan) as optimizer:
            if state:
                optimizer.load_state_dict(state)
            fit(optimizer, model, steps)
            assert (optimizer.steps, optimizer.round) == (steps, rounds)
            state = copy.deepcopy(optimizer.state_dict())


def test_a_worker_with_other_traffic_is_told_the_jobs(start):
    shards, model = start(), new_model()
    attach(shards, new_sgd(model), model, traffic=2).close()
    with pytest.raises(gradwire.MismatchError, match="traffic is 1 in this worker but 2"):
        attach(shards, new_sgd(model), model, if_exists="resume")


def test_a_worker_with_another_plan_is_told_the_jobs(start):
    shards, model = start(), new_model()
    attach(shards, adamw(model.parameters()), model, plan="far").close()
    with pytest.raises(gradwire.MismatchError, match='it has plan="far"'):
        attach(shards, adamw(model.parameters()), model, if_exists="resume")


@pytest.mark.parametrize(("kind", "plain"), [(torch.optim.Muon, True), (torch.optim.AdamW, False)])
def test_the_plan_far_lengthens_only_steps_that_noise_shortens(start, kind, plain):
    def run(**options):
        def work(rank):
            model = new_model()
            inner = kind([model[0].weight, model[2].weight], 0.01)
            with attach(shards, inner, model, rank, 2, plan="far", **options) as optimizer:
                fit(optimizer, model, 24)
            return digest(model)

        return on_ranks(2, work)

    shards = start()
    assert (run(job="default") == run(job="plain", outer_lr=1, lookahead=0)) == plain
