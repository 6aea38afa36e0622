"""A rank of one site, which trains until it is told to stop. A sleep stands for its compute."""

import json
import os
import sys
import time
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel

import gradwire
from bench import language


class Stand(nn.Module):
    """The language model's parameters, with a backward pass that costs next to nothing."""

    def __init__(self) -> None:
        super().__init__()
        self.model = language.new_model(0)
        self.noise = torch.randn(1 << 21)

    def forward(self) -> torch.Tensor:
        start = int(torch.randint(1 << 18, ()))
        flats = (each.view(-1) for each in self.parameters())
        return torch.stack([each @ self.noise[start : start + len(each)] for each in flats]).sum()


def train(log: str, compute: float, wrapper: str, options: dict[str, Any] | None) -> None:
    """Each step adds a line with its time to `log`. With no `options` it trains alone."""
    model: nn.Module = Stand()
    torch.seed()
    if wrapper:
        dist.init_process_group("gloo")
    if wrapper == "ddp":
        model = DistributedDataParallel(model)
    elif wrapper == "fsdp":
        fully_shard(model)
    optimizer = language.new_optimizer(model, language.RATE)
    if options is not None:
        optimizer = gradwire.Optimizer(optimizer, model, **options)
    with Path(log if os.environ["RANK"] == "0" else os.devnull).open("a", buffering=1) as file:
        while True:
            computed = time.monotonic() + compute
            optimizer.zero_grad()
            model().backward()
            time.sleep(max(0, computed - time.monotonic()))
            optimizer.step()
            print(time.monotonic(), file=file)


if __name__ == "__main__":
    train(**json.loads(sys.argv[1]))
