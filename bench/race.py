"""Time to a fixed accuracy on a slow link, from launching the processes."""

import argparse
import time
from collections.abc import Sequence
from dataclasses import asdict

from bench import peers
from bench.cluster import cluster
from bench.report import Table
from bench.stepping import MBIT
from bench.tasks import STEPS, TASKS
from bench.trial import Trial

WORKERS = 2
STEPS_BETWEEN_SCORES = 52


def race(trial: Trial, accuracy: float, bits_per_second: float) -> tuple[int, float]:
    """The steps and the seconds that it takes. The clock stops while the model is scored."""
    shards = 1 if trial.exchange == "gradwire" else 0
    start = time.monotonic()
    with cluster("bench.trial", asdict(trial), WORKERS, shards, (), bits_per_second) as ranks:
        for steps in range(STEPS_BETWEEN_SCORES, STEPS + 1, STEPS_BETWEEN_SCORES):
            ranks.ask("train", STEPS_BETWEEN_SCORES)
            seconds = time.monotonic() - start
            (score,) = set(ranks.ask("score"))
            if score >= accuracy:
                return steps, seconds
            start = time.monotonic() - seconds
    raise AssertionError(f"{trial} never reached {accuracy}%")


def main(arguments: Sequence[str]) -> None:
    names = {**peers.NAMES, "gradwire": "gradwire"}
    parser = argparse.ArgumentParser(prog="./dev bench race", description=__doc__)
    parser.add_argument("--accuracy", type=float, default=89)
    parser.add_argument("--mbits", type=float, default=100)
    parser.add_argument("--dense-steps", type=int, default=2, help="before PowerSGD starts")
    parser.add_argument("--seeds", nargs="+", type=int, default=[0, 1, 2])
    parser.add_argument(
        "--methods", nargs="+", choices=names, default=["ddp", "powersgd", "gradwire"]
    )
    args = parser.parse_args(arguments)

    table = Table("race", "Seed", "Method", "Steps", "Seconds", "Speed-up over the first")
    for seed in args.seeds:
        first = None
        for method in args.methods:
            trial = Trial(
                "cnn",
                seed,
                TASKS["cnn"].rate,
                method,
                {"plan": "sparse"},
                dense_steps=args.dense_steps,
            )
            steps, seconds = race(trial, args.accuracy, args.mbits * MBIT)
            first = first or seconds
            table.add(seed, names[method], steps, seconds, first / seconds)
