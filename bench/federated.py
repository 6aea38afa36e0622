"""Compressed federated rounds against uncompressed FedAvg, on non-IID Fashion-MNIST.

Both see the same clients, data order and vanishings. Each turn is a device's visit of its own: it
connects, catches up from its disk, trains, pushes and disconnects. Nobody waits for a round until
all of its survivors have pushed, so no result depends on the machine's speed.
"""

import argparse
import json
import tempfile
from collections import Counter
from dataclasses import dataclass
from pathlib import Path
from statistics import fmean, stdev
from typing import Any

import torch
from torch import nn
from torch.utils.data import TensorDataset

import gradwire
from examples.federated import chance_for, cosine, small_cnn, split, train_locally
from examples.train import DATA, accuracy, load
from tools.processes import fleet, servers

USERS = 100
DRAWN = 10
VANISHING = 2
ROUNDS = 300
SCORED_ROUNDS = 10
BATCH_SIZE = 50
MOMENTUM = 0.5
UNCOMPRESSED = {"density": 1}
COMPRESSED: list[dict[str, Any]] = [{}, {"outer_lr": 1.4}]


def small_mlp() -> nn.Module:
    return nn.Sequential(nn.Flatten(), nn.Linear(784, 128), nn.ReLU(), nn.Linear(128, 10))


MODELS = {"mlp": small_mlp, "cnn": small_cnn}


@dataclass(frozen=True)
class Result:
    accuracy: float
    uploaded: float
    downloaded: float  # By the devices.
    followed: float  # By one host that stays connected.


def visit(
    model: nn.Module, client: int, data: TensorDataset, rate: float, job: dict[str, Any]
) -> dict[str, float]:
    with torch.no_grad():  # It must not find the last visitor's weights there.
        for parameter in model.parameters():
            parameter.zero_()
    with gradwire.Federation(model, client_id=client, **job) as device:
        decay = cosine(device.round, ROUNDS)
        sgd = torch.optim.SGD(model.parameters(), rate * decay, MOMENTUM)
        chance = chance_for(job["seed"], device.round, client)
        train_locally(model, data, sgd, 1, BATCH_SIZE, chance)
        if not device.push(client, lr_factor=decay):
            raise RuntimeError(f"client {client} was late in round {device.round}")
    return device.stats()


def run(
    name: str,
    seed: int,
    rate: float,
    options: dict[str, Any],
    data: tuple[TensorDataset, TensorDataset],
) -> Result:
    shares = split(data[0], USERS, iid=False, seed=seed)
    torch.manual_seed(seed)
    shared, local = MODELS[name](), MODELS[name]()
    devices: Counter[str] = Counter()
    scores = []
    with tempfile.TemporaryDirectory() as folder, fleet(Path(folder), 1) as shards:
        job = {"servers": servers(shards), "job": "bench", "num_users": USERS, "seed": seed}
        job |= {"frac": DRAWN / USERS, "round_deadline": 0.01, **options}
        with gradwire.Federation(shared, **job) as watcher:  # type: ignore[arg-type]
            for round_ in range(ROUNDS):
                present = chance_for(seed, round_).sample(watcher.drawn, DRAWN - VANISHING)
                for client in present:
                    own = {**job, "state_dir": Path(folder) / f"device{client}"}
                    devices.update(visit(local, client, shares[client], rate, own))
                if watcher.next_round() != len(present) or watcher.round != round_ + 1:
                    raise RuntimeError(f"round {round_} did not close with its {len(present)}")
                if round_ >= ROUNDS - SCORED_ROUNDS:
                    scores.append(accuracy(shared, data[1]))
    watched = watcher.stats()
    uploaded = devices["bytes_pushed"] + watched["bytes_pushed"]
    return Result(fmean(scores), uploaded, devices["bytes_pulled"], watched["bytes_pulled"])


def row(label: str, results: list[Result], dense: list[Result]) -> str:
    def traffic(field: str) -> str:
        ours, theirs = (fmean(getattr(r, field) for r in side) for side in (results, dense))
        return f"{ours / 1e6:.1f} MB, {theirs / ours:.1f}x"

    gaps = [ours.accuracy - theirs.accuracy for ours, theirs in zip(results, dense, strict=True)]
    error = f" ± {stdev(gaps) / len(gaps) ** 0.5:.2f}" if len(gaps) > 1 else ""
    cells = [label, f"{fmean(r.accuracy for r in results):.2f}", f"{fmean(gaps):+.2f}{error}"]
    return f"| {' | '.join(cells + [traffic(f) for f in ('uploaded', 'downloaded', 'followed')])} |"


def main(arguments: list[str]) -> None:
    parser = argparse.ArgumentParser(prog="./dev bench federated")
    parser.add_argument("--model", choices=MODELS, default="mlp")
    parser.add_argument("--seeds", type=int, nargs="+", default=[1, 2, 3, 4, 5])
    parser.add_argument("--lr", type=float, default=0.1)
    parser.add_argument("--options", type=json.loads, nargs="*", default=COMPRESSED, metavar="JSON")
    args = parser.parse_args(arguments)

    torch.set_num_threads(1)
    data = load(DATA, "train"), load(DATA, "t10k")
    settings = [UNCOMPRESSED, *args.options]
    results: list[list[Result]] = [[] for _ in settings]
    for seed in args.seeds:
        for options, kept in zip(settings, results, strict=True):
            kept.append(run(args.model, seed, args.lr, options, data))
            print(f"seed {seed}, {json.dumps(options)}: {kept[-1]}", flush=True)
    print("| Options | Accuracy | Difference | Uploaded | Devices' downloads | A host's download |")
    print("|---|---|---|---|---|---|")
    for options, kept in zip(settings, results, strict=True):
        print(row(json.dumps(options), kept, results[0]))
