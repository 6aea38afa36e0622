"""One run of 8 workers on Fashion-MNIST. They are threads, and talk over TCP on loopback."""

import copy
import functools
import math
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from statistics import mean
from typing import Any

import torch
from torch import nn
from torch.utils.data import TensorDataset

import gradwire
from examples.train import DATA, accuracy, load

WORKERS = 8
STEPS = 3000  # At 1%, CHOCO sends each value about 30 times in these.
BATCH = 32
HELD_OUT = 5000  # Of the training images. Tuning scores on these, and never sees the test set.
CURVE_EVERY = 250


@dataclass(frozen=True)
class Outcome:
    accuracy: float  # Of the mean of the workers' models, which close() gives them all.
    own_accuracy: float  # The mean over their own models, before that.
    curve: list[float]  # The same, along the way.
    bytes_per_step: float  # Sent by a worker, on average.


@functools.cache
def splits() -> dict[str, TensorDataset]:
    data = load(DATA, "train")
    train, held_out = TensorDataset(*data[:-HELD_OUT]), TensorDataset(*data[-HELD_OUT:])
    return {"train": train, "held-out": held_out, "test": load(DATA, "t10k")}


def batches(iid: bool) -> list[torch.Tensor]:
    """The rows of each worker's batches. Shares that are not IID are cut from the sorted labels."""
    labels = splits()["train"].tensors[1]
    order = torch.randperm(len(labels)) if iid else labels.argsort(stable=True)
    epochs = math.ceil(STEPS * BATCH * WORKERS / len(labels))
    return [
        torch.cat([share[torch.randperm(len(share))] for _ in range(epochs)])[: STEPS * BATCH].view(
            STEPS, BATCH
        )
        for share in order.chunk(WORKERS)
    ]


def _average_gradients(model: nn.Module, allreduce: gradwire.AllReduce) -> None:
    gradients = [p.grad for p in model.parameters() if p.grad is not None]
    packed, shapes = gradwire.pack(gradients)
    allreduce(packed, out=packed).div_(WORKERS)
    for gradient, averaged in zip(gradients, gradwire.unpack(packed, shapes), strict=True):
        gradient.copy_(averaged)


def run(
    groups: list[gradwire.PeerGroup],
    options: dict[str, Any] | None,
    iid: bool,
    rate: float,
    seed: int,
    scored_on: str,
    with_curve: bool = False,
) -> Outcome:
    """With no options, it is SGD on gradients that an exact allreduce averages."""
    torch.manual_seed(seed)
    first = nn.Sequential(nn.Flatten(), nn.Linear(784, 64), nn.ReLU(), nn.Linear(64, 10))
    rows = batches(iid)
    train, scored = splits()["train"], splits()[scored_on]

    def work(group: gradwire.PeerGroup) -> tuple[nn.Module, list[float], float]:
        model = copy.deepcopy(first)
        sgd = torch.optim.SGD(model.parameters(), rate, 0.9, nesterov=True, fused=True)
        size = sum(p.numel() for p in model.parameters())
        operation = (
            gradwire.DecentralizedOptimizer(sgd, model, group=group, seed=seed, **options)
            if options
            else gradwire.AllReduce("ring", size, density=1, group=group)
        )
        curve = []
        with operation:
            before = operation.stats()["bytes_sent"]
            for step, chosen in enumerate(rows[group.rank], 1):
                sgd.param_groups[0]["lr"] = rate * (1 + math.cos(math.pi * (step - 1) / STEPS)) / 2
                images, labels = (each.index_select(0, chosen) for each in train.tensors)
                model.zero_grad()
                nn.functional.cross_entropy(model(images), labels).backward()
                if isinstance(operation, gradwire.AllReduce):
                    _average_gradients(model, operation)
                    sgd.step()
                else:
                    operation.step()
                if step % (CURVE_EVERY if with_curve else STEPS) == 0:
                    curve.append(accuracy(model, scored))
            sent = operation.stats()["bytes_sent"] - before
        return model, curve, sent / STEPS

    with ThreadPoolExecutor(WORKERS, initializer=torch.set_num_threads, initargs=(1,)) as pool:
        futures = [pool.submit(work, group) for group in groups]
    if any(isinstance(each.exception(), gradwire.NotFiniteError) for each in futures):
        return Outcome(0, 0, [], 0)  # It has diverged.
    models, curves, sent = zip(*(each.result() for each in futures), strict=True)
    if len({gradwire.pack(list(m.parameters()))[0].numpy().tobytes() for m in models}) != 1:
        raise AssertionError("the workers ended with different models")
    curve = [mean(scores) for scores in zip(*curves, strict=True)]
    return Outcome(accuracy(models[0], scored), curve[-1], curve, mean(sent))
