"""Soaks and large models. ./dev long runs them."""

import statistics
from pathlib import Path

import pytest
import torch
from torch import nn

import gradwire
from support import fit, job_status, join, new_model
from tools.processes import new_token

pytestmark = pytest.mark.long


def resident_bytes(pid):
    return int(Path(f"/proc/{pid}/statm").read_text().split()[1]) * 4096


def disk_bytes(folder, pattern="*"):
    sizes = []
    for path in folder.rglob(pattern):
        try:
            sizes.append(path.stat().st_blocks * 512)
        except FileNotFoundError:
            continue  # Compacted away meanwhile.
    return sum(sizes)


def test_memory_and_disk_stay_flat_over_100_000_rounds(start):
    token = new_token()
    (shard,) = start(env={"GRADWIRE_TOKEN": token})
    optimizer, model = join([shard], new_model(width=512), token=token)
    samples = []

    def sample(step):
        if step % 250 == 0:
            memory = resident_bytes(shard.process.pid), resident_bytes("self")
            samples.append((*memory, disk_bytes(shard.data_dir)))

    with optimizer:
        fit(optimizer, model, 100_000, sample)
    quarter = len(samples) // 4
    for name, series in zip(
        ["shard memory", "worker memory", "disk"], zip(*samples, strict=True), strict=True
    ):
        peaks = [max(series[i * quarter : (i + 1) * quarter]) / 1e6 for i in range(4)]
        print(f"{name}: peak MB in each quarter {peaks}, median {statistics.median(series) / 1e6}")
        assert peaks[3] < 1.15 * max(peaks[:2])


def test_a_tensor_over_2_gib_is_seeded_checkpointed_and_pulled(start):
    elements = 2**29 + 2**20
    token = new_token()
    (shard,) = start(env={"GRADWIRE_TOKEN": token})
    options = {"servers": shard.address, "job": "j", "token": token, "warmup_steps": 0}

    def open_job(weight, **more):
        model = nn.ParameterList([weight])
        return model[0], gradwire.Optimizer(torch.optim.SGD(model, lr=1), model, **options, **more)

    weight, optimizer = open_job(torch.rand(elements))
    with optimizer:
        weight.grad = torch.zeros(elements)
        weight.grad[-1] = 1024
        optimizer.step()
        assert weight[-1] < -1000
        assert optimizer.checkpoint()
    del optimizer
    weight.grad = None
    shard.kill()
    shard.start()
    assert job_status(shard)["round"] == 1

    pulled, optimizer = open_job(torch.zeros(elements), if_exists="resume")
    optimizer.close()
    assert optimizer.stats()["bytes_pulled"] > 2**31
    assert torch.equal(pulled, weight)
