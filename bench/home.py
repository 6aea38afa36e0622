"""Training behind home connections, as a share of the speed of training alone.

A sleep stands for a GPU's forward and backward pass.
"""

import argparse
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import asdict, dataclass, replace

from bench import peers, shapes
from bench.cluster import Cluster, cluster
from bench.report import Table
from bench.stepping import GBIT, MBIT, WARMUP_STEPS, check
from bench.synthetic import SHAPES, Workload
from tools.network import Distance


@dataclass(frozen=True)
class Home:
    up: float
    down: float
    distance: Distance

    @contextmanager
    def ranks(self, workload: Workload) -> Iterator[Cluster]:
        """Two that have yet to join, at this distance but on fast links."""
        shards = int(workload.exchange == "gradwire")
        argument = asdict(workload)
        with cluster("bench.synthetic", argument, 2, shards, (), GBIT, self.distance) as made:
            made.ask("watch")
            yield made

    def slow_down(self, ranks: Cluster) -> None:
        for host in ranks.hosts[: len(ranks.ranks)]:
            host.shape(self.up, self.down)


def contenders(workload: Workload) -> dict[str, Workload]:
    found = {"alone": replace(workload, exchange="alone"), "gradwire": workload}
    if workload.optimizer == "adamw":
        found["no overlap"] = replace(workload, options={"overlap": False})
    return found | {
        peers.NAMES[key]: replace(workload, exchange=key) for key in ("powersgd", "ddp")
    }


def steady_step(workload: Workload, home: Home, compute: float, steps: int) -> float:
    """The slower rank's mean step, in seconds, after a start and a warm-up on fast links."""
    warms_up = workload.exchange == "gradwire" and workload.optimizer == "sgd"
    with home.ranks(workload) as ranks:
        ranks.ask("join")
        ranks.ask("train", WARMUP_STEPS + 4 if warms_up else 4, 0)
        home.slow_down(ranks)
        ranks.ask("watch")
        seconds: float = max(ranks.ask("train", steps, compute))
        if workload.exchange != "alone":
            check(ranks)
    return seconds / steps


def measure_start(model: str, home: Home) -> None:
    """Rank 0 uploads its weights, and then rank 1, which has others, downloads them."""
    bits = 32 * shapes.elements(SHAPES[model]())
    table = Table("home-start", "Joining", "Seconds", "Link filled, %")
    with home.ranks(Workload(model, "sgd")) as ranks:
        home.slow_down(ranks)
        for rank, name, rate in zip(
            ranks.ranks, ("First", "Later"), (home.up, home.down), strict=True
        ):
            start = time.monotonic()
            replace(ranks, ranks=[rank]).ask("join")
            seconds = time.monotonic() - start
            table.add(name, seconds, 100 * bits / rate / seconds)


def main(arguments: Sequence[str]) -> None:
    parser = argparse.ArgumentParser(prog="./dev bench home", description=__doc__)
    parser.add_argument("--model", choices=SHAPES, default="resnet50")
    parser.add_argument("--optimizers", nargs="*", choices=["sgd", "adamw"])
    parser.add_argument("--methods", nargs="+", help="names from the table; by default all")
    parser.add_argument("--up", type=float, default=20, help="Mbit/s")
    parser.add_argument("--down", type=float, default=100, help="Mbit/s")
    parser.add_argument("--round-trip", type=float, default=50, help="ms from a home to the shard")
    parser.add_argument("--jitter", type=float, default=0, help="ms, in each direction")
    parser.add_argument("--loss", type=float, default=0, help="the share, in each direction")
    parser.add_argument("--compute", type=float, default=0.15, help="seconds in a step")
    parser.add_argument("--steps", type=int, default=30, help="timed; DDP takes just one")
    args = parser.parse_args(arguments)
    distance = Distance(args.round_trip / 2, args.jitter, args.loss)
    home = Home(args.up * MBIT, args.down * MBIT, distance)

    measure_start(args.model, home)
    table = Table("home", "Optimizer", "Method", "Step, ms", "Of the speed alone, %")
    for optimizer in ["sgd", "adamw"] if args.optimizers is None else args.optimizers:
        seconds: dict[str, float] = {}
        for name, workload in contenders(Workload(args.model, optimizer)).items():
            if name != "alone" and args.methods and name not in args.methods:
                continue
            steps = 1 if workload.exchange == "ddp" else args.steps
            seconds[name] = steady_step(workload, home, args.compute, steps)
            table.add(optimizer, name, 1e3 * seconds[name], 100 * seconds["alone"] / seconds[name])
