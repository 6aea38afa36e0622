"""Compressing on the model's device, against the same run staged through the host."""

import copy
import sys
from unittest import mock

import pytest
import torch
from torch import nn

from gradwire import NotFiniteError, _core, _devices
from support import adamw, attach, digest, new_sgd, on_ranks
from tools.processes import ROOT, output_of

RECIPES = {
    "dgc": {"warmup_steps": 3, "density": 0.02},
    "dgc-paper": {"recipe": "dgc-paper", "density": 0.05},
    "delta": {"recipe": "delta"},
    "overlap": {"recipe": "delta", "overlap": True},
    "gradient": {"recipe": "gradient", "warmup_steps": 0},
    "qsgd": {"codec": "qsgd", "memory": "residual", "is_biased": True},
}


@pytest.fixture(params=["emulated", "cuda"])
def device(request, monkeypatch):
    if request.param == "emulated":
        monkeypatch.setattr(_devices, "place_of", lambda _: _core.EMULATED)
        return torch.device("cpu")
    if not (_core.HAS_CUDA and torch.cuda.is_available()):
        pytest.skip("there is no GPU" if _core.HAS_CUDA else "this build has no GPU kernels")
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
