"""Accuracy beside dense SGD, and bytes by the network interface's counters."""

import argparse
import json
import statistics
import subprocess
import sys
import tempfile
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import torch
from torch import nn

import gradwire
from examples.train import DATA, accuracy, cnn, load
from tools import network
from tools.processes import ShardProcess, new_token, reaped, servers, spawn, wait_for_all

SHARDS = 2
WORKERS = 4
BATCH = 32
EPOCHS = 4
WARMUP_STEPS = 200


def mlp() -> nn.Module:
    return nn.Sequential(
        nn.Flatten(),
        nn.Linear(784, 400),
        nn.ReLU(),
        nn.Linear(400, 200),
        nn.ReLU(),
        nn.Linear(200, 10),
    )


MODELS: dict[str, Callable[[], nn.Module]] = {"cnn": cnn, "mlp": mlp}
METHODS: dict[str, dict[str, Any]] = {"default": {}, "dgc-paper": {"recipe": "dgc-paper"}}


def train(model_name: str, seed: int, options: dict[str, Any] | None) -> dict[str, float]:
    """As one of the workers or, with no options, as dense SGD on all of their batches."""
    images, labels = load(DATA, "train").tensors
    torch.manual_seed(seed)
    model = MODELS[model_name]()
    orders = [torch.randperm(len(labels)) for _ in range(EPOCHS)]
    whole = WORKERS * BATCH
    batches = [rows for order in orders for rows in order.split(whole) if len(rows) == whole]

    optimizer: torch.optim.Optimizer = torch.optim.SGD(model.parameters(), lr=0.05, momentum=0.9)
    read_counters: Callable[[], int] = int if options is None else network.interface_bytes
    counters = [read_counters()]
    with ExitStack() as stack:
        if options is not None:
            optimizer = worker = stack.enter_context(
                gradwire.Optimizer(optimizer, model, **options)
            )
            batches = [rows[worker.rank :: WORKERS] for rows in batches]
        schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, len(batches))
        for step, rows in enumerate(batches):
            if step == WARMUP_STEPS:
                counters.append(read_counters())
            optimizer.zero_grad()
            nn.functional.cross_entropy(model(images[rows]), labels[rows]).backward()
            optimizer.step()
            schedule.step()
    counters.append(read_counters())

    dense_step = 2 * 4 * sum(p.numel() for p in model.parameters())
    return {
        "accuracy": accuracy(model, load(DATA, "t10k")),
        "steady_bytes": counters[2] - counters[1],
        "steady_dense": dense_step * (len(batches) - WARMUP_STEPS),
        "whole_bytes": counters[2] - counters[0],
        "whole_dense": dense_step * len(batches),
    }


def run_distributed(model: str, seed: int, options: dict[str, Any]) -> list[dict[str, float]]:
    secret = {"GRADWIRE_TOKEN": new_token()}
    with ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        hosts = stack.enter_context(network.hosts(SHARDS + WORKERS))
        shards = []
        for i, host in enumerate(hosts[:SHARDS]):
            shards.append(ShardProcess(folder, i, SHARDS, (), secret, host.address, host.prefix))
            stack.callback(shards[-1].kill)
        workers = stack.enter_context(reaped([]))
        for rank, host in enumerate(hosts[SHARDS:]):
            place = {
                "servers": servers(shards),
                "job": "bench",
                "rank": rank,
                "world_size": WORKERS,
            }
            task = json.dumps([model, seed, {**options, **place}])
            command = [*host.prefix, sys.executable, "-m", "bench.quality", task]
            workers.append(spawn(command, secret, stdout=subprocess.PIPE))
        wait_for_all(workers)
        results = [json.loads(worker.communicate()[0]) for worker in workers]
    if len({result["accuracy"] for result in results}) != 1:
        raise AssertionError(f"the replicas differ: {results}")
    return results


def report(model: str, method: str, runs: Sequence[Sequence[dict[str, float]]]) -> None:
    def ratio(part: str) -> str:
        real = sum(result[f"{part}_bytes"] for run in runs for result in run)
        dense = sum(result[f"{part}_dense"] for run in runs for result in run)
        return f"{dense / real if real else 1:.0f}x"

    scores = [run[0]["accuracy"] for run in runs]
    each = ", ".join(f"{score:.2f}" for score in scores)
    mean = statistics.mean(scores)
    print(f"| {model} | {method} | {mean:.2f} | {each} | {ratio('steady')} | {ratio('whole')} |")
    sys.stdout.flush()


def main(arguments: Sequence[str]) -> None:
    parser = argparse.ArgumentParser(prog="./dev bench quality", description=__doc__)
    parser.add_argument("--models", nargs="+", choices=MODELS, default=list(MODELS))
    parser.add_argument("--seeds", nargs="+", type=int, default=[0, 1, 2])
    parser.add_argument(
        "--options", nargs="+", type=json.loads, help="JSON keywords to try in place of the methods"
    )
    args = parser.parse_args(arguments)
    methods = {json.dumps(each): each for each in args.options} if args.options else METHODS

    torch.set_num_threads(1)
    print("| Model | Method | Accuracy | By seed | Ratio after warm-up | Whole run |")
    print("|---|---|---|---|---|---|")
    for model in args.models:
        if not args.options:
            report(model, "dense", [[train(model, seed, None)] for seed in args.seeds])
        for method, options in methods.items():
            report(model, method, [run_distributed(model, seed, options) for seed in args.seeds])


if __name__ == "__main__":
    print(json.dumps(train(*json.loads(sys.argv[1]))))
