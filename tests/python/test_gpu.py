"""Compressing on the model's device, against the same run staged through the host."""

import copy
import itertools
import os
import sys
from contextlib import suppress
from functools import partial
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch import nn

import gradwire
from gradwire import NotFiniteError, _core, _devices
from support import adamw, attach, digest, new_model, new_sgd, on, on_ranks, wait_until
from tools.processes import ROOT, output_of

RECIPES = {
    "dgc": {"warmup_steps": 3, "density": 0.02},
    "dgc-paper": {"recipe": "dgc-paper", "density": 0.05},
    "delta": {"recipe": "delta"},
    "overlap": {"recipe": "delta", "overlap": True},
    "gradient": {"recipe": "gradient", "warmup_steps": 0},
    "qsgd": {"codec": "qsgd", "memory": "residual", "is_biased": True},
}


needs_gpu = pytest.mark.skipif(
    not (_core.HAS_CUDA and torch.cuda.is_available()), reason="there is no GPU, or no kernels"
)


@pytest.fixture(params=["emulated", pytest.param("cuda", marks=needs_gpu)])
def device(request, monkeypatch):
    if request.param == "emulated":
        monkeypatch.setattr(_devices, "place_of", lambda _: _core.EMULATED)
        return torch.device("cpu")
    return torch.device("cuda")


def awkward_model(device, dtype=torch.float32):
    """It has a frozen, a tied, an empty and a channels_last tensor."""
    model = nn.ParameterDict()
    generator = torch.Generator().manual_seed(0)
    for name, shape in {"wide": (301, 299), "bias": (7,), "frozen": (9, 9), "none": (0, 3)}.items():
        model[name] = torch.randn(shape, generator=generator)
    filters = torch.randn(8, 5, 3, 3, generator=generator)
    model["filters"] = filters.contiguous(memory_format=torch.channels_last)
    model.to(device, dtype)
    model["tied"] = model["wide"]
    model["frozen"].requires_grad_(False)
    return model


def advance(optimizer, model, until):
    """The gradients are made up, so that no device's own arithmetic comes in."""
    while (step := optimizer.steps) < until:
        generator = torch.Generator().manual_seed(100 * step + optimizer.rank)
        for name, parameter in model.named_parameters():
            skipped = not parameter.requires_grad or (name == "bias" and step % 3 == 0)
            gradient = torch.randn(parameter.shape, generator=generator)
            parameter.grad = None if skipped else torch.empty_like(parameter).copy_(gradient)
        optimizer.step()


def bits_of(model):
    return digest({name: p.cpu() for name, p in model.named_parameters()})


def join(shards, model, recipe, on_device, rank=0, world_size=1, **options):
    inner = new_sgd(model) if recipe.startswith("dgc") else adamw(model.parameters())
    options = {"on_device": on_device, **RECIPES[recipe], **options}
    optimizer = attach(shards, inner, model, rank, world_size, **options)
    assert (optimizer._replicas.device is not None) == on_device
    return optimizer


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
def test_workers_on_device_and_host_share_a_job_and_give_the_same_bits(start, device, dtype):
    shards = start(2)

    def train(recipe, on_device):
        def work(rank):
            model = awkward_model(device, dtype)
            job = f"{recipe} {on_device}"
            with join(shards, model, recipe, on_device[rank], rank, 2, job=job) as optimizer:
                advance(optimizer, model, 7)
            return bits_of(model)

        return on_ranks(2, work)

    for recipe in RECIPES:
        (final,) = {*train(recipe, (False, False)), *train(recipe, (True, False))}
        assert final != bits_of(awkward_model(device, dtype))


@pytest.mark.parametrize("recipe", RECIPES)
def test_a_state_moves_between_host_and_device_with_the_same_bits(start, device, recipe):
    shards = start(2)
    model = awkward_model(device)
    with join(shards, model, recipe, on_device=True) as optimizer:
        advance(optimizer, model, 5)
        assert optimizer.checkpoint()
        saved = copy.deepcopy(optimizer.state_dict())
        advance(optimizer, model, 10)
    for on_device in (False, True):
        resumed = awkward_model(device)
        with join(shards, resumed, recipe, on_device, if_exists="resume") as optimizer:
            optimizer.load_state_dict(saved)
            advance(optimizer, resumed, 10)
        assert bits_of(resumed) == bits_of(model)


@pytest.mark.parametrize("recipe", ["dgc", "delta", "overlap"])
def test_a_late_push_goes_back_to_the_device(start, device, recipe):
    shards = start(2)

    def residual_after_a_late_push(on_device):
        models = awkward_model(device), awkward_model(device)
        options = {"job": f"job {on_device}", "warmup_steps": 0}
        first = join(shards, models[0], recipe, on_device, **options)
        advance(first, models[0], 4)
        first.sync()
        late = join(shards, models[1], recipe, on_device, 1, 2, **options)
        assert bits_of(models[1]) == bits_of(models[0])
        advance(first, models[0], 8)
        first.sync()
        advance(late, models[1], 6)
        tensors = late.state_dict()["gradwire"]["tensors"]
        assert late.stats()["pushes_handed_back"] == 2
        first.abandon()
        late.abandon()
        return digest({"wide": tensors["wide"]["residual"]}), bits_of(models[1])

    assert residual_after_a_late_push(True) == residual_after_a_late_push(False)


def test_a_joiner_under_gradient_gets_the_weights_from_the_device(start, device):
    shards = start()
    models = awkward_model(device), awkward_model(device)
    with join(shards, models[0], "gradient", on_device=True) as first:
        advance(first, models[0], 4)
        first.checkpoint()
        join(shards, models[1], "gradient", True, 1, 2).abandon()
    assert bits_of(models[1]) == bits_of(models[0]) != bits_of(awkward_model(device))


def test_nan_is_named_and_changes_nothing(start, device):
    model = awkward_model(device, torch.bfloat16)
    with join(start(), model, "dgc", on_device=True) as optimizer:
        advance(optimizer, model, 2)
        before = optimizer.state_dict()["gradwire"]["tensors"]
        model["filters"].grad[7, 4, 2, 2] = torch.nan
        with pytest.raises(NotFiniteError, match='"filters" holds NaN'):
            optimizer.step()
        torch.testing.assert_close(optimizer.state_dict()["gradwire"]["tensors"], before)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_gradient_that_is_not_finite_does_not_reach_the_optimizer(start, device, dtype):
    model = awkward_model(device, dtype)
    with join(start(), model, "overlap", on_device=True) as optimizer:
        advance(optimizer, model, 2)
        before = bits_of(model)
        for name, value in (("wide", torch.nan), ("bias", -torch.inf), ("filters", torch.inf)):
            gradient = model[name].grad
            gradient[-1] = value
            with pytest.raises(NotFiniteError, match=f"'(tied|{name})' holds"):
                optimizer.step()
            gradient[-1] = 0
        assert (bits_of(model), optimizer.steps) == (before, 2)
        model["wide"].grad.fill_(2e38)  # Finite, though its norm is not.
        optimizer.param_groups[0].update(lr=0.0)
        optimizer.step()
        assert optimizer.steps == 3


def test_the_stream_is_asked_for_once_before_a_step(start, device, monkeypatch):
    asking = mock.Mock(wraps=_devices.stream_of)
    monkeypatch.setattr(_devices, "stream_of", asking)
    model = awkward_model(device)
    with join(start(), model, "dgc", on_device=True) as optimizer:
        asking.reset_mock()
        asking.side_effect = [KeyboardInterrupt, mock.DEFAULT]
        with pytest.raises(KeyboardInterrupt):
            advance(optimizer, model, 1)
        advance(optimizer, model, 1)
        assert (asking.call_count, optimizer.steps) == (2, 1)
        asking.side_effect = None


@pytest.mark.parametrize("recipe", RECIPES)
def test_all_memory_is_pytorchs_and_is_taken_at_the_start(start, device, recipe, monkeypatch):
    allocating = mock.Mock(wraps=_devices.allocate)
    monkeypatch.setattr(_devices, "allocate", allocating)
    model = awkward_model(device)
    with join(start(), model, recipe, on_device=True) as optimizer:
        assert sum(call.args[1] for call in allocating.call_args_list) > 8 * model["wide"].numel()
        allocating.reset_mock()
        advance(optimizer, model, 6)
        optimizer.load_state_dict(optimizer.state_dict())
        advance(optimizer, model, 8)
    assert not allocating.called


@pytest.mark.parametrize("recipe", ["dgc", "overlap"])
def test_a_full_device_raises_pytorchs_error_and_can_be_tried_again(start, device, recipe):
    shards, model, allocate = start(), awkward_model(device), _devices.allocate
    for allowed in itertools.count():
        left = iter(range(allowed))

        def scarce(index, size, left=left):
            if next(left, None) is None:
                raise torch.OutOfMemoryError("it is full")
            return allocate(index, size)

        with mock.patch.object(_devices, "allocate", scarce), suppress(torch.OutOfMemoryError):
            optimizer = join(shards, model, recipe, on_device=True)
            break
    assert allowed > 10
    assert bits_of(model) == bits_of(awkward_model(device))
    with optimizer:
        advance(optimizer, model, 3)


class Recurrent(nn.Module):
    def __init__(self, flattens):
        super().__init__()
        torch.manual_seed(0)
        self.lstm, self.flattens = nn.LSTM(8, 16, 2), flattens

    def forward(self, x):
        if self.flattens and x.is_cuda:
            self.lstm.flatten_parameters()
        elif self.flattens:  # What cuDNN does.
            for parameter in self.parameters():
                parameter.data = parameter.data.clone()
        return self.lstm(x)[0]


@pytest.mark.filterwarnings("error:RNN module weights")
@pytest.mark.parametrize("recipe", ["dgc", "delta", "overlap", "gradient"])
def test_parameters_that_move_in_every_forward_pass_change_no_bit(start, device, recipe):
    shards = start()

    def train(flattens):
        model, scores = Recurrent(flattens).to(device), []
        with join(shards, model, recipe, on_device=True, job=str(flattens)) as optimizer:
            for step in range(7):
                x = torch.randn(5, 3, 8, generator=torch.Generator().manual_seed(step)).to(device)
                optimizer.zero_grad()
                model.train()(x).square().mean().backward()
                optimizer.step()
                with torch.no_grad():
                    scores.append(model.eval()(x).sum().item())
        return scores, bits_of(model)

    assert train(flattens=True) == train(flattens=False)


@pytest.mark.parametrize("recipe", ["dgc", "delta", "overlap", "gradient"])
def test_a_usual_loop_gives_the_bits_of_compressing_on_the_host(start, device, recipe):
    """With mixed precision, a scaler that overflows at first, clipping, buffers and evaluation."""
    shards = start()

    def train(rank, on_device):
        model = nn.Sequential(*new_model(), nn.BatchNorm1d(5)).to(device)
        scaler = torch.amp.GradScaler(device.type, init_scale=2.0**19)
        generator = torch.Generator().manual_seed(rank)
        with join(shards, model, recipe, on_device, rank, 2, job=str(on_device)) as optimizer:
            for step in range(12):
                x = torch.randn(16, 20, generator=generator).to(device)
                with torch.autocast(device.type, torch.float16):
                    loss = (model.train()(x) - x[:, :5].sin()).square().mean()
                optimizer.zero_grad()
                scaler.scale(loss).backward()
                scaler.unscale_(optimizer)
                nn.utils.clip_grad_norm_(model.parameters(), 1)
                scaler.step(optimizer)
                scaler.update()
                if step % 5 == 4:
                    model.eval()(x)
        assert 1 < scaler.get_scale() < 2**19
        return digest({name: each.cpu() for name, each in model.state_dict().items()})

    results = [on_ranks(2, partial(train, on_device=each)) for each in (True, False)]
    assert len({*results[0], *results[1]}) == 1


@pytest.mark.parametrize("steps", [13, 16])
def test_a_short_run_settles_on_the_device_as_on_the_host(start, device, steps):
    shards = start()

    def train(rank, on_device):
        model = awkward_model(device)
        options = {"job": str(on_device), "plan": "far", "on_device": on_device}
        with attach(shards, new_sgd(model), model, rank, 2, **options) as optimizer:
            advance(optimizer, model, steps)
            optimizer.flush()
            advance(optimizer, model, 2 * steps)
        return bits_of(model)

    results = [on_ranks(2, partial(train, on_device=each)) for each in (True, False)]
    assert len({*results[0], *results[1]}) == 1


def test_second_moments_are_pooled_on_the_device(start, device):
    shards = start()

    def train(rank, **options):
        model = awkward_model(device)
        options = {"job": str(options), "plan": "far", **options}
        with attach(shards, adamw(model.parameters()), model, rank, 3, **options) as optimizer:
            advance(optimizer, model, 40)
        return digest({"bias": optimizer.state[model["bias"]]["exp_avg_sq"]})

    apart = on_ranks(3, partial(train, share_moments=False))
    assert on_ranks(3, train) == on_ranks(3, partial(train, on_device=False)) != apart


def test_lockstep_gives_the_same_bits_on_the_device(start, device):
    shards = start()

    def train(rank, on_device):
        model = nn.ParameterList([torch.zeros(40, 50, device=device)])
        options = {"job": str(on_device), "on_device": on_device}
        with attach(shards, adamw(model), model, rank, 2, **options) as optimizer:
            while (step := optimizer.steps) < 70:
                generator = torch.Generator().manual_seed(100 * step + rank)
                noise = torch.randn(40, 50, generator=generator)
                model[0].grad = (noise + (-1) ** rank).to(device)
                optimizer.step()
            assert optimizer.stats()["round"] > 40
        return bits_of(model)

    results = [on_ranks(2, partial(train, on_device=each)) for each in (True, False)]
    assert len({*results[0], *results[1]}) == 1


@needs_gpu
@pytest.mark.parametrize("recipe", RECIPES)
def test_cuda_work_is_ordered_on_a_busy_stream_of_the_trainers_own(start, recipe):
    shards = start()

    def train(busy):
        model = awkward_model("cuda")
        torch.cuda.synchronize()
        stream = torch.cuda.Stream() if busy else None
        with (
            torch.cuda.stream(stream),
            join(shards, model, recipe, busy, job=str(busy)) as optimizer,
        ):
            for step in range(8):
                torch.cuda._sleep(20_000_000 * busy)  # Cycles, so that the gradient comes late.
                for parameter in (model["wide"], model["bias"]):
                    parameter.grad = (parameter.detach() * (1 + step)).sin()
                optimizer.step()
        torch.cuda.synchronize()
        return bits_of(model)

    assert train(busy=True) == train(busy=False)


def threads():
    return set(os.listdir("/proc/self/task"))


@needs_gpu
def test_a_cuda_graph_can_be_captured_during_an_exchange(start):
    """The other rank is on the host, and lets the round close in the middle of the capture."""
    shards, models = start(), (awkward_model("cuda"), awkward_model("cpu"))
    ranks = on_ranks(2, lambda rank: join(shards, models[rank], "overlap", rank == 0, rank, 2))
    idle = threads()
    advance(ranks[0], models[0], 2)
    exchanging = threads() - idle
    graph, counter = torch.cuda.CUDAGraph(), torch.zeros(1, device="cuda")
    with torch.cuda.graph(graph):
        counter += 1
        on_ranks(1, lambda _: advance(ranks[1], models[1], 2))  # AdamW refuses this thread.
        wait_until(lambda: exchanging - threads())
    graph.replay()
    on_ranks(2, lambda rank: ranks[rank].close())
    assert counter.item() == 1
    assert bits_of(models[0]) == bits_of(models[1])


@needs_gpu
def test_the_ddp_hook_under_nccl_on_cuda_gives_the_bits_of_the_host(start, tmp_path):
    shards = start()

    def train(on_device):
        model = nn.parallel.DistributedDataParallel(new_model().cuda())
        optimizer = new_sgd(model)
        options = on(shards, job=str(on_device), on_device=on_device, warmup_steps=0)
        with gradwire.HookState(model, **options) as state:
            model.register_comm_hook(state, gradwire.ddp_hook)
            for step in range(5):
                optimizer.zero_grad()
                model(
                    torch.arange(80.0).view(4, 20).add(step).sin().cuda()
                ).square().sum().backward()
                optimizer.step()
        return bits_of(model.module)

    dist.init_process_group("nccl", f"file://{tmp_path}/store", rank=0, world_size=1)
    try:
        assert train(on_device=True) == train(on_device=False) != bits_of(new_model())
    finally:
        dist.destroy_process_group()


def test_a_codec_without_a_kernel_goes_through_the_host_and_says_so_once(start, device, capfd):
    shards = start()
    codec = "terngrad" if device.type == "cpu" else "natural"
    for job in "ab":
        model = awkward_model(device)
        with attach(shards, new_sgd(model), model, job=job, codec=codec) as optimizer:
            advance(optimizer, model, 2)
        assert bits_of(model) != bits_of(awkward_model(device))
    assert capfd.readouterr().err.count(f"the codec {codec} has no GPU kernel") == 1


@pytest.mark.long
def test_the_command_for_a_gpu_host_rehearses_on_the_cpu():
    output = output_of(sys.executable, "-m", "bench.gpu", "--emulate", cwd=ROOT)
    for table in ("Check", "Model", "Tokens in a step", "Step"):
        assert f"| {table} |" in output
