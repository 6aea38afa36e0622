"""Trains a small CNN on Fashion-MNIST with gradwire.

    torchrun --nproc-per-node 4 examples/train.py

Rank 0 hosts the shard, unless GRADWIRE_SERVERS and GRADWIRE_JOB name a job on running ones.
There, a worker that is stopped and started again takes up the job at the step that it has reached.
"""

import argparse
import gzip
import itertools
import math
import signal
import sys
from pathlib import Path

import torch
from torch import nn
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

import gradwire

DATA = Path("/usr/share/datasets/fashion-mnist")  # From Debian's dataset-fashion-mnist.


def load(folder: Path, split: str) -> TensorDataset:
    def read(name: str, header_bytes: int) -> torch.Tensor:
        data = gzip.decompress((folder / f"{split}-{name}-ubyte.gz").read_bytes())
        return torch.frombuffer(bytearray(data), dtype=torch.uint8, offset=header_bytes)

    images = read("images-idx3", 16).view(-1, 1, 28, 28)
    return TensorDataset((images / 255 - 0.286) / 0.353, read("labels-idx1", 8).long())


def cnn() -> nn.Module:
    return nn.Sequential(
        nn.Conv2d(1, 16, 5, stride=2, padding=2),
        nn.ReLU(),
        nn.Conv2d(16, 32, 3, stride=2, padding=1),
        nn.ReLU(),
        nn.Flatten(),
        nn.Linear(32 * 7 * 7, 256),
        nn.ReLU(),
        nn.Linear(256, 10),
    )


@torch.no_grad()
def accuracy(model: nn.Module, data: TensorDataset) -> float:
    images, labels = data.tensors
    return float((model(images).argmax(1) == labels).float().mean()) * 100


def main() -> None:
    parser = argparse.ArgumentParser(description="Trains a CNN on Fashion-MNIST with gradwire.")
    parser.add_argument("--data", type=Path, default=DATA)
    parser.add_argument("--epochs", type=int, default=4)
    args = parser.parse_args()

    # An exception leaves the job at once, and unfinished, so that the others need not wait.
    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    data = load(args.data, "train")
    torch.manual_seed(0)
    model = cnn()
    sgd = torch.optim.SGD(model.parameters(), lr=0.05, momentum=0.9)
    with gradwire.Optimizer(sgd, model) as optimizer:
        sampler = DistributedSampler[int](data, optimizer.world_size, optimizer.rank)
        loader = DataLoader(data, 32, sampler=sampler, drop_last=True)
        steps = args.epochs * len(loader)
        schedule = torch.optim.lr_scheduler.LambdaLR(
            optimizer, lambda _: (1 + math.cos(math.pi * optimizer.steps / steps)) / 2
        )
        while optimizer.steps < steps:
            epoch, done = divmod(optimizer.steps, len(loader))
            sampler.set_epoch(epoch)
            for images, labels in itertools.islice(loader, done, None):
                if optimizer.steps >= steps:  # A worker that was late has skipped some.
                    break
                optimizer.zero_grad()
                loss = nn.functional.cross_entropy(model(images), labels)
                loss.backward()
                optimizer.report(loss=loss)
                optimizer.step()
                schedule.step()
                if optimizer.rank == 0 and optimizer.round % 52 == 0:
                    ratio = optimizer.stats()["last_compression_ratio"]
                    print(f"step {optimizer.round:4}/{steps}  loss {loss:.3f}  ratio {ratio:.0f}x")

    if optimizer.rank == 0:
        stats = optimizer.stats()
        print(f"test accuracy {accuracy(model, load(args.data, 't10k')):.2f}%")
        for way in ("pushed", "pulled"):
            real, dense = stats[f"bytes_{way}"] / 1e6, stats[f"dense_bytes_{way}"] / 1e6
            print(f"rank 0 {way} {real:.1f} MB instead of {dense:.0f} MB")
        print(
            f"compression ratio, both ways: {stats['last_compression_ratio']:.0f}x in the last "
            f"step, {stats['compression_ratio']:.0f}x with start-up and warm-up"
        )


if __name__ == "__main__":
    main()
