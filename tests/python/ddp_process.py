"""The checks of the DDP hook, which every rank runs: ddp_process.py SERVERS RESULTS_FOLDER."""

import copy
import io
import itertools
import json
import sys
import traceback
from functools import partial
from pathlib import Path
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

import gradwire
from gradwire import _core, _devices
from support import MixedTypes, adamw, assert_close, cli, digest, loss_of, new_model

_jobs = itertools.count()


class Trainer:
    """Plain DDP if `options` is None. Tiny buckets make DDP regroup them after the first step."""

    def __init__(self, model, options, make=adamw, scaled=False, loss=loss_of, **ddp):
        self.model = copy.deepcopy(model)
        self.wrapped = DistributedDataParallel(self.model, bucket_cap_mb=0.001, **ddp)
        self.optimizer = make(self.model.parameters())
        self.scaler = torch.amp.GradScaler("cpu", growth_interval=3, enabled=scaled)
        self.loss = loss
        self.state = None
        if options is not None:
            options = {"job": f"job{next(_jobs)}", "servers": sys.argv[1], **options}
            self.state = gradwire.HookState(self.wrapped, self.scaler, **options)
            self.wrapped.register_comm_hook(self.state, gradwire.ddp_hook)

    def fit(self, steps):
        for step in steps:
            self.optimizer.zero_grad()
            self.scaler.scale(self.loss(self.wrapped, step, dist.get_rank())).backward()
            self.scaler.step(self.optimizer)
            self.scaler.update()
        return self

    def finish(self):
        if self.state:
            self.state.close()
        digests = [None] * dist.get_world_size()
        dist.all_gather_object(digests, digest(self.model))
        assert len(set(digests)) == 1
        return self.model


def matches_ddp(model, **setup):
    ours, theirs = (Trainer(model, o, **setup).fit(range(10)) for o in ({"density": 1}, None))
    assert_close(ours.finish(), theirs.finish(), 1e-5)
    assert ours.scaler.get_scale() == theirs.scaler.get_scale()


def check_uncompressed():
    matches_ddp(new_model())
    matches_ddp(new_model(), gradient_as_bucket_view=True)


def check_float64_and_complex():
    matches_ddp(MixedTypes())


def check_overflow():
    def loss(model, step, rank):
        return loss_of(model, step, rank) * (1e38 if (step, rank) == (4, 1) else 1)

    matches_ddp(new_model(), scaled=True, loss=loss)


def check_channels_last_and_sparse():
    class Mixed(nn.Module):
        def __init__(self):
            super().__init__()
            self.table = nn.Embedding(9, 48, sparse=True)
            self.conv = nn.Conv2d(3, 5, 3).to(memory_format=torch.channels_last)
            self.unused = nn.Linear(2, 2)

        def forward(self, rows):
            return self.conv(self.table(rows).view(-1, 3, 4, 4))

    def loss(model, step, rank):
        return model(torch.tensor([rank, step % 9])).square().mean()

    def make(parameters):
        return torch.optim.SGD(parameters, lr=0.1)

    matches_ddp(Mixed(), make=make, scaled=True, loss=loss, find_unused_parameters=True)


def check_compressed_with_the_embedded_shard():
    model, make = new_model(width=2048), partial(torch.optim.SGD, lr=0.002, momentum=0.9)
    options = {"servers": "", "warmup_steps": 20}
    ours, theirs = (Trainer(model, o, make).fit(range(200)) for o in (options, None))
    assert ours.state.stats()["last_compression_ratio"] > 80
    losses = [loss_of(each, 999, 0).item() for each in (ours.finish(), theirs.finish(), model)]
    assert losses[0] < 1.5 * losses[1] < losses[2] / 2, losses


def resumes_with_the_same_bits(options):
    options = {**options, "if_exists": "resume"}
    first = Trainer(new_model(), options).fit(range(5))
    assert first.state.checkpoint()
    parts = (first.model, first.optimizer, first.state)
    torch.save([part.state_dict() for part in parts], file := io.BytesIO())
    expected = first.fit(range(5, 10)).finish()

    second = Trainer(new_model(1), options)
    saved = torch.load(io.BytesIO(file.getvalue()), weights_only=True)
    for part, state in zip((second.model, second.optimizer, second.state), saved, strict=True):
        part.load_state_dict(state)
    assert digest(second.fit(range(5, 10)).finish()) == digest(expected)
    return digest(expected)


def check_resuming():
    resumes_with_the_same_bits({"job": "resumed", "density": 0.05, "warmup_steps": 0})
    status, output = cli("export", "--servers", sys.argv[1], "--job", "resumed", "/nonexistent")
    assert status == 1
    assert "save its model from the trainer" in output


def check_codecs():
    digests = set()
    for codec in ("signum", "powersgd", "qsgd"):
        digests.add(resumes_with_the_same_bits({"job": codec, "codec": codec}))
    assert len(digests) == 3


def check_the_kernels_of_a_gpu():
    def final(**options):
        trainer = Trainer(new_model(), {"warmup_steps": 0, **options}, scaled=True)
        assert (trainer.state._device is not None) == options["on_device"]
        return digest(trainer.fit(range(6)).finish())

    with mock.patch.object(_devices, "place_of", return_value=_core.EMULATED):
        for codec in ("", "float4"):
            assert final(codec=codec, on_device=True) == final(codec=codec, on_device=False)
        check_channels_last_and_sparse()


def check_refusals():
    with pytest.raises(TypeError, match="takes a DistributedDataParallel"):
        gradwire.HookState(new_model())
    with pytest.raises(gradwire.InvalidArgumentError, match='must be "gradient"'):
        gradwire.HookState(DistributedDataParallel(new_model()), recipe="delta")
    with pytest.warns(UserWarning, match="register_comm_hook"):
        Trainer(new_model(), {}).finish()


def check_a_wrapper_beside_the_optimizer():
    model = new_model()
    wrapped = DistributedDataParallel(model)
    with gradwire.Optimizer(
        adamw(model.parameters()), model, servers=sys.argv[1], job="both"
    ) as optimizer:
        loss_of(wrapped, 0, 0).backward()
        optimizer.step()
        optimizer.zero_grad()
        (wrapped(torch.ones(1, 20)).sum() * (1 + optimizer.rank)).backward()
        assert model[2].bias.grad.tolist() == [1 + optimizer.rank] * 5
    model.zero_grad()
    (wrapped(torch.ones(1, 20)).sum() * (1 + optimizer.rank)).backward()
    assert model[2].bias.grad.tolist() == [1.5] * 5


CHECKS = {name: check for name, check in globals().items() if name.startswith("check_")}

if __name__ == "__main__":
    dist.init_process_group("gloo")
    rank, errors = dist.get_rank(), {}
    for name, check in CHECKS.items():
        try:
            check()
            errors[name] = None
        except (Exception, pytest.fail.Exception):
            errors[name] = traceback.format_exc()
            break  # The ranks may be out of step now.
    dist.destroy_process_group()
    Path(sys.argv[2], f"{rank}.json").write_text(json.dumps(errors))
