"""What trainers do, in every scheme."""

import copy
import io
from functools import partial

import pytest
import torch
from torch import nn

import gradwire
from schemes import SCHEMES, SGD, Scheme, plain_run
from support import assert_close, attach, digest, fit, loss_of, new_model


@pytest.fixture(params=SCHEMES)
def scheme(request, start):
    return Scheme(request.param, start)


def residuals(optimizer):
    return torch.cat(
        [t["residual"].flatten() for t in optimizer.state_dict()["gradwire"]["tensors"].values()]
    )


def test_one_worker_alone(scheme):
    expected = new_model()
    plain_run(scheme.make(expected.parameters()), expected, 21)
    assert_close(scheme.run(partial(plain_run, steps=21), world_size=1, exact=True), expected, 1e-5)
    model = new_model()
    with gradwire.Optimizer(
        scheme.make(model.parameters()), model, **scheme.compressed
    ) as optimizer:
        plain_run(optimizer, model, 150)
    assert loss_of(model, 999, 0) < loss_of(new_model(), 999, 0) / 2


# Under "delta", an odd step is one that exchanges.
@pytest.mark.parametrize("overflows", [{2}, {3}, {2, 3}])
def test_one_worker_overflows_under_grad_scaler(scheme, overflows):
    def work(optimizer, model):
        scaler = torch.amp.GradScaler("cpu", init_scale=1024)
        for step in range(8):
            overflow = optimizer.rank == 1 and step in overflows
            if step == 2:
                before = residuals(optimizer)
            optimizer.zero_grad()
            scaler.scale(
                loss_of(model, step, optimizer.rank) * (1e38 if overflow else 1)
            ).backward()
            scaler.step(optimizer)
            scaler.update()
            if step == 3 and optimizer.rank == 1 and len(overflows) == 2:
                assert torch.equal(residuals(optimizer), before)
        assert optimizer.steps == 8
        assert scaler.get_scale() == 1024 / 2 ** (len(overflows) * optimizer.rank)

    model = scheme.run(work)
    assert all(parameter.isfinite().all() for parameter in model.parameters())
    assert loss_of(model, 999, 0) < loss_of(new_model(), 999, 0)


@pytest.mark.parametrize("unscale_first", [False, True])
def test_a_loss_scale_changes_nothing(scheme, unscale_first):
    def work(optimizer, model):
        scaler = torch.amp.GradScaler("cpu", growth_interval=2)
        for step in range(8):
            optimizer.zero_grad()
            scaler.scale(loss_of(model, step, optimizer.rank)).backward()
            if unscale_first:
                scaler.unscale_(optimizer)
            scaler.step(optimizer)
            scaler.update()

    assert digest(scheme.run(work)) == digest(scheme.run(partial(plain_run, steps=8)))


def test_nan_without_a_scaler_raises_and_changes_nothing(scheme):
    def work(optimizer, model):
        fit(optimizer, model, 3)
        model[0].bias.grad[1] = torch.nan
        with pytest.raises(gradwire.NotFiniteError, match=r"0\.bias.* holds NaN"):
            optimizer.step()
        fit(optimizer, model, 6)

    assert digest(scheme.run(work)) == digest(scheme.run(partial(fit, until=6)))


def test_gradients_accumulate_across_the_end_of_an_epoch(scheme):
    def accumulating(optimizer, model):
        for epoch in range(3):
            for batch in range(epoch * 5, epoch * 5 + 5):
                (loss_of(model, batch, optimizer.rank) / 3).backward()
                if batch % 3 == 2:
                    optimizer.step()
                    optimizer.zero_grad()
            optimizer.checkpoint()
            optimizer.state_dict()

    def whole(model, step, rank):
        return sum(loss_of(model, 3 * step + i, rank) for i in range(3)) / 3

    expected = scheme.run(partial(plain_run, steps=5, loss=whole), exact=True)
    assert_close(scheme.run(accumulating, exact=True), expected, 1e-5)


def test_a_layer_that_one_worker_skips(scheme):
    def build():
        return nn.ModuleList([new_model(0), new_model(1), new_model(2)])

    def loss(model, step, rank):
        return loss_of(model[0], step, rank) + (loss_of(model[1], step, rank) if rank == 0 else 0)

    model = scheme.run(partial(plain_run, steps=60, loss=loss), build)
    assert loss_of(model[1], 999, 0) < 0.7 * loss_of(new_model(1), 999, 0)
    assert digest(model[2]) == digest(new_model(2))


def test_frozen_and_tied_weights(scheme):
    def build():
        model = new_model()
        model.extend([nn.Linear(5, 5), nn.Linear(5, 5)])
        model[4].weight = model[3].weight
        model[0].requires_grad_(False)
        return model

    def work(optimizer, model):
        tied = model[3].weight.clone()
        plain_run(optimizer, model, 20)
        assert not torch.equal(model[3].weight, tied)
        # The frozen layer is most of the model, and is not counted as saved.
        assert optimizer.stats()["dense_bytes_pushed"] < 20 * 4 * 500 + 4 * 2000

    model = scheme.run(work, build)
    assert model[4].weight is model[3].weight
    assert digest(model[0]) == digest(new_model()[0])


def test_bfloat16_keeps_steps_that_it_could_not_hold(scheme):
    def work(optimizer, model):
        optimizer.param_groups[0].update(lr=1e-3, momentum=0, weight_decay=0)
        for _ in range(100):
            model[0].grad = torch.ones(8, dtype=torch.bfloat16)
            optimizer.step()
        optimizer.load_state_dict(optimizer.state_dict())
        states = [value for state in optimizer.state.values() for value in state.values()]
        assert all(value.dtype is torch.float32 for value in states)
        assert optimizer.param_groups[0]["params"][0] is model[0]

    model = scheme.run(work, lambda: nn.ParameterList([torch.ones(8)]).bfloat16(), exact=True)
    assert torch.equal(model[0], torch.full([8], 0.9).bfloat16())  # A step is a quarter of its ulp.


def test_channels_last(scheme):
    first = nn.Sequential(nn.Conv2d(3, 8, 3), nn.Tanh(), nn.Conv2d(8, 2, 3))
    layouts = [torch.channels_last, torch.contiguous_format]

    def loss(model, step, rank):
        images = torch.randn(4, 3, 6, 6, generator=torch.Generator().manual_seed(step * 9 + rank))
        return (model(images) - 1).square().mean()

    work = partial(plain_run, steps=9, loss=loss)
    expected = scheme.run(work, lambda: copy.deepcopy(first), exact=True)
    model = scheme.run(
        work,
        lambda: copy.deepcopy(first).to(memory_format=layouts.pop()),
        exact=True,
        agree=scheme.name != "gradient",
    )
    assert model[0].weight.is_contiguous(memory_format=torch.channels_last)
    assert_close(model, expected, 1e-4)


def test_sparse_embedding_gradients(scheme):
    first = nn.Embedding(50, 4, sparse=True, _weight=torch.linspace(-1, 0, 200).view(50, 4))
    make = SGD if scheme.name == "dgc" else partial(torch.optim.SparseAdam, lr=0.05)

    def loss(model, step, rank):
        return (model(torch.tensor([rank, 2, 2])) - 1).square().mean()

    model = scheme.run(
        partial(plain_run, steps=150, loss=loss),
        lambda: copy.deepcopy(first),
        make=make,
        exact=True,
    )
    assert torch.equal(model.weight[3:], first.weight[3:])
    assert ((model.weight - 1).abs() < (first.weight - 1).abs() / 4 + 0.01)[:3].all()


@pytest.mark.parametrize("factor", [0.1, 0])
def test_the_learning_rate_drops_with_a_full_residual(scheme, factor):
    def work(optimizer, model):
        plain_run(optimizer, model, 40)
        optimizer.sync()
        assert residuals(optimizer).norm() > 0
        before = loss_of(model, 999, 0).item()
        optimizer.param_groups[0]["lr"] *= factor
        losses = []
        for step in range(300):
            optimizer.zero_grad()
            loss_of(model, step, optimizer.rank).backward()
            optimizer.step()
            losses.append(loss_of(model, 999, 0).item())
        assert max(losses) < 1.5 * before
        assert losses[-1] < 1.1 * before
        if factor == 0:
            assert len(set(losses[0 if scheme.name == "dgc" else 4 :])) == 1

    scheme.run(work)


@pytest.mark.parametrize("of_wrapped", [False, True])
def test_a_scheduler_after_load_state_dict(scheme, of_wrapped):
    def work(optimizer, model, reload):
        scheduled = optimizer._wrapped if of_wrapped else optimizer
        schedule = torch.optim.lr_scheduler.StepLR(scheduled, 2, 0.5)
        for step in range(10):
            if reload and step == 3:
                torch.save(optimizer.state_dict(), file := io.BytesIO())
                optimizer.load_state_dict(
                    torch.load(io.BytesIO(file.getvalue()), weights_only=True)
                )
            optimizer.zero_grad()
            loss_of(model, step, optimizer.rank).backward()
            optimizer.step()
            schedule.step()
        assert optimizer.param_groups[0]["lr"] == optimizer.defaults["lr"] / 32

    assert digest(scheme.run(partial(work, reload=True))) == digest(
        scheme.run(partial(work, reload=False))
    )


def test_uneven_data(scheme):
    def work(optimizer, model):
        plain_run(optimizer, model, 3 + 40 * optimizer.rank)

    model = scheme.run(work, agree=False)
    assert loss_of(model, 999, 0) < 0.7 * loss_of(new_model(), 999, 0)


def test_a_layer_that_is_frozen_in_mid_run_stays_as_it_is(scheme):
    def work(optimizer, model):
        plain_run(optimizer, model, 10)
        optimizer.sync()
        frozen = digest(model[0].requires_grad_(False))
        plain_run(optimizer, model, 10)
        assert digest(model[0]) == frozen

    scheme.run(work)


def test_frozen_parameters_can_be_left_out(scheme):
    model = new_model()
    model[0].requires_grad_(False)
    model.packed = nn.Parameter(torch.ones(9, dtype=torch.uint8), requires_grad=False)
    inner = scheme.make(model[2].parameters())
    with attach(scheme.shards, inner, model, share_frozen=False, **scheme.compressed) as optimizer:
        plain_run(optimizer, model, 30)
        assert set(optimizer.state_dict()["gradwire"]["tensors"]) == {"2.weight", "2.bias"}
    assert loss_of(model, 999, 0) < loss_of(new_model(), 999, 0)
