"""A rank that trains the language model by one method, and saves its weights along the way."""

import os
import time
from contextlib import ExitStack
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from torch import nn

from bench import far_peers, language, peers
from bench.cluster import serve


@dataclass(frozen=True)
class Entry:
    exchange: str  # "gradwire", a key of either NAMES, or "alone": one process on whole batches.
    options: dict[str, Any] = field(default_factory=dict)
    rate: float = language.RATE
    seed: int = 0
    workers: int = 2
    steps_between_saves: int = 40


class Rank:
    def __init__(self, stack: ExitStack, **fields: Any) -> None:
        self._stack, self._entry = stack, Entry(**fields)

    def run(self, folder: str, steps: int) -> None:
        """Each file is named STEP-RANK, and holds the time and the weights."""
        entry, rank = self._entry, int(os.environ["RANK"])
        model = language.new_model(entry.seed)
        inner = optimizer = language.new_optimizer(model, entry.rate)
        forward: nn.Module = model
        if entry.exchange == "gradwire":
            import gradwire  # A peer's start is not to wait for it.

            optimizer = self._stack.enter_context(gradwire.Optimizer(inner, model, **entry.options))
        elif entry.exchange == "diloco":
            far_peers.streaming_diloco(self._stack, model, inner, **entry.options)
        elif entry.exchange == "hivemind":
            optimizer = far_peers.in_hivemind(inner, language.ROWS_IN_BATCH, **entry.options)
        elif entry.exchange != "alone":
            forward = peers.in_ddp(self._stack, model, entry.exchange, dense_steps=2, same=True)
        share = slice(rank, None, int(os.environ["WORLD_SIZE"]))
        for step, rows in zip(range(1, steps + 1), language.batches(entry.workers), strict=False):
            for group in inner.param_groups:
                group["lr"] = entry.rate * min(1, step / language.RATE_WARMUP_STEPS)
            inner.zero_grad()
            language.loss_of(forward, rows[share]).backward()
            optimizer.step()
            if step % entry.steps_between_saves == 0:
                weights = {name: each.half() for name, each in model.state_dict().items()}
                partial = Path(folder, f"partial{rank}")
                torch.save((time.monotonic(), weights), partial)
                partial.rename(Path(folder, f"{step}-{rank}"))


if __name__ == "__main__":
    serve(Rank)
