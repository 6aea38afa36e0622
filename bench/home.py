"""Training behind home connections, as a share of the speed of training alone.

A sleep stands for a GPU's forward and backward pass.
"""

import argparse
import json
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import asdict, dataclass, field, replace
from typing import Any

from bench import peers, shapes
from bench.cluster import Cluster, cluster
from bench.report import Table
from bench.stepping import GBIT, MBIT, check
from bench.synthetic import SHAPES, Workload
from tools.network import Distance

WHOLE_RUN_STEPS = 600
# TCP takes several rounds to learn that the link has slowed, and a fitted plan to take effect.
SETTLING_SECONDS = 20


@dataclass(frozen=True)
class Home:
    up: float = 20 * MBIT
    down: float = 100 * MBIT
    distance: Distance = field(default=Distance(25))

    @contextmanager
    def ranks(self, module: str, argument: Any, count: int = 2) -> Iterator[Cluster]:
        """At this distance, but on fast links until `slow_down`."""
        shards = int(argument.exchange == "gradwire")
        with cluster(module, asdict(argument), count, shards, (), GBIT, self.distance) as made:
            yield made

    def slow_down(self, ranks: Cluster) -> None:
        for host in ranks.hosts[: len(ranks.ranks)]:
            host.shape(self.up, self.down)


@dataclass(frozen=True)
class Case:
    workload: Workload
    home: Home = field(default=Home())
    workers: int = 2
    compute: float = 0.15
    steps: int = 96

    @contextmanager
    def ranks(self) -> Iterator[Cluster]:
        with self.home.ranks("bench.synthetic", self.workload, self.workers) as made:
            made.ask("watch")
            yield made

    def by(self, exchange: str) -> "Case":
        steps = {"ddp": 1, "powersgd": 10}.get(exchange, min(self.steps, 96))
        return replace(self, workload=replace(self.workload, exchange=exchange), steps=steps)

    def given(self, **options: Any) -> "Case":
        merged = {**self.workload.options, **options}
        return replace(self, workload=replace(self.workload, options=merged))


ADAMW = Case(Workload("resnet50", "adamw"))
SGD = Case(Workload("resnet50", "sgd"))
LOSSY = replace(ADAMW, home=Home(distance=Distance(100, loss=0.01)))
# The cores cannot step eight whole models in time, so the tensors and the links are an eighth.
THIN = Case(Workload("thin", "adamw", options={"plan": "far"}), Home(2.5 * MBIT, 12.5 * MBIT))
CASES = {
    "lossy": LOSSY,
    "lossy-fit": LOSSY.given(plan="fit"),
    "gpt2": Case(Workload("gpt2", "adamw"), compute=1, steps=32),
    "thin-2": THIN,
    "thin-8": replace(THIN, workers=8),
    "near": replace(ADAMW.given(plan="near"), steps=32),
    "powersgd": ADAMW.by("powersgd"),
    "ddp": ADAMW.by("ddp"),
}


def mean_step(times: Sequence[Sequence[float]], steps: int) -> float:
    """Of the slowest rank, over its last `steps`."""
    return max(each[-1] - each[-1 - steps] for each in times) / steps


def steady_step(case: Case) -> float:
    """The seconds in a step, after a start on fast links."""
    with case.ranks() as ranks:
        ranks.ask("join")
        if case.workload.exchange == "gradwire":
            ranks.ask("checkpoint")  # This waits for the upload.
        elif case.workload.exchange in peers.NAMES:
            ranks.ask("train", 4, 0)
        case.home.slow_down(ranks)
        settling = {"gradwire": round(SETTLING_SECONDS / case.compute), "alone": 8}
        untimed = settling.get(case.workload.exchange, 0)
        ranks.ask("watch")
        times = ranks.ask("train", untimed + case.steps, case.compute)
        if case.workload.exchange != "alone":
            check(ranks)
    return mean_step(times, case.steps)


def whole_run(case: Case) -> tuple[float, float, float]:
    """Seconds until the first step, in a step of the second half, and from joining to closed."""
    with case.ranks() as ranks:
        case.home.slow_down(ranks)
        start = time.monotonic()
        ranks.ask("join")
        times = ranks.ask("train", WHOLE_RUN_STEPS, case.compute)
        ranks.ask("close")
        seconds = time.monotonic() - start
        check(ranks)
    return max(each[0] for each in times) - start, mean_step(times, WHOLE_RUN_STEPS // 2), seconds


def measure_whole(cases: dict[str, Case]) -> None:
    columns = ("First step, s", "Alone, ms", "Step, ms", "Steady, %", "Run, s", "Whole run, %")
    table = Table("home-whole", "Optimizer", *columns)
    for name, case in cases.items():
        alone = steady_step(case.by("alone"))
        first, step, seconds = whole_run(case)
        shares = 100 * alone / step, 100 * alone * WHOLE_RUN_STEPS / seconds
        table.add(name, first, 1e3 * alone, 1e3 * step, shares[0], seconds, shares[1])


def measure_steady(cases: dict[str, Case]) -> None:
    table = Table("home", "Case", "Alone, ms", "Step, ms", "Of the speed alone, %")
    for name, case in cases.items():
        alone = steady_step(replace(case.by("alone"), steps=max(8, round(5 / case.compute))))
        step = steady_step(case)
        table.add(name, 1e3 * alone, 1e3 * step, 100 * alone / step)


def measure_transfers(case: Case) -> None:
    """Rank 0 uploads its weights, and then rank 1, which has others, downloads them."""
    bits = 32 * shapes.elements(SHAPES[case.workload.model]())
    table = Table("home-transfers", "Transfer", "Seconds", "Link filled, %")
    with replace(case, workload=replace(case.workload, same_weights=False)).ranks() as ranks:
        case.home.slow_down(ranks)
        first, later = (replace(ranks, ranks=[rank]) for rank in ranks.ranks)
        start = time.monotonic()
        first.ask("join")
        first.ask("checkpoint")
        uploaded = time.monotonic()
        table.add("Upload", uploaded - start, 100 * bits / case.home.up / (uploaded - start))
        later.ask("join")
        seconds = time.monotonic() - uploaded
        table.add("Download", seconds, 100 * bits / case.home.down / seconds)


def main(arguments: Sequence[str]) -> None:
    whole = {"sgd": SGD, "adamw": ADAMW}
    names = ["transfers", *whole, *CASES]
    parser = argparse.ArgumentParser(prog="./dev bench home", description=__doc__)
    parser.add_argument("--cases", nargs="+", choices=names, default=names)
    parser.add_argument("--options", type=json.loads, default={}, help="JSON keywords for gradwire")
    parser.add_argument(
        "--link",
        nargs=5,
        type=float,
        metavar=("UP", "DOWN", "ROUND_TRIP", "JITTER", "LOSS"),
        help="in place of each case's: Mbit/s, Mbit/s, ms, ms and a share",
    )
    args = parser.parse_args(arguments)

    def chosen(cases: dict[str, Case]) -> dict[str, Case]:
        found = {name: c.given(**args.options) for name, c in cases.items() if name in args.cases}
        if not args.link:
            return found
        up, down, round_trip, jitter, loss = args.link
        home = Home(up * MBIT, down * MBIT, Distance(round_trip / 2, jitter, loss))
        return {name: replace(case, home=home) for name, case in found.items()}

    for case in chosen({"transfers": SGD}).values():
        measure_transfers(case)
    if cases := chosen(whole):
        measure_whole(cases)
    if cases := chosen(CASES):
        measure_steady(cases)
