"""How long training pauses after a killed shard is started again, on ResNet-50's shapes."""

import argparse
import random
import statistics
import tempfile
import threading
import time
from collections.abc import Sequence
from pathlib import Path

import torch

import gradwire
from bench.speed import new_model
from tools.processes import fleet, new_token, servers


class Trainer(threading.Thread):
    def __init__(self, options: gradwire.Options) -> None:
        super().__init__(daemon=True)
        self.options = options
        self.step_ends: list[float] = []
        self.stopping = False

    def run(self) -> None:
        model = new_model()
        for parameter in model.parameters():
            parameter.data.normal_()
            parameter.grad = torch.randn_like(parameter)
        sgd = torch.optim.SGD(model.parameters(), lr=0.01, momentum=0.9, weight_decay=1e-4)
        with gradwire.Optimizer(sgd, model, **self.options) as optimizer:
            while not self.stopping:
                optimizer.step()
                self.step_ends.append(time.monotonic())

    def next_step_end(self) -> float:
        steps = len(self.step_ends)
        while len(self.step_ends) == steps:
            if not self.is_alive():
                raise RuntimeError("the worker failed")
            time.sleep(0.002)
        return self.step_ends[steps]


def main(arguments: Sequence[str]) -> None:
    parser = argparse.ArgumentParser(prog="./dev bench recovery", description=__doc__)
    parser.add_argument("--kills", type=int, default=12)
    parser.add_argument("--shards", type=int, nargs="+", default=[2, 1])
    args = parser.parse_args(arguments)

    torch.set_num_threads(1)
    chance = random.Random(0)
    token = new_token()
    print("| Shards | Kills | Median seconds | Slowest |\n|---|---|---|---|")
    for count in args.shards:
        with (
            tempfile.TemporaryDirectory() as folder,
            fleet(Path(folder), count, env={"GRADWIRE_TOKEN": token}) as shards,
        ):
            trainer = Trainer(
                {"servers": servers(shards), "job": "bench", "token": token, "warmup_steps": 0}
            )
            trainer.start()
            trainer.next_step_end()
            pauses = []
            for _ in range(args.kills):
                time.sleep(chance.uniform(0.5, 10))
                shard = chance.choice(shards)
                shard.kill()
                time.sleep(0.5)  # Lets a step end that already had its replies.
                started = time.monotonic()
                shard.launch()
                pauses.append(trainer.next_step_end() - started)
            trainer.stopping = True
            trainer.join()
        print(f"| {count} | {args.kills} | {statistics.median(pauses):.2f} | {max(pauses):.2f} |")
