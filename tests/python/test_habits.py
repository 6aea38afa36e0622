"""What training scripts do around their steps, and DDP takes in its stride."""

import copy
import threading

import pytest
import torch
from torch import nn
from torch.nn.utils import clip_grad_norm_, get_total_norm, prune

import gradwire
from schemes import SCHEMES, SGD, Scheme, plain_run
from support import adamw, assert_close, attach, digest, job_status, loss_of, new_model


@pytest.fixture(params=SCHEMES)
def scheme(request, start):
    return Scheme(request.param, start)


def with_norm():
    return new_model().insert(1, nn.BatchNorm1d(64))


@pytest.mark.parametrize("exact", [False, True])
@pytest.mark.parametrize("habit", ["skips", "mends", "steps"])
def test_a_norm_that_is_not_finite_on_one_rank_holds_nobody_up(scheme, habit, exact):
    barrier = threading.Barrier(2, timeout=120)

    def work(optimizer, model):
        for step in range(8):
            model.zero_grad()
            spoiled = optimizer.rank == 1 and step in (2, 3, 5)
            (loss_of(model, step, optimizer.rank) * (torch.nan if spoiled else 1)).backward()
            if clip_grad_norm_(model.parameters(), 1).isfinite():
                optimizer.step()
            elif habit == "mends":
                for parameter in model.parameters():
                    parameter.grad.nan_to_num_()
                optimizer.step()
            elif habit == "steps":
                with pytest.raises(gradwire.NotFiniteError):
                    optimizer.step()
            barrier.wait()
        assert optimizer.steps == 8

    assert all(p.isfinite().all() for p in scheme.run(work, exact=exact).parameters())


def test_the_norm_of_detached_gradients_is_that_of_the_mean(start):
    def work(optimizer, model):
        loss_of(model, 0, optimizer.rank).backward()
        norms.append(get_total_norm([p.grad.detach() for p in model.parameters()]))
        optimizer.step()

    norms, model = [], new_model()
    Scheme("dgc", start).run(work, exact=True)
    ((loss_of(model, 0, 0) + loss_of(model, 0, 1)) / 2).backward()
    torch.testing.assert_close(norms, [get_total_norm([p.grad for p in model.parameters()])] * 2)


def test_weights_stay_pruned_while_their_gradients_are_masked(scheme):
    def work(optimizer, model):
        weight = model[0].weight
        plain_run(optimizer, model, 21)
        for rows in (slice(0, 8), slice(8, 10)):
            weight.data[rows] = 0
            optimizer.state.clear()
            for step in range(15):
                optimizer.zero_grad()
                loss_of(model, step, optimizer.rank).backward()
                weight.grad[: rows.stop] = 0
                optimizer.step()

    if scheme.name == "gradient":  # Its residual is a gradient, which no mask of a later one stops.
        scheme.compressed = scheme.exact
    weight = scheme.run(work).get_parameter("0.weight")
    assert not weight[:10].any()
    assert weight[10:].all()


def test_torchs_pruning_gives_every_rank_one_mask(scheme):
    def work(optimizer, model):
        plain_run(optimizer, model, 11)
        masks.append(prune.l1_unstructured(model[0], "weight", 0.5).weight_mask.clone())
        plain_run(optimizer, model, 4)

    masks = []
    scheme.run(work)
    assert torch.equal(*masks)


def test_masks_that_differ_are_not_averaged(start):
    def build():
        model = new_model()
        prune.identity(model[0], "weight")
        return model

    def work(optimizer, model):
        model[0].weight_mask[optimizer.rank] = 0
        plain_run(optimizer, model, 2)

    mask = Scheme("dgc", start).run(work, build)[0].weight_mask
    assert mask[:2, 0].tolist() == [0, 1]


@pytest.mark.parametrize("steps", [10, 11])
@pytest.mark.parametrize("habit", ["saves", "loads"])
def test_rank_0_has_the_last_word_on_the_buffers(scheme, habit, steps):
    def work(optimizer, model):
        plain_run(optimizer, model, 4)
        best = copy.deepcopy(model.state_dict())
        plain_run(optimizer, model, steps - 4)
        if optimizer.rank == 0:
            if habit == "loads":
                model.load_state_dict(best)
            kept.append((model, digest(best if habit == "loads" else model.state_dict())))

    kept = []
    scheme.run(work, with_norm, agree=False)
    ((model, expected),) = kept
    assert digest(model.state_dict()) == expected


def test_a_state_dict_outlasts_train_and_a_conversion_has_the_jobs_weights(start):
    def work(optimizer, model):
        plain_run(optimizer, model, 9)
        state = model.eval().state_dict()
        model.train()
        saved.append(digest(state))
        plain_run(optimizer, model, 2)
        halves.append(digest(model.half().float().state_dict()))

    saved, halves = [], []
    Scheme("delta", start).run(work, agree=False)
    assert saved[0] == saved[1]
    assert halves[0] == halves[1]


@pytest.mark.parametrize(
    "reset", [lambda o: o.state.clear(), lambda o: setattr(o, "state", type(o.state)(dict))]
)
def test_sgds_momentum_can_be_reset(start, reset):
    def run(optimizer, model):
        for _ in range(2):
            plain_run(optimizer, model, 5)
            reset(optimizer)

    expected, model = new_model(), new_model()
    run(SGD(expected.parameters()), expected)
    with attach(start(), SGD(model.parameters()), model, density=1) as optimizer:
        run(optimizer, model)
    assert_close(model, expected, 1e-6)


def test_closing_after_an_error_leaves_the_job_unfinished(start):
    shards, model = start(), new_model()
    optimizer = attach(shards, adamw(model.parameters()), model)

    def fail():
        try:
            plain_run(optimizer, model, 3)
            raise MemoryError
        finally:
            optimizer.close()

    with pytest.raises(MemoryError):
        fail()
    assert job_status(shards[0])["state"] == "idle"


def test_a_process_group_that_comes_late_is_refused(monkeypatch):
    model = new_model()
    with gradwire.Optimizer(SGD(model.parameters()), model) as optimizer:
        monkeypatch.setattr(torch.distributed, "is_initialized", lambda: True)
        monkeypatch.setattr(torch.distributed, "get_world_size", lambda: 2)
        with pytest.raises(gradwire.InvalidArgumentError, match="init_process_group first"):
            plain_run(optimizer, model, 1)
