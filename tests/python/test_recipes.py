"""The arithmetic of the recipes "delta" and "gradient", against torch in one process."""

import copy
import math
import time
from functools import partial

import pytest
import torch

import gradwire
from support import adamw, assert_close, attach, digest, fit, loss_of, new_model, on_ranks

EXACT = {"density": 1}


def mean_gradient_run(model, optimizer, world_size, steps):
    for step in range(steps):
        optimizer.param_groups[0]["lr"] = 0.01 / math.sqrt(1 + step)
        optimizer.zero_grad()
        (sum(loss_of(model, step, rank) for rank in range(world_size)) / world_size).backward()
        optimizer.step()


def shared_run(shards, world_size, steps, make, **options):
    """Returns rank 0's model, once all have the same bits."""

    def work(rank):
        model = new_model(rank)
        with attach(
            shards, make(model.parameters()), model, rank, world_size, **options
        ) as optimizer:
            fit(optimizer, model, steps, rate=0.01)
        return model

    models = on_ranks(world_size, work)
    assert len({digest(model) for model in models}) == 1
    return models[0]


@pytest.mark.parametrize(
    "make",
    [
        adamw,
        partial(torch.optim.AdamW, fused=True),
        partial(torch.optim.RMSprop, momentum=0.5),
        torch.optim.Adagrad,
        torch.optim.Adafactor,
    ],
)
def test_uncompressed_it_is_one_process_on_the_mean_gradient(start, make):
    expected = new_model(0)
    mean_gradient_run(expected, make(expected.parameters()), 3, 40)
    options = {"density": 1, "pull_density": 1, "value_bits": 32, "local_steps": 1}
    print(assert_close(shared_run(start(2), 3, 40, make, **options), expected, 1e-5))


def local_run(world_size, rounds, local_steps, outer, lookahead=0):
    shared = new_model(0)
    outer = outer(shared.parameters())
    models = [new_model(0) for _ in range(world_size)]
    optimizers = [adamw(model.parameters()) for model in models]
    previous = [0] * len(list(shared.parameters()))
    for first in range(0, rounds * local_steps, local_steps):
        for rank, (model, optimizer) in enumerate(zip(models, optimizers, strict=True)):
            model.load_state_dict(shared.state_dict())
            for step in range(first, first + local_steps):
                optimizer.param_groups[0]["lr"] = 0.01 / math.sqrt(1 + step)
                optimizer.zero_grad()
                loss_of(model, step, rank).backward()
                optimizer.step()
        for i, (p, *others) in enumerate(
            zip(*(m.parameters() for m in [shared, *models]), strict=True)
        ):
            fall = (p - torch.stack(others).mean(0)).detach()
            p.grad = fall + lookahead / local_steps * (fall - previous[i])
            previous[i] = fall
        outer.step()
    return shared


@pytest.mark.parametrize(
    ("options", "outer"),
    [
        ({}, partial(torch.optim.SGD, lr=1)),
        ({"lookahead": 2, "outer_lr": 1.5}, partial(torch.optim.SGD, lr=1.5)),
        ({"outer_lr": 0.7, "outer_momentum": 0.5}, partial(torch.optim.SGD, lr=0.7, momentum=0.5)),
        (
            {"outer_optimizer": "Nesterov", "outer_lr": 0.7},
            partial(torch.optim.SGD, lr=0.7, momentum=0.9, nesterov=True),
        ),
        (
            {"outer_optimizer": "adam", "outer_lr": 0.01, "outer_eps": 1e-3},
            partial(torch.optim.Adam, lr=0.01, betas=(0.9, 0.99), eps=1e-3),
        ),
    ],
)
def test_local_steps_and_the_outer_optimizer(start, options, outer):
    expected = local_run(2, 5, 3, outer, options.get("lookahead", 0))
    assert_close(
        shared_run(start(2), 2, 15, adamw, local_steps=3, **EXACT, **options), expected, 1e-5
    )


@pytest.mark.parametrize(
    "options",
    [{}, {"overlap": True}, {"local_steps": 5, "residual_decay": 0.95}, {"recipe": "gradient"}],
)
def test_compressed_training_learns(start, options):
    dense = new_model(0)
    mean_gradient_run(dense, adamw(dense.parameters()), 2, 300)
    model = shared_run(start(2), 2, 300, adamw, **options)
    untrained, reached, wanted = (loss_of(m, 1000, 0).item() for m in (new_model(0), model, dense))
    assert reached < 1.5 * wanted < untrained / 2


@pytest.mark.parametrize("options", [{}, {"overlap": True}, {"lookahead": 3, "residual_share": 1}])
def test_all_of_every_local_step_arrives(start, options):
    """Whatever is held back, sent early or in flight, and though sync() comes between exchanges."""
    shards = start(2)
    gradients = torch.randn(2, 399, 500, generator=torch.Generator().manual_seed(1))
    gradients[:, 10:] *= 1e-5

    def work(rank):
        model = torch.nn.ParameterList([torch.zeros(500)])
        sgd = torch.optim.SGD(model.parameters(), lr=0.1)
        with attach(
            shards, sgd, model, rank, 2, local_steps=3, density=0.2, **options
        ) as optimizer:
            for step in range(399):
                model[0].grad = gradients[rank, step].clone()
                optimizer.step()
                if step == 3 + rank:
                    optimizer.sync()
        return model[0].detach()

    for weights in on_ranks(2, work):
        assert torch.allclose(weights, -0.1 * gradients.sum(1).mean(0), atol=1e-4)


def test_a_residual_decays(start):
    model = torch.nn.ParameterList([torch.zeros(4)])
    sgd = torch.optim.SGD(model.parameters(), lr=1)
    options = {"recipe": "delta", "local_steps": 1, "density": 0.25, "pull_density": 1}
    with attach(start(), sgd, model, value_bits=32, residual_decay=0.5, **options) as optimizer:
        for gradient in ([8.0, 4, 2, 0], [0, 0, 0, 0.125], [0, 0, 0, 0.125]):
            model[0].grad = torch.tensor(gradient)
            optimizer.step()
    assert model[0].tolist() == [-8, -2, -0.5, 0]


def test_close_pushes_the_steps_since_the_last_exchange(start):
    expected = new_model(0)
    mean_gradient_run(expected, adamw(expected.parameters()), 1, 7)
    assert_close(shared_run(start(), 1, 7, adamw, local_steps=5, **EXACT), expected, 1e-6)


def test_with_overlap_a_step_does_not_wait_for_its_round(start):
    shards = start()
    models = [new_model(0), new_model(0)]
    quick, slow = (
        attach(shards, adamw(model.parameters()), model, rank, 2, local_steps=4, overlap=True)
        for rank, model in enumerate(models)
    )
    with quick, slow:
        fit(quick, models[0], 7)
        assert (quick.round, quick.steps, slow.steps) == (1, 7, 0)
        fit(slow, models[1], 8)
        fit(quick, models[0], 8)
    assert digest(models[0]) == digest(models[1])


def test_ranks_may_differ_in_overlap(start):
    shards = start()

    def work(rank):
        model = new_model()
        with attach(shards, adamw(model.parameters()), model, rank, 2, overlap=rank == 0) as ours:
            fit(ours, model, 40, rate=0.02)
        assert loss_of(model, 0, 0) < 0.5 * loss_of(new_model(), 0, 0)
        return digest(model.state_dict())

    assert len(set(on_ranks(2, work))) == 1


def test_with_overlap_the_bits_do_not_depend_on_timing(start):
    def run(slow_rank):
        shards = start(2, name=f"fleet{slow_rank}")

        def work(rank):
            model = new_model(rank)
            with attach(
                shards, adamw(model.parameters()), model, rank, 2, overlap=True
            ) as optimizer:
                fit(optimizer, model, 21, lambda _: time.sleep(0.005 * (rank == slow_rank)))
            return digest(model)

        return on_ranks(2, work)

    assert len({*run(0), *run(1)}) == 1


def test_lbfgs_evaluates_its_closure_again(start):
    def train(model, optimizer):
        def closure():
            optimizer.zero_grad()
            loss = loss_of(model, 0, 0)
            loss.backward()
            return loss

        return [optimizer.step(closure).item() for _ in range(3)]

    expected = new_model()
    model = copy.deepcopy(expected)
    lbfgs = partial(torch.optim.LBFGS, max_iter=3)
    with attach(start(), lbfgs(model.parameters()), model, local_steps=3, **EXACT) as optimizer:
        assert train(model, optimizer) == train(expected, lbfgs(expected.parameters()))
    with pytest.raises(gradwire.InvalidArgumentError, match='recipe="delta"'):
        gradwire.Optimizer(lbfgs(model.parameters()), model, **EXACT)


def test_workers_whose_rates_differ_stay_equal(start):
    (shard,) = start()

    def work(rank):
        model = new_model()
        with attach([shard], adamw(model.parameters()), model, rank, 2, **EXACT) as optimizer:
            fit(optimizer, model, 5, rate=0.01 * (1 + rank))
        return digest(model)

    assert len(set(on_ranks(2, work))) == 1
    assert "learning rates" in shard.log()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"recipe": "dgc"}, "are for SGD"),
        (
            {"recipe": "gradient", "local_steps": 2},
            'local_steps is 2.* unless the recipe is "delta"',
        ),
        ({"recipe": "gradient", "overlap": True}, "overlap is true"),
        ({"recipe": "gradient", "quorum": 1}, "every worker must see every round"),
        ({"local_steps": 0}, "local_steps is 0"),
        ({"residual_decay": 1.5}, "residual_decay is 1.5"),
        ({"lookahead": math.nan}, "lookahead is nan"),
        ({"outer_optimizer": "lion"}, "sgd, nesterov, adam"),
        ({"outer_optimizer": "adam"}, "outer_lr .* no default"),
        ({"outer_momentum": 1}, "outer_momentum is 1"),
    ],
)
def test_a_setting_that_cannot_work_is_named(options, message):
    model = new_model()
    with pytest.raises(gradwire.InvalidArgumentError, match=message):
        gradwire.Optimizer(adamw(model.parameters()), model, **options)


@pytest.mark.parametrize(
    ("options", "lookahead", "rate"),
    [
        ({}, 4, 2),
        ({"local_steps": 8}, 1, 1.25),
        ({"density": 0.05**0.5}, 3.269, 1.5),
        ({"outer_lr": 0.5}, 4, 0.5),
        ({"density": 1, "local_steps": 2}, 0, 1),
    ],
)
def test_the_default_lookahead_and_outer_rate(start, options, lookahead, rate):
    shards = start()
    local_steps = options.get("local_steps", 2)

    def work(rank):
        model = torch.nn.ParameterList([torch.zeros(1)])
        adam = torch.optim.Adam(model.parameters(), lr=1)
        with attach(shards, adam, model, rank, 4, value_bits=32, **options) as optimizer:
            for _ in range(local_steps):
                model[0].grad = torch.ones(1)
                optimizer.step()
        return model[0].item()

    assert on_ranks(4, work) == pytest.approx([-rate * (local_steps + lookahead)] * 4, rel=1e-3)
