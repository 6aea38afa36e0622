"""The trainer's optimizer runs as it would without gradwire."""

import copy
import shutil
import types
from functools import partial

import pytest
import safetensors.torch
import schedulefree
import torch
from accelerate import Accelerator
from accelerate.state import AcceleratorState, GradientState
from torch import nn
from torch.nn.utils import clip_grad_norm_, clip_grad_value_, clip_grads_with_norm_, get_total_norm

import gradwire
from schemes import SCHEMES, SGD, Scheme, plain_run
from support import (
    MixedTypes,
    adamw,
    assert_close,
    attach,
    cli,
    digest,
    loss_of,
    new_model,
    on_ranks,
)
from tools.processes import servers


@pytest.fixture(params=SCHEMES)
def scheme(request, start):
    return Scheme(request.param, start)


def mean_run(optimizer, model, steps, loss=loss_of, before_step=None, ranks=None):
    """As `plain_run`, but a plain optimizer takes the mean of two ranks' gradients."""
    results = []
    for step in range(steps):
        optimizer.zero_grad()
        each = [optimizer.rank] if hasattr(optimizer, "rank") else ranks or [0, 1]
        (sum(loss(model, step, rank) for rank in each) / len(each)).backward()
        results.append(before_step and before_step(model))
        optimizer.step()
    return results


def assert_as_one_process(shards, make, build=new_model, tolerance=1e-5, **how):
    expected = build()
    results = mean_run(make(expected.parameters()), expected, 12, **how)
    models = [build(), build()]

    def work(rank):
        model = models[rank]
        with attach(shards, make(model.parameters()), model, rank, 2, density=1) as optimizer:
            return mean_run(optimizer, model, 12, **how)

    for own in on_ranks(2, work):
        torch.testing.assert_close(own, results)
    assert all(torch.equal(*pair) for pair in zip(*(m.parameters() for m in models), strict=True))
    assert_close(models[0], expected, tolerance)


class Signed(torch.optim.SGD):
    def step(self, closure=None):
        for parameter in self.param_groups[0]["params"]:
            parameter.grad.tanh_()
        return super().step(closure)


def patched(parameters):
    def step(self):
        self.param_groups[0]["params"][0].grad.zero_()
        torch.optim.SGD.step(self)

    sgd = SGD(parameters)
    sgd.step = types.MethodType(step, sgd)
    return sgd


def hooked(parameters):
    def before(optimizer, *_):
        optimizer.param_groups[0]["params"][0].grad.clamp_(-0.01, 0.01)

    def after(optimizer, *_):
        optimizer.param_groups[0]["params"][2].data.clamp_(-0.1, 0.1)

    sgd = SGD(parameters)
    sgd.register_step_pre_hook(before)
    sgd.register_step_post_hook(after)
    return sgd


def with_momentum(parameters):
    sgd = SGD(parameters := list(parameters))
    for parameter in parameters:
        sgd.state[parameter]["momentum_buffer"] = torch.full_like(parameter, 0.1)
    return sgd


@pytest.mark.parametrize(
    "make", [partial(Signed, lr=0.1), patched, hooked, partial(SGD, dampening=0.5), with_momentum]
)
def test_any_sgd_takes_its_own_steps(start, make):
    assert_as_one_process(start(), make)


def test_the_shards_take_the_step_only_if_it_is_sgds():
    class Renamed(torch.optim.SGD):
        pass

    def recipe(make):
        model = new_model()
        inner = make(model.parameters())
        torch.optim.lr_scheduler.StepLR(inner, 1)
        with gradwire.Optimizer(inner, model, plan="sparse") as optimizer:
            return optimizer.state_dict()["gradwire"]["method"].removeprefix("recipe=")

    makers = [SGD, Renamed, hooked, partial(torch.optim.SGD, dampening=0.5)]
    assert [recipe(make) for make in makers] == ["dgc"] * 4
    assert [recipe(make) for make in (Signed, patched, partial(SGD, dampening=0.5))] == [
        "delta"
    ] * 3


def test_hooks_run_once_for_each_step_and_have_the_last_word(scheme):
    def work(optimizer, model):
        calls = []
        inner = optimizer._wrapped
        inner.register_step_pre_hook(lambda *_: calls.append("before"))
        inner.register_step_post_hook(lambda *_: calls.append(model[2].bias.data.zero_() is None))
        for _ in range(4):
            plain_run(optimizer, model, 1)
            assert not model[2].bias.any()
        assert calls == ["before", False] * 4

    assert not scheme.run(work)[2].bias.any()


def test_a_step_behind_gradwires_back_is_refused(scheme):
    def work(optimizer, model):
        plain_run(optimizer, model, 2)
        before = digest(model)
        for plain in (optimizer._wrapped, adamw(model[2].parameters())):
            with pytest.raises(gradwire.InvalidArgumentError, match="this rank's gradient alone"):
                plain.step()
        assert digest(model) == before

    scheme.run(work, world_size=1)


class TwoHalves(torch.optim.Optimizer):
    """Sharpness-aware minimization, whose second half steps another optimizer."""

    def __init__(self, parameters):
        super().__init__(parameters, {})
        self.base = torch.optim.AdamW(self.param_groups, lr=0.01)
        self.param_groups = self.base.param_groups

    def load_state_dict(self, state_dict):
        super().load_state_dict(state_dict)
        self.base.param_groups = self.param_groups

    def first_step(self):
        for parameter in self.param_groups[0]["params"]:
            self.state[parameter]["old"] = parameter.data.clone()
            parameter.data.add_(0.01)
        self.zero_grad()

    def second_step(self):
        for parameter in self.param_groups[0]["params"]:
            parameter.data = self.state[parameter]["old"]
        self.base.step()


def test_a_step_that_comes_in_two_halves_is_exchanged(start):
    def work(optimizer, model, ranks=None):
        for step in range(6):
            optimizer.first_step()
            each = ranks or [optimizer.rank]
            (sum(loss_of(model, step, rank) for rank in each) / len(each)).backward()
            optimizer.second_step()
        assert ranks or optimizer.steps == 6

    expected = new_model()
    work(TwoHalves(expected.parameters()), expected, [0, 1])
    assert_close(Scheme("gradient", start).run(work, exact=True, make=TwoHalves), expected, 1e-5)
    Scheme("delta", lambda count: start(count, "delta")).run(work, make=TwoHalves)


def test_the_second_half_of_a_step_whose_mean_was_missed_does_nothing(start):
    (shard,) = start()
    model = new_model()
    with attach([shard], TwoHalves(model.parameters()), model, density=1) as optimizer:

        def moves():
            before = digest(model)
            optimizer.first_step()
            loss_of(model, 0, 0).backward()
            optimizer.second_step()
            return digest(model) != before

        assert moves()
        shard.kill()
        shutil.rmtree(shard.data_dir)
        shard.start()
        assert [moves(), moves()] == [False, True]


def test_a_hook_after_a_step_from_means_sees_the_same_on_every_rank(start):
    def work(optimizer, model):
        def decay(inner, *_):
            for parameter in model.parameters():
                parameter.data.sub_(inner.param_groups[0]["lr"] * parameter.grad)

        optimizer.param_groups[0]["lr"] = 0.01 * (1 + optimizer.rank)
        optimizer._wrapped.register_step_post_hook(decay)
        plain_run(optimizer, model, 4)

    Scheme("gradient", start).run(work)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_schedule_free_optimizer_has_its_modes(start, dtype):
    make = partial(schedulefree.AdamWScheduleFree, lr=0.01)

    def loss(model, step, rank):
        return loss_of(lambda x: model(x.to(dtype)).float(), step, rank)

    def work(optimizer, model):
        for _ in range(3):
            optimizer.train()
            mean_run(optimizer, model, 100, loss, ranks=range(4))
            optimizer.eval()
            evaluated.add(digest(model))

    evaluated = set()
    expected = new_model().to(dtype)
    work(make(expected.parameters()), expected)
    evaluated.clear()
    model = Scheme("delta", start).run(work, lambda: new_model().to(dtype), 4, make=make)
    assert len(evaluated) == 3, "the ranks evaluated different weights"
    assert loss(model, 999, 0) < 2 * loss(expected, 999, 0)


def test_the_optimizer_is_given_the_models_own_parameters_in_bfloat16(start):
    model = new_model().bfloat16()
    rates = {id(parameter): 0.01 * i for i, parameter in enumerate(model.parameters())}

    class ByParameter(torch.optim.Optimizer):
        def step(self):
            for parameter in self.param_groups[0]["params"]:
                assert parameter.dtype is parameter.grad.dtype is torch.float32
                parameter.data.sub_(parameter.grad, alpha=rates[id(parameter)])

    with attach(start(), ByParameter(model.parameters(), {}), model) as optimizer:
        for _ in range(4):
            optimizer.zero_grad()
            model(torch.ones(20, dtype=torch.bfloat16)).sum().backward()
            optimizer.step()
            assert model[0].weight.dtype is model[0].weight.grad.dtype is torch.bfloat16
    assert digest({"w": model[0].weight}) == digest({"w": new_model()[0].weight.bfloat16()})
    assert digest(model[2]) != digest(new_model()[2].bfloat16())


@pytest.mark.parametrize("make", [SGD, adamw])
def test_accelerate_still_accumulates(make):
    def train(wrap):
        AcceleratorState._reset_state(reset_partial_state=True)
        GradientState._reset_state()
        accelerator = Accelerator(cpu=True, gradient_accumulation_steps=4)
        model, optimizer = accelerator.prepare(model := new_model(), make(model.parameters()))
        if wrap:
            optimizer = gradwire.Optimizer(optimizer, model, density=1)
        for step in range(16):
            with accelerator.accumulate(model):
                accelerator.backward(loss_of(model, step, 0))
                optimizer.step()
                optimizer.zero_grad()
        if wrap:
            assert optimizer.steps == 4
            optimizer.close()
        return model

    assert_close(train(wrap=True), train(wrap=False), 1e-5)


@pytest.mark.parametrize("make", [SGD, adamw])
def test_float64_complex_and_integer_parameters(start, make, tmp_path):
    shards = start(2)
    assert_as_one_process(shards, make, MixedTypes)
    models = [MixedTypes(), MixedTypes()]
    models[1].order.data.copy_(models[1].order.flip(0))

    def work(rank):
        model = models[rank]
        with attach(
            shards, make(model.parameters()), model, rank, 2, job="compressed"
        ) as optimizer:
            plain_run(optimizer, model, 100)

    on_ranks(2, work)
    torch.testing.assert_close(models[1].state_dict(), models[0].state_dict(), rtol=0, atol=0)
    assert models[0].third.item() == 1 / 3
    assert loss_of(models[0], 999, 0) < loss_of(MixedTypes(), 999, 0) / 2
    assert cli("export", "--servers", servers(shards), "--job=compressed", tmp_path / "w")[0] == 0
    (exported := MixedTypes()).load_state_dict(safetensors.torch.load_file(tmp_path / "w"))
    torch.testing.assert_close(exported.state_dict(), models[0].state_dict())


def clip_in_halves(parameters, limit):
    """As Accelerate does."""
    reached = [p for p in parameters if p.grad is not None]
    norm = get_total_norm(tensors=[p.grad for p in reached])
    clip_grads_with_norm_(reached, limit, norm)
    return norm


@pytest.mark.parametrize("make", [SGD, adamw])
@pytest.mark.parametrize(
    "clip",
    [
        lambda model: clip_grad_norm_(model.parameters(), 0.2),
        lambda model: [clip_grad_norm_(layer.weight, 0.1, torch.inf) for layer in model[::2]],
        lambda model: clip_grad_value_(model.parameters(), 0.01),
        lambda model: clip_in_halves(model.parameters(), 0.2),
        lambda model: [clip_in_halves(layer.parameters(), 0.1) for layer in model[::2]],
    ],
    ids=["norm", "layers", "value", "halves", "layers-in-halves"],
)
def test_uncompressed_clipping_sees_the_mean_gradient(start, make, clip):
    assert_as_one_process(start(2), make, before_step=clip)


@pytest.mark.parametrize("clip", [clip_grad_norm_, clip_in_halves])
def test_clipping_with_uneven_data_and_a_layer_that_one_rank_skips(start, clip):
    scheme = Scheme("dgc", start)

    def loss(model, step, rank):
        return loss_of(model[0], step, rank) + (loss_of(model[1], step, 0) if rank == 1 else 0)

    def build():
        return nn.ModuleList([new_model().insert(1, nn.BatchNorm1d(64)), new_model(1)])

    def clipped(model):
        norm = clip(model.parameters(), 0.2)
        return norm.item(), [p.grad.sum().item() for p in model.parameters()]

    def work(optimizer, model):
        norms = mean_run(
            optimizer,
            model,
            3 + 3 * optimizer.rank,
            loss,
            clipped,
        )
        seen.append(norms[:3])

    seen = []
    scheme.run(work, build, exact=True, agree=False)
    assert seen[0] == seen[1]


@pytest.mark.parametrize("name", ["dgc", "delta", "gradient"])
def test_ranks_whose_rates_differ_go_by_the_lowest(start, name):
    scheme = Scheme(name, start)

    def work(optimizer, model, factor):
        for step in range(40):
            optimizer.param_groups[0]["lr"] = 0.01 * (factor if optimizer.rank else 1)
            model[0].grad = torch.ones(100)
            optimizer.step()
            assert step or optimizer.param_groups[0]["lr"] == 0.01 * (
                factor if optimizer.rank else 1
            )

    def fall(factor, exact):
        build = lambda: nn.ParameterList([torch.zeros(100)])  # noqa: E731
        return -scheme.run(partial(work, factor=factor), build, exact=exact)[0].mean().item()

    # Until the first reply a rank cannot know. Only a push with no residual can be put right.
    assert fall(3, exact=True) == pytest.approx(
        fall(1, exact=True), rel=0.06 if name == "delta" else 1e-5
    )
    assert fall(3, exact=False) == pytest.approx(fall(1, exact=False), rel=0.15)
    assert "learning rates" in scheme.shards[0].log()


def test_a_group_with_a_rate_of_zero_stands_still_under_dgc(start):
    model = new_model()
    sgd = SGD([{"params": layer.parameters()} for layer in model[::2]], weight_decay=0.01)
    with attach(start(2), sgd, model, density=0.01, warmup_steps=0) as optimizer:
        plain_run(optimizer, model, 20)
        optimizer.param_groups[0]["lr"] = 0
        before = copy.deepcopy(model)
        plain_run(optimizer, model, 20)
    assert digest(model[0]) == digest(before[0])
    assert digest(model[2]) != digest(before[2])


@pytest.mark.parametrize("staying", [4, 1])
def test_the_outer_rate_does_not_multiply_weight_decay(start, staying):
    def work(optimizer, model):
        for _ in range(400 if optimizer.rank < staying else 2):
            model[0].grad = torch.zeros(50)
            optimizer.step()

    models = []

    def build():
        models.append(nn.ParameterList([torch.ones(50)]))
        return models[-1]

    make = partial(torch.optim.AdamW, lr=0.01, weight_decay=0.2)
    Scheme("delta", start).run(work, build, 4, make=make, agree=False)
    assert models[0][0].mean().item() == pytest.approx(0.998**400, rel=0.1)
