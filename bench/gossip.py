"""CHOCO, gossip and RelaySum beside allreduce, each with its step sizes tuned in the same way."""

import argparse
import os
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from multiprocessing import get_context
from statistics import mean
from typing import Any

import torch
from matplotlib.figure import Figure

from bench.gossip_run import CURVE_EVERY, WORKERS, Outcome, run
from bench.plot import MARKERS
from bench.report import Table
from tools.loopback import peer_groups
from tools.processes import ROOT

TUNING_SEED = 0
FIRST_RATE = 0.1
FIRST_STEPSIZES = (1, 1 / 4, 1 / 16, 1 / 64)  # Among those that diverge there is no slope to climb.
DATA_NAMES = {True: "IID", False: "sorted by label"}


@dataclass(frozen=True)
class Method:
    name: str
    iid: bool
    options: dict[str, Any] | None = None

    @property
    def has_stepsize(self) -> bool:
        return self.options is not None and self.options["algorithm"] == "choco"


_CHOCO = {"algorithm": "choco", "topology": "ring"}
_GOSSIP = {"algorithm": "gossip", "topology": "chain"}
_RELAY = {"algorithm": "relaysum-model", "topology": "chain"}
METHODS = [
    Method("allreduce", True),
    Method("CHOCO, sign, ring", True, {**_CHOCO, "comm_op": "sign"}),
    Method("CHOCO, top 1%, ring", True, {**_CHOCO, "comm_op": "compress_top_k", "density": 0.01}),
    Method("allreduce", False),
    Method("gossip, chain", False, _GOSSIP),
    Method("RelaySum, chain", False, _RELAY),
    Method("gossip, chain, 10% dropped", False, {**_GOSSIP, "message_drop_prob": 0.1}),
    Method("RelaySum, chain, 10% dropped", False, {**_RELAY, "message_drop_prob": 0.1}),
]

Point = tuple[float, float]  # The learning rate, and CHOCO's consensus_stepsize.


def climb(score: Callable[[Point], float], both: bool) -> tuple[Point, dict[Point, float]]:
    """Doubles or halves one step size at a time, until none of those moves does better."""
    firsts = [(FIRST_RATE, stepsize) for stepsize in FIRST_STEPSIZES[: None if both else 1]]
    scores: dict[Point, float] = {point: score(point) for point in firsts}
    best = max(scores, key=scores.__getitem__)
    while True:
        rate, stepsize = best
        moves = [(rate * 2, stepsize), (rate / 2, stepsize)]
        if both:
            moves += [(rate, other) for other in (stepsize * 2, stepsize / 2) if other <= 1]
        for move in moves:
            if move not in scores:
                scores[move] = score(move)
                # Below a rate that diverges there is always one that does not.
                if scores[move] > scores[best] or (scores[best] == 0 and move[0] < rate):
                    best = move
                    break
        else:
            return best, scores


def measure(method: Method, seeds: int) -> tuple[Point, dict[Point, float], list[Outcome]]:
    torch.set_num_threads(1)
    with peer_groups(WORKERS) as groups:

        def train(point: Point, seed: int, scored_on: str) -> Outcome:
            options = method.options
            if options and method.has_stepsize:
                options = {**options, "consensus_stepsize": point[1]}
            return run(groups, options, method.iid, point[0], seed, scored_on, with_curve=seed == 1)

        def score(point: Point) -> float:
            # The mean of models that have drifted apart can still be good.
            outcome = train(point, TUNING_SEED, "held-out")
            return min(outcome.accuracy, outcome.own_accuracy)

        best, tried = climb(score, method.has_stepsize)
        return best, tried, [train(best, seed, "test") for seed in range(1, seeds + 1)]


def draw(curves: list[tuple[Method, list[float]]]) -> None:
    figure = Figure(figsize=(11, 4.2), layout="constrained")
    for axes, (iid, name) in zip(figure.subplots(1, 2), DATA_NAMES.items(), strict=True):
        shown = [(method, curve) for method, curve in curves if method.iid == iid]
        for marker, (method, curve) in zip(MARKERS, shown, strict=False):
            steps = [CURVE_EVERY * (i + 1) for i in range(len(curve))]
            style = "--" if "dropped" in method.name else "-"
            axes.plot(steps, curve, style, marker=marker, markersize=4, label=method.name)
        axes.set(title=f"{WORKERS} workers, data {name}", xlabel="step")
        axes.set_ylabel("mean test accuracy of the workers' own models, %")
        axes.grid(alpha=0.3)
        axes.legend(fontsize=9, loc="lower right" if iid else "center left")
    figure.savefig(ROOT / "docs/images/gossip.png", dpi=110)


def main(arguments: list[str]) -> None:
    parser = argparse.ArgumentParser(prog="./dev bench gossip", description=__doc__)
    parser.add_argument("--seeds", type=int, default=3)
    seeds = parser.parse_args(arguments).seeds
    columns = ("Data", "Method", "Step sizes", "Accuracy, %", "Of own models, %", "kB a step")
    table = Table("gossip", *columns)
    curves = []
    with ProcessPoolExecutor(len(os.sched_getaffinity(0)), get_context("spawn")) as pool:
        results = pool.map(measure, METHODS, [seeds] * len(METHODS))
        for method, (best, tried, outcomes) in zip(METHODS, results, strict=True):
            scores = [each.accuracy for each in outcomes]
            table.add(
                DATA_NAMES[method.iid],
                method.name,
                f"{best[0]:g}, {best[1]:g}" if method.has_stepsize else f"{best[0]:g}",
                f"{mean(scores):.2f} ({min(scores):.2f} to {max(scores):.2f})",
                f"{mean(each.own_accuracy for each in outcomes):.2f}",
                outcomes[0].bytes_per_step / 1000,
                tried=list(tried.items()),
                curve=outcomes[0].curve,
            )
            curves.append((method, outcomes[0].curve))
    draw(curves)
