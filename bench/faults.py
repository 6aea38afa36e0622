"""Runs of the quality suite in which some workers go bad halfway."""

import argparse
import multiprocessing
import os
from collections.abc import Callable, Sequence
from concurrent.futures import ProcessPoolExecutor
from functools import partial

import torch

import gradwire
from bench.report import Table
from bench.suite import training
from bench.suite.runs import RUNS

FAULTS: dict[str, Callable[[torch.Tensor], torch.Tensor]] = {
    "scaled": lambda change: 1000 * change,
    "noise": lambda change: torch.randn_like(change) * change.square().mean().sqrt(),
    "loud-noise": lambda change: torch.randn_like(change) * change.square().mean().sqrt() * 100,
    "flipped": lambda change: -change,
}


def sabotage(
    fault: str, start: int, optimizer: gradwire.Optimizer, inner: torch.optim.Optimizer
) -> None:
    """Spoils what each step does to the weights, which is what the worker pushes."""
    parameters = [each for group in inner.param_groups for each in group["params"]]
    step = inner.step

    def spoiled() -> None:
        before = [each.detach().clone() for each in parameters if optimizer.steps >= start]
        step()
        for each, old in zip(parameters, before, strict=False):
            each.data.copy_(old + FAULTS[fault](each.data - old))

    vars(inner)["step"] = spoiled


def bad_ranks(name: str) -> tuple[int, ...]:
    """One in 4, or 3 in 16."""
    return tuple(range(1, RUNS[name].workers, 5))


def train(name: str, seed: int, screening: str, fault: str | None) -> training.Result:
    run = RUNS[name]
    faults = {rank: partial(sabotage, fault, run.steps // 2) for rank in bad_ranks(name) if fault}
    return training.by_gradwire(run, seed, {"screening": screening}, faults)


def main(arguments: Sequence[str]) -> None:
    parser = argparse.ArgumentParser(prog="./dev bench faults", description=__doc__)
    runs = ["normed-cnn-sgd", "gpt-adamw", "gpt-adamw-16"]
    parser.add_argument("--runs", nargs="+", choices=RUNS, default=runs, metavar="RUN")
    parser.add_argument("--faults", nargs="+", choices=FAULTS, default=list(FAULTS))
    parser.add_argument("--screenings", nargs="+", default=["faults", "robust"])
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args(arguments)

    table = Table("faults", "Run", "screening", "Fault", "Loss above healthy, %", "Bad", "Named")
    cores, context = len(os.sched_getaffinity(0)), multiprocessing.get_context("spawn")
    with ProcessPoolExecutor(cores, context, torch.set_num_threads, (1,)) as pool:
        cases = [(each, fault) for each in args.screenings for fault in args.faults]
        cases += [("robust", None)] * ("robust" in args.screenings)
        futures = {
            (name, *case): pool.submit(train, name, args.seed, *case)
            for name in args.runs
            for case in [("off", None), *cases]
        }
        for (name, screening, fault), future in futures.items():
            result, healthy = future.result(), futures[name, "off", None].result()
            excess = f"{100 * (result.loss / healthy.loss - 1):.1f}"
            bad = bad_ranks(name) if fault else ()
            ranks = (" ".join(map(str, each)) or "none" for each in (bad, result.named))
            table.add(name, screening, fault or "none", excess, *ranks)
