"""The training runs whose quality is measured."""

import math
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from functools import partial

import torch
from torch import nn

from bench import transformer
from examples.train import DATA, accuracy, cnn, load

WORKERS = 4
STEPS = 1872

Batch = tuple[torch.Tensor, torch.Tensor]


@dataclass(frozen=True)
class Task:
    model: Callable[[], nn.Module]
    optimizer: Callable[[Iterable[nn.Parameter], float], torch.optim.Optimizer]
    rate: float
    rate_warmup_steps: int
    batches: Callable[[], Iterator[Batch]]  # Each is for all workers, from torch's generator.
    score: Callable[[nn.Module], float]
    score_name: str
    other_rates: tuple[float, ...] = ()  # Dense training is also tried at these.

    def rate_factor(self, step: int) -> float:
        rising = min(1, (step + 1) / self.rate_warmup_steps)
        return rising * (1 + math.cos(math.pi * step / STEPS)) / 2


def mlp() -> nn.Module:
    return nn.Sequential(
        nn.Flatten(),
        nn.Linear(784, 400),
        nn.ReLU(),
        nn.Linear(400, 200),
        nn.ReLU(),
        nn.Linear(200, 10),
    )


def image_batches() -> Iterator[Batch]:
    images, labels = load(DATA, "train").tensors
    size = WORKERS * 32
    orders = [torch.randperm(len(labels)) for _ in range(STEPS // (len(labels) // size))]
    chosen = [rows for order in orders for rows in order.split(size) if len(rows) == size]
    return ((images[rows], labels[rows]) for rows in chosen)


def text_batches() -> Iterator[Batch]:
    windows = transformer.windows(held_out=False)
    chosen = torch.randint(len(windows), (STEPS, WORKERS * 6))
    return ((windows[rows, :-1], windows[rows, 1:]) for rows in chosen)


@torch.no_grad()
def held_out_loss(model: nn.Module) -> float:
    windows = transformer.windows(held_out=True)
    sample = windows[torch.linspace(0, len(windows) - 1, 3072).long()]
    losses = [nn.functional.cross_entropy(model(w[:, :-1]), w[:, 1:]) for w in sample.split(128)]
    return float(torch.stack(losses).mean())


_fashion = partial(
    Task,
    optimizer=lambda parameters, rate: torch.optim.SGD(parameters, rate, momentum=0.9),
    rate=0.05,
    rate_warmup_steps=1,
    batches=image_batches,
    score=lambda model: accuracy(model, load(DATA, "t10k")),
    score_name="test accuracy, %",
)

TASKS = {
    "cnn": _fashion(cnn),
    "mlp": _fashion(mlp),
    "transformer": Task(
        transformer.Transformer,
        lambda parameters, rate: torch.optim.AdamW(parameters, rate, betas=(0.9, 0.99)),
        rate=0.0085,
        rate_warmup_steps=100,
        batches=text_batches,
        score=held_out_loss,
        score_name="held-out loss",
        other_rates=(0.006, 0.012),
    ),
}
