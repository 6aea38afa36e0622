"""Trains the CNN of train.py on Fashion-MNIST with no server.

    torchrun --nproc-per-node 4 examples/serverless.py
    torchrun --nproc-per-node 4 examples/serverless.py --algorithm relaysum --topology chain

Without torchrun, list the ranks in GRADWIRE_PEERS and give each its RANK.
"""

import argparse
import sys
from pathlib import Path

import torch
from torch import nn
from torch.utils.data import DataLoader, DistributedSampler

sys.path.insert(0, str(Path(__file__).resolve().parent.parent))

import gradwire
from examples.train import DATA, accuracy, cnn, load


def main() -> None:
    parser = argparse.ArgumentParser(description="Trains a CNN on Fashion-MNIST with no server.")
    parser.add_argument("--algorithm", default="choco")
    parser.add_argument("--topology", help="a name, or the path of an edge list")
    parser.add_argument("--data", type=Path, default=DATA)
    parser.add_argument("--epochs", type=int, default=2)
    args = parser.parse_args()

    data = load(args.data, "train")
    torch.manual_seed(0)
    model = cnn()
    sgd = torch.optim.SGD(model.parameters(), lr=0.05, momentum=0.9)
    # With a server, this line is: with gradwire.Optimizer(sgd, model) as optimizer:
    with gradwire.DecentralizedOptimizer(sgd, model, args.algorithm, args.topology) as optimizer:
        sampler = DistributedSampler[int](data, optimizer.world_size, optimizer.rank)
        loader = DataLoader(data, 32, sampler=sampler, drop_last=True)
        schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, args.epochs * len(loader))
        for epoch in range(args.epochs):
            sampler.set_epoch(epoch)
            for images, labels in loader:
                optimizer.zero_grad()
                loss = nn.functional.cross_entropy(model(images), labels)
                loss.backward()
                optimizer.step()
                schedule.step()
                if optimizer.rank == 0 and optimizer.steps % 100 == 0:
                    distance = optimizer.stats()["neighbour_distance"]
                    print(f"step {optimizer.steps:4}  loss {loss:.3f}  distance {distance:.3f}")

    if optimizer.rank == 0:  # Leaving the block has made every rank's model the mean of all.
        stats = optimizer.stats()
        print(f"test accuracy {accuracy(model, load(args.data, 't10k')):.2f}%")
        sent, dense = stats["bytes_sent"] / 1e6, stats["dense_bytes_sent"] / 1e6
        print(f"rank 0 sent {sent:.1f} MB, where float32 would take {dense:.1f} MB")


if __name__ == "__main__":
    main()
