"""A worker on a GPU and one on the CPU train a CNN through a real shard: train.py 0|emulator

The images are made up, so that it needs no data set.
"""

import os
import shutil
import sys
import tempfile
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import torch
from torch import nn

import gradwire
from examples.train import cnn
from gradwire import _core, _devices

STEPS = 60
OPTIMIZERS = {
    "dgc": lambda parameters: torch.optim.SGD(parameters, lr=0.02, momentum=0.9),
    "delta": lambda parameters: torch.optim.AdamW(parameters, lr=0.001),
    "gradient": lambda parameters: torch.optim.AdamW(parameters, lr=0.001),
}
_thread = threading.local()


def train(rank, device, address, recipe):
    _thread.rank = rank
    model = cnn().to(device)
    patterns = torch.randn(10, 1, 28, 28, generator=torch.Generator().manual_seed(0))
    generator = torch.Generator().manual_seed(1 + rank)
    job = {"servers": address, "job": recipe, "rank": rank, "world_size": 2, "timeout": 60}
    inner = OPTIMIZERS[recipe](model.parameters())
    with gradwire.Optimizer(inner, model, recipe=recipe, warmup_steps=10, **job) as optimizer:
        assert (optimizer._replicas.device is not None) == (rank == 0)
        for _ in range(STEPS):
            labels = torch.randint(10, (16,), generator=generator)
            images = patterns[labels] + torch.randn(16, 1, 28, 28, generator=generator)
            optimizer.zero_grad()
            loss = nn.functional.cross_entropy(model(images.to(device)), labels.to(device))
            loss.backward()
            optimizer.step()
    return loss.item(), nn.utils.parameters_to_vector(model.parameters()).detach().cpu()


def main():
    emulated = sys.argv[1] == "emulator"
    if emulated:
        _devices.place_of = lambda _: _core.ON_HOST if _thread.rank else _core.EMULATED
    devices = ["cpu" if emulated else f"cuda:{sys.argv[1]}", "cpu"]
    program = shutil.which("gradwire", path=f"{Path(sys.executable).parent}:{os.environ['PATH']}")
    os.environ.setdefault("GRADWIRE_PROGRAM", program)
    from tools.processes import fleet, servers

    with tempfile.TemporaryDirectory() as folder, fleet(Path(folder), 1) as shards:
        for recipe in OPTIMIZERS:
            with ThreadPoolExecutor(2) as pool:
                results = pool.map(train, (0, 1), devices, [servers(shards)] * 2, [recipe] * 2)
                (loss, ours), (_, theirs) = results
            # Under "gradient" each steps for itself, and a GPU's AdamW rounds differently.
            assert (ours - theirs).abs().max() <= (1e-4 if recipe == "gradient" else 0)
            assert loss < 0.5, loss
            print(f"{recipe}: both workers have the same weights, and a loss of {loss:.3f}")


if __name__ == "__main__":
    main()
