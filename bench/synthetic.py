"""A rank that trains a well-known model's shapes on random gradients, a step at a time."""

import hashlib
import os
import time
from contextlib import ExitStack
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import nn

import gradwire
from bench import shapes
from bench.cluster import serve
from bench.peers import in_ddp

SHAPES = {"resnet50": shapes.resnet50, "thin": shapes.thin_resnet50, "gpt2": shapes.gpt2}
POOL_ELEMENTS = 1 << 26
PROBE_ELEMENTS = 1 << 20


@dataclass(frozen=True)
class Workload:
    model: str
    optimizer: str  # "sgd" or "adamw".
    exchange: str = "gradwire"  # Or "alone", or one of peers.NAMES.
    weight_decay: float = 0
    options: dict[str, Any] = field(default_factory=dict)
    same_weights: bool = True


class Handover(torch.autograd.Function):
    """A backward pass that costs nothing but autograd's own bookkeeping."""

    @staticmethod
    def forward(context: Any, gradients: list[torch.Tensor], *_: torch.Tensor) -> torch.Tensor:
        context.gradients = gradients
        return torch.zeros(())

    @staticmethod
    def backward(context: Any, *_: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        return (None, *(gradient.detach() for gradient in context.gradients))


class Model(nn.Module):
    def __init__(self, name: str) -> None:
        super().__init__()
        self.weights = nn.ParameterList(torch.randn(shape).mul_(0.02) for shape in SHAPES[name]())
        self.gradients = [torch.zeros_like(weight) for weight in self.weights]

    def forward(self) -> Any:
        return Handover.apply(self.gradients, *self.weights)  # type: ignore[no-untyped-call]


class Rank:
    """Each public method is a request of `Cluster.ask`."""

    def __init__(self, stack: ExitStack, **fields: Any) -> None:
        workload = Workload(**fields)
        rank = int(os.environ["RANK"])
        torch.manual_seed(0 if workload.same_weights else rank)
        self._workload, self._stack = workload, stack
        self._model = Model(workload.model)
        self._forward: nn.Module = self._model
        weights = list(self._model.weights)
        torch.manual_seed(rank + 1000)
        self._pool = torch.randn(POOL_ELEMENTS).mul_(0.01)
        self._probed = max(range(len(weights)), key=lambda i: weights[i].numel())
        decay = workload.weight_decay
        self._optimizer: torch.optim.Optimizer = (
            torch.optim.SGD(weights, 0.05, momentum=0.9, weight_decay=decay, fused=True)
            if workload.optimizer == "sgd"
            else torch.optim.AdamW(weights, 1e-3, weight_decay=decay, fused=True)
        )
        self.watch()

    def join(self) -> None:
        if self._workload.exchange == "gradwire":
            joined = gradwire.Optimizer(self._optimizer, self._model, **self._workload.options)
            self._optimizer = self._stack.enter_context(joined)
        elif self._workload.exchange != "alone":
            self._forward = in_ddp(self._stack, self._model, self._workload.exchange, dense_steps=2)

    def prepare(self) -> None:
        """Draws new gradients, each from a random place in a pool of normal values."""
        self._optimizer.zero_grad()
        for gradient in self._model.gradients:
            start = int(torch.randint(POOL_ELEMENTS - gradient.numel(), ()))
            gradient.view(-1).copy_(self._pool[start : start + gradient.numel()])
        self._gradient_sum += self._probe(self._model.gradients[self._probed])
        self._loss = self._forward()

    def backward(self) -> None:
        self._loss.backward()

    def step(self, start: float) -> float:
        """Starts at that time, and returns the time at its end."""
        time.sleep(max(0, start - time.monotonic()))
        self.backward()
        self._optimizer.step()
        return time.monotonic()

    def train(self, steps: int, compute: float) -> list[float]:
        """Takes steps whose gradients need `compute` seconds. Returns when each began and ended."""
        times = [time.monotonic()]
        for _ in range(steps):
            computed = time.monotonic() + compute
            self.prepare()
            times.append(self.step(computed))
        return times

    def checkpoint(self) -> None:
        assert isinstance(self._optimizer, gradwire.Optimizer)
        self._optimizer.checkpoint()

    def close(self) -> None:
        self._stack.close()

    def watch(self) -> None:
        self._watched = self._probe(self._model.weights[self._probed]).clone()
        self._gradient_sum = torch.zeros_like(self._watched)

    def verdict(self) -> tuple[str, float]:
        """The weights' digest, and the cosine of their fall and the gradients since `watch`."""
        if isinstance(self._optimizer, gradwire.Optimizer) and not self._optimizer.closed:
            self._optimizer.sync()
        digest = hashlib.sha1()
        for weight in self._model.weights:
            digest.update(weight.detach().numpy())
        fall = self._watched - self._probe(self._model.weights[self._probed])
        return digest.hexdigest(), float(torch.cosine_similarity(fall, self._gradient_sum, dim=0))

    def stats(self) -> dict[str, float]:
        assert isinstance(self._optimizer, gradwire.Optimizer)
        return self._optimizer.stats()

    @staticmethod
    def _probe(tensor: torch.Tensor) -> torch.Tensor:
        return tensor.detach().view(-1)[:PROBE_ELEMENTS]


if __name__ == "__main__":
    serve(Rank)
