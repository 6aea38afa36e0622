"""Trains many small models by gradwire and densely, and compares their held-out losses."""

import argparse
import json
import multiprocessing
import os
from collections.abc import Sequence
from concurrent.futures import Executor, ProcessPoolExecutor
from dataclasses import replace
from statistics import mean, median
from typing import Any

import torch

from bench.report import FOLDER, Table
from bench.suite import rivals, training
from bench.suite.runs import GROUPS, RUNS
from bench.suite.training import Result

KEPT = FOLDER / "suite-dense"
TUNING_SEED = 100


def dense(name: str, seed: int, rate: float) -> Result:
    path = KEPT / f"{name}-{seed}-{rate:g}.json"
    if not path.exists():
        path.write_text(json.dumps(training.densely(replace(RUNS[name], rate=rate), seed)))
    return Result(*json.loads(path.read_text()))


def compare(name: str, seed: int, options: dict[str, Any]) -> tuple[Result, Result]:
    return dense(name, seed, RUNS[name].rate), training.by_gradwire(RUNS[name], seed, options)


def best_rate(name: str) -> tuple[float, float]:
    """Doubles or halves the rate until neither helps."""
    rate = RUNS[name].rate
    while True:
        loss, best = min((dense(name, TUNING_SEED, r).loss, r) for r in (rate / 2, rate, rate * 2))
        if best == rate:
            return rate, loss
        rate = best


def tune(pool: Executor, names: Sequence[str]) -> None:
    table = Table("suite-rates", "Run", "Rate", "Best rate", "Its loss")
    for name, (rate, loss) in zip(names, pool.map(best_rate, names), strict=True):
        table.add(name, f"{RUNS[name].rate:g}", f"{rate:g}", f"{loss:.4g}")


def judge(pool: Executor, names: list[str], seeds: list[int], options: dict[str, Any]) -> None:
    futures = {name: [pool.submit(compare, name, s, options) for s in seeds] for name in names}
    columns = ("Dense loss", "Its spread, %", "Loss above it, %", "Progress, %", "Ratio", "Alarms")
    table = Table("suite", "Run", "Workers", *columns)
    excesses = {}
    for name, each in futures.items():
        theirs, ours = zip(*(future.result() for future in each), strict=True)
        first, goal = mean(r.first_loss for r in theirs), mean(r.loss for r in theirs)
        loss, ratio = mean(r.loss for r in ours), mean(r.ratio for r in ours)
        spread = (max(r.loss for r in theirs) - min(r.loss for r in theirs)) / goal
        excesses[name] = 100 * (loss / goal - 1)
        shares = (100 * spread, excesses[name], 100 * (first - loss) / (first - goal))
        figures = (f"{goal:.4g}", *(f"{s:.1f}" for s in shares), ratio)
        table.add(name, RUNS[name].workers, *figures, sum(len(r.named) for r in ours))
    for group, runs in GROUPS.items():
        if found := [excesses[name] for name in names if name in runs]:
            print(f"{group}: median {median(found):+.1f}%, worst {max(found):+.1f}%")


def main() -> None:
    parser = argparse.ArgumentParser(prog="./dev quality", description=__doc__)
    parser.add_argument("--runs", nargs="+", choices=[*GROUPS, *RUNS], default=list(GROUPS))
    parser.add_argument("--seeds", nargs="+", type=int, default=[0, 1, 2])
    parser.add_argument(
        "--options", nargs="+", type=json.loads, default=[{}], help="JSON keywords for gradwire"
    )
    parser.add_argument("--tune", action="store_true", help="find dense training's best rates")
    parser.add_argument(
        "--rivals", choices=RUNS, metavar="RUN", help="plot it against other recipes, on one seed"
    )
    args = parser.parse_args()
    names = [name for chosen in args.runs for name in GROUPS.get(chosen, [chosen])]

    KEPT.mkdir(parents=True, exist_ok=True)
    cores, context = len(os.sched_getaffinity(0)), multiprocessing.get_context("spawn")
    with ProcessPoolExecutor(cores, context, torch.set_num_threads, (1,)) as pool:
        if args.tune:
            tune(pool, names)
            return
        if name := args.rivals:
            goal = pool.submit(dense, name, args.seeds[0], RUNS[name].rate).result().loss
            rivals.compare(pool, name, args.seeds[0], goal)
            return
        for options in args.options:
            print(f"\nOptions: {json.dumps(options)}")
            judge(pool, names, args.seeds, options)
