"""One shard under the load generator: more workers, more parameters, a checkpoint, screening."""

import argparse
import itertools
import json
import os
import re
import statistics
import tempfile
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from bench import plot
from bench.report import Table, percentile
from bench.shapes import elements, resnet50
from tools.processes import ROOT, fleet, new_token, output_of, servers

LOAD = ROOT / "build/release/bench/load"
PLOT = ROOT / "docs/images/scale.png"
ELEMENTS = elements(resnet50())
SETTLING_ROUNDS = 10  # The first ones fault the shard's memory in.
PAUSE_SECONDS = 0.02  # Workers could not be quicker: compressing ResNet-50 takes them that long.


@dataclass(frozen=True)
class Run:
    milliseconds: list[float]
    checkpointing: list[bool]
    bytes_pushed: float  # By one worker in a round, as is the next.
    bytes_pulled: float

    @property
    def median(self) -> float:
        return percentile(self.milliseconds, 50)


def rounds_in_checkpoints(log: str, rounds: int) -> list[bool]:
    """Reclaiming the old checkpoint's disk belongs to a checkpoint too, so a few more count."""
    marked = [False] * rounds
    for first, last in re.findall(
        r"ing from round (\d+)\n(?:.*?checkpointed at round (\d+))?", log, re.S
    ):
        for each in range(int(first), min(int(last or rounds) + 5, rounds)):
            marked[each] = True
    return marked


def run(
    workers: int,
    size: int,
    rounds: int,
    decay: float = 0,
    flags: Sequence[object] = (),
    screening: str = "faults",
) -> Run:
    env = {"GRADWIRE_TOKEN": new_token()}
    rounds += SETTLING_ROUNDS
    options = {
        "flags": ["--log-level", "debug", *flags],
        "env": env,
        "threads": len(os.sched_getaffinity(0)),
    }
    with tempfile.TemporaryDirectory() as folder, fleet(Path(folder), 1, **options) as shards:
        job = ["--servers", servers(shards), "--job", "load", "--elements", size]
        pace = ["--workers", workers, "--rounds", rounds, "--pause", PAUSE_SECONDS]
        settings = ["--weight-decay", decay, "--screening", screening]
        output = output_of(LOAD, *job, *pace, *settings, env=env)
        checkpointing = rounds_in_checkpoints(shards[0].log(), rounds)
    kept = json.loads(output)[SETTLING_ROUNDS:]
    return Run(
        [each["seconds"] * 1e3 for each in kept],
        checkpointing[SETTLING_ROUNDS:],
        statistics.median(each["bytes_pushed"] for each in kept),
        statistics.median(each["bytes_pulled"] for each in kept),
    )


def vary_workers(counts: Sequence[int]) -> list[float]:
    columns = ("p50, ms", "p99, ms", "ms for each MB received", "kB pushed by each", "kB pulled")
    table = Table("scale-workers", "Workers", *columns)
    medians = []
    for workers in counts:
        result = run(workers, ELEMENTS, 100 if workers < 64 else 40)
        times = (result.median, percentile(result.milliseconds, 99))
        per_mb = result.median / (workers * result.bytes_pushed / 1e6)
        sizes = (result.bytes_pushed / 1e3, result.bytes_pulled / 1e3)
        table.add(workers, *times, per_mb, *sizes, milliseconds=result.milliseconds)
        medians.append(result.median)
    return medians


def vary_size() -> None:
    columns = ("Workers", "Weight decay", "Parameters", "p50, ms", "Over the row above")
    table = Table("scale-size", *columns)
    for workers, decay in ((4, 0), (4, 1e-4), (64, 0)):
        before = None
        for size in (ELEMENTS // 10, ELEMENTS, ELEMENTS * 10):
            median = run(workers, size, 40, decay).median
            table.add(workers, f"{decay:g}", size, median, median / before if before else "")
            before = median


def checkpoint(rounds: int) -> None:
    result = run(4, ELEMENTS, rounds)
    table = Table("scale-checkpoint", "Rounds", "How many", "p50, ms", "p99, ms", "p99 over above")
    calm = None
    for name, wanted in (("between checkpoints", False), ("during one", True)):
        pairs = zip(result.milliseconds, result.checkpointing, strict=True)
        times = [ms for ms, during in pairs if during == wanted]
        slow = percentile(times, 99)
        table.add(name, len(times), percentile(times, 50), slow, slow / calm if calm else "")
        calm = slow


def excess(times: Sequence[float], bases: Sequence[float]) -> str:
    """The mean percentage over the pairs, and its standard error."""
    percents = [100 * (each / base - 1) for each, base in zip(times, bases, strict=True)]
    error = statistics.stdev(percents) / len(percents) ** 0.5
    return f"{statistics.mean(percents):.1f} ± {error:.1f}"


def screening_cost() -> None:
    """The settings take turns, so that a drift in the machine's speed falls on all alike."""
    table = Table("scale-screening", "Workers", "Off, ms", "The default, % more", "Robust, % more")
    for workers in (4, 16):
        medians: dict[str, list[float]] = {"off": [], "faults": [], "robust": []}
        for _, screening in itertools.product(range(16), medians):
            medians[screening].append(run(workers, ELEMENTS, 30, screening=screening).median)
        off, *others = medians.values()
        table.add(workers, statistics.median(off), *(excess(each, off) for each in others))


def main(arguments: Sequence[str]) -> None:
    parser = argparse.ArgumentParser(prog="./dev bench scale", description=__doc__)
    parts = ["workers", "size", "checkpoint", "screening"]
    parser.add_argument("--parts", nargs="+", choices=parts, default=parts)
    parser.add_argument("--workers", nargs="+", type=int, default=[1, 4, 16, 64, 128, 256])
    parser.add_argument("--rounds", type=int, default=1500, help="of the part about checkpoints")
    parser.add_argument("--plot", type=Path, help=f"by default, a whole run draws {PLOT.name}")
    args = parser.parse_args(arguments)

    if "workers" in args.parts:
        panels = {"ResNet-50's size on one shard": {"gradwire": vary_workers(args.workers)}}
        if path := args.plot or (None if arguments else PLOT):
            plot.draw_lines(panels, args.workers, "workers", "ms for a round", path)
    if "size" in args.parts:
        vary_size()
    if "checkpoint" in args.parts:
        checkpoint(args.rounds)
    if "screening" in args.parts:
        screening_cost()
