"""One training run by one method, with each process in a network namespace of its own."""

import itertools
import os
from contextlib import ExitStack
from dataclasses import asdict, dataclass, field
from typing import Any

import torch
from torch import nn

import gradwire
from bench.cluster import cluster, serve
from bench.peers import in_ddp
from bench.stepping import WARMUP_STEPS
from bench.tasks import STEPS, TASKS, WORKERS
from tools import network

SHARDS = 2


@dataclass(frozen=True)
class Trial:
    task: str
    seed: int
    rate: float
    exchange: str  # "gradwire", one of peers.NAMES, or "alone": one process on whole batches.
    options: dict[str, Any] = field(default_factory=dict)  # For "gradwire".
    dense_steps: int = WARMUP_STEPS  # Before PowerSGD starts.


@dataclass(frozen=True)
class Outcome:
    """Bytes are for one worker and step, sent plus received. Dense is 8 for each parameter."""

    score: float
    dense_bytes: float
    steady_bytes: float
    whole_bytes: float


class Rank:
    """Each public method is a request of `Cluster.ask`."""

    def __init__(self, stack: ExitStack, **fields: Any) -> None:
        trial = Trial(**fields)
        self._stack = stack
        self._task = TASKS[trial.task]
        torch.manual_seed(trial.seed)
        self._model = self._forward = self._task.model()
        self._batches = self._task.batches()
        self._share = slice(int(os.environ["RANK"]), None, int(os.environ["WORLD_SIZE"]))
        self._bytes_before = network.interface_bytes()
        self._optimizer = self._task.optimizer(self._model.parameters(), trial.rate)
        if trial.exchange == "gradwire":
            joined = gradwire.Optimizer(self._optimizer, self._model, **trial.options)
            self._optimizer = stack.enter_context(joined)
        elif trial.exchange != "alone":
            self._forward = in_ddp(stack, self._model, trial.exchange, trial.dense_steps)
        self._schedule = torch.optim.lr_scheduler.LambdaLR(self._optimizer, self._task.rate_factor)

    def train(self, steps: int) -> None:
        for inputs, targets in itertools.islice(self._batches, steps):
            self._optimizer.zero_grad()
            outputs = self._forward(inputs[self._share])
            nn.functional.cross_entropy(outputs, targets[self._share]).backward()
            self._optimizer.step()
            self._schedule.step()

    def close(self) -> None:
        self._stack.close()

    def traffic(self) -> int:
        return network.interface_bytes() - self._bytes_before

    def score(self) -> float:
        return self._task.score(self._model)


def run(trial: Trial) -> Outcome:
    workers = 1 if trial.exchange == "alone" else WORKERS
    shards = SHARDS if trial.exchange == "gradwire" else 0
    with cluster("bench.trial", asdict(trial), workers, shards) as ranks:
        ranks.ask("train", WARMUP_STEPS)
        early = sum(ranks.ask("traffic")) / workers
        ranks.ask("train", STEPS - WARMUP_STEPS)
        ranks.ask("close")
        whole = sum(ranks.ask("traffic")) / workers
        scores = ranks.ask("score")
    if len(set(scores)) != 1:
        raise AssertionError(f"the replicas differ: {scores}")
    dense = 8 * sum(parameter.numel() for parameter in TASKS[trial.task].model().parameters())
    if trial.exchange == "alone":
        return Outcome(scores[0], dense, dense, dense)
    return Outcome(scores[0], dense, (whole - early) / (STEPS - WARMUP_STEPS), whole / STEPS)


if __name__ == "__main__":
    serve(Rank)
