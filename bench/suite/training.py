"""One run in one process: densely, or with a thread for each worker and a real shard."""

import copy
import itertools
import re
import tempfile
import threading
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import nn

import gradwire
from bench.suite.data import Rows
from bench.suite.runs import Run
from tools.processes import fleet, servers

SKEW = 0.8


class Result(NamedTuple):
    first_loss: float
    loss: float  # Infinite if training diverged.
    ratio: float  # 8 bytes for each trained element, step and worker, over the workers' bytes.
    named: tuple[int, ...] = ()  # The ranks of which the shard left out a push.


Sabotage = Callable[[gradwire.Optimizer, torch.optim.Optimizer], None]


def loss_of(model: nn.Module, rows: Rows) -> torch.Tensor:
    inputs, targets = rows
    outputs = model(inputs)
    if targets.is_floating_point():
        return nn.functional.mse_loss(outputs, targets)
    return nn.functional.cross_entropy(outputs.movedim(1, -1).flatten(0, -2), targets.flatten())


@torch.no_grad()
def held_out_loss(run: Run, model: nn.Module) -> float:
    inputs, targets = run.data()[1]
    model.eval()
    parts = zip(inputs.chunk(16), targets.chunk(16), strict=True)
    loss = torch.stack([loss_of(model, part) for part in parts]).mean()
    model.train()
    return float(loss) if loss.isfinite() else torch.inf


def batches(run: Run, seed: int, rank: int) -> Iterator[Rows]:
    rows = run.data()[0]
    generator = torch.Generator().manual_seed(1000 * seed + rank)
    shape = (run.steps_of(rank), run.batch)
    chosen = torch.randint(len(rows[0]), shape, generator=generator)
    if run.skewed:
        own = rows[1].argsort(stable=True).chunk(run.workers)[rank]
        usual = own[torch.randint(len(own), shape, generator=generator)]
        chosen = usual.where(torch.rand(shape, generator=generator) < SKEW, chosen)
    return (tuple(column[each] for column in rows) for each in chosen)


def new_model(run: Run, seed: int) -> nn.Module:
    torch.manual_seed(seed)
    return run.model()


def trained(model: nn.Module) -> list[nn.Parameter]:
    return [each for each in model.parameters() if each.requires_grad]


def prepare_step(
    run: Run, step: int, model: nn.Module, optimizer: torch.optim.Optimizer, parts: list[Rows]
) -> None:
    for group in optimizer.param_groups:
        group["lr"] = run.rate_at(step)
    optimizer.zero_grad()
    for rows in parts:
        (loss_of(model, rows) / len(parts)).backward()


def clip(run: Run, model: nn.Module) -> None:
    if run.clip:
        nn.utils.clip_grad_norm_(trained(model), run.clip)


def densely(run: Run, seed: int) -> Result:
    """DDP's arithmetic. Only batch norm can tell the workers' batches from one large one."""
    model = new_model(run, seed)
    first_loss = held_out_loss(run, model)
    optimizer = run.optimizer(trained(model), run.rate)
    normed = any(isinstance(each, nn.BatchNorm2d) for each in model.modules())
    streams = [batches(run, seed, rank) for rank in range(run.workers)]
    if run.paces:  # The same rows, as many in each step.
        columns = (torch.cat(each) for each in zip(*itertools.chain(*streams), strict=True))
        streams = [zip(*(each.tensor_split(run.steps) for each in columns), strict=True)]
    for step, parts in enumerate(zip(*streams, strict=True)):
        whole = tuple(torch.cat(column) for column in zip(*parts, strict=True))
        prepare_step(run, step, model, optimizer, list(parts) if normed else [whole])
        clip(run, model)
        optimizer.step()
    return Result(first_loss, held_out_loss(run, model), 1)


def by_gradwire(
    run: Run, seed: int, options: Mapping[str, Any], faults: Mapping[int, Sabotage] | None = None
) -> Result:
    """Each of `faults` gets its rank's optimizer and the inner one, before the first step."""
    faulty = faults or {}
    first = new_model(run, seed)
    first_loss = held_out_loss(run, first)
    models = [first, *(copy.deepcopy(first) for _ in range(1, run.workers))]
    turn = threading.Lock()  # Threads that compute at once mostly fight for the interpreter.

    def work(rank: int) -> float | None:
        """The bytes that it moved, or None if it diverged."""
        model = models[rank]
        inner = run.optimizer(trained(model), run.rate)
        place: dict[str, Any] = {
            "servers": servers(shards),
            "job": "run",
            "rank": rank,
            "world_size": run.workers,
            "pace": run.paces[rank] if run.paces else None,
        }
        try:
            with gradwire.Optimizer(inner, model, **place, **options) as optimizer:
                if rank in faulty:
                    faulty[rank](optimizer, inner)
                for rows in batches(run, seed, rank):
                    with turn:
                        prepare_step(run, optimizer.steps, model, optimizer, [rows])
                    clip(run, model)
                    optimizer.step()
        except gradwire.NotFiniteError:
            return 0 if rank in faulty else None
        return optimizer.stats()["bytes_pushed"] + optimizer.stats()["bytes_pulled"]

    with (
        tempfile.TemporaryDirectory() as folder,
        fleet(Path(folder), 1, flags=["--durability", "checkpoints"]) as shards,
        ThreadPoolExecutor(run.workers, initializer=torch.set_num_threads, initargs=(1,)) as pool,
    ):
        moved = list(pool.map(work, range(run.workers)))
        log = shards[0].log()
    named = tuple(sorted(set(map(int, re.findall(r"rank (\d+) is left out", log)))))
    if None in moved:
        return Result(first_loss, torch.inf, torch.nan, named)
    steps = sum(map(run.steps_of, range(run.workers)))
    dense_bytes = 8 * sum(each.numel() for each in trained(first)) * steps
    ratio = dense_bytes / sum(filter(None, moved))
    return Result(first_loss, held_out_loss(run, first), ratio, named)
