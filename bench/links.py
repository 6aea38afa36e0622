"""A step beside DDP and its hooks, on links of 100 Mbit/s to 10 Gbit/s.

The backward pass costs nothing, so this is the exchange and the optimizer, with nothing hidden.
"""

import argparse
import statistics
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from bench import peers, plot
from bench.cluster import Cluster
from bench.report import Table, percentile
from bench.stepping import GBIT, WARMUP_STEPS, check, started, step
from bench.synthetic import Workload
from tools.processes import ROOT

PLOT = ROOT / "docs/images/links.png"
# Under the plan "far", an exchange would run between the timed steps.
WORKLOADS = {
    "resnet50": ("ResNet-50, SGD", Workload("resnet50", "sgd", options={"plan": "sparse"})),
    "gpt2": (
        "GPT-2, AdamW",
        Workload("gpt2", "adamw", weight_decay=0.01, options={"plan": "sparse"}),
    ),
}
MOST_SAMPLES = 200


def contenders(workload: Workload) -> dict[str, Workload]:
    ours = {"gradwire": workload}
    if workload.optimizer == "sgd":
        ours["gradwire, weight decay"] = replace(workload, weight_decay=1e-4)
    return {**{name: replace(workload, exchange=key) for key, name in peers.NAMES.items()}, **ours}


def sample(ranks: Cluster, period: int, seconds: float) -> list[float]:
    """Whole periods of steps. One that takes `seconds` is timed just once."""
    steps: list[float] = []
    while len(steps) < MOST_SAMPLES and sum(steps) < seconds:
        steps += (step(ranks) for _ in range(period))
    return steps


def period_of(workload: Workload) -> int:
    """The recipe "delta" exchanges every other step."""
    return 2 if workload.exchange == "gradwire" and workload.optimizer != "sgd" else 1


def typical(steps: list[float], period: int) -> float:
    """The median over periods of their mean step."""
    means = [statistics.mean(steps[i : i + period]) for i in range(0, len(steps), period)]
    return percentile(means, 50)


def measure(workload: Workload, rates: Sequence[float], seconds: float) -> list[list[float]]:
    is_dgc = workload.exchange == "gradwire" and workload.optimizer == "sgd"
    with started(workload) as ranks:
        ranks.ask("join")
        for _ in range(WARMUP_STEPS + 4 if is_dgc else 4):
            step(ranks)
        ranks.ask("watch")
        times = []
        for rate in rates:
            ranks.shape(rate * GBIT)
            times.append(sample(ranks, period_of(workload), seconds))
        check(ranks)
    return times


def main(arguments: Sequence[str]) -> None:
    parser = argparse.ArgumentParser(prog="./dev bench links", description=__doc__)
    parser.add_argument("--models", nargs="+", choices=WORKLOADS, default=list(WORKLOADS))
    parser.add_argument("--gbits", nargs="+", type=float, default=[10, 1, 0.1])
    parser.add_argument("--seconds", type=float, default=8, help="for each method and rate")
    parser.add_argument("--plot", type=Path, help=f"by default, a whole run draws {PLOT.name}")
    args = parser.parse_args(arguments)

    columns = ("Model", "Method", "Gbit/s", "Samples", "p50, ms", "p99, ms", "Speed-up over DDP")
    table = Table("links", *columns)
    panels: dict[str, dict[str, list[float]]] = {}
    for title, workload in (WORKLOADS[model] for model in args.models):
        medians = panels[title] = {}
        for name, contender in contenders(workload).items():
            times = measure(contender, args.gbits, args.seconds)
            medians[name] = [typical(each, period_of(contender)) * 1e3 for each in times]
            for i, each in enumerate(times):
                cells = (medians[name][i], percentile(each, 99) * 1e3)
                speed_up = medians["DDP"][i] / medians[name][i]
                table.add(
                    title, name, f"{args.gbits[i]:g}", len(each), *cells, speed_up, seconds=each
                )
    if path := args.plot or (None if arguments else PLOT):
        plot.draw_lines(panels, args.gbits, "link, Gbit/s", "ms for a step", path)
