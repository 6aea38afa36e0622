"""A worker's compress step on ResNet-50's shapes, beside its peers, on one thread."""

import argparse
import math
import statistics
import subprocess
import tempfile
import time
from collections.abc import Callable, Sequence
from pathlib import Path

import torch
from torch import nn

import gradwire
from bench.shapes import resnet50
from tools.processes import ROOT, fleet, servers

DENSITY = 0.001
MOMENTUM = 0.9
SGD = "fused torch.optim.SGD step"
SAMPLED = "DGC in torch operations, sampled threshold"


class TorchDgc:
    """Momentum correction and selection for each tensor, with no encoding."""

    def __init__(self, model: nn.Module, sampled: bool) -> None:
        self.parameters = list(model.parameters())
        self.state = [(torch.zeros(p.numel()), torch.zeros(p.numel())) for p in self.parameters]
        self.sampled = sampled
        self.sent: list[tuple[torch.Tensor, torch.Tensor]] = []

    def select(self, magnitudes: torch.Tensor) -> torch.Tensor:
        k = math.ceil(DENSITY * len(magnitudes))
        stride = min(97, int(len(magnitudes) * DENSITY / 2))
        if not self.sampled or stride < 2:
            return magnitudes.topk(k, sorted=False).indices
        sample = magnitudes[::stride]
        threshold = sample.topk(math.ceil(DENSITY * len(sample)), sorted=False).values.min()
        found = (magnitudes >= threshold).nonzero().view(-1)
        return found if len(found) <= k else found[magnitudes[found].topk(k, sorted=False).indices]

    def step(self) -> None:
        self.sent = []
        for parameter, (u, v) in zip(self.parameters, self.state, strict=True):
            assert parameter.grad is not None
            torch.add(parameter.grad.view(-1), u, alpha=MOMENTUM, out=u)
            v.add_(u)
            indices = self.select(v.abs())
            self.sent.append((indices, v[indices]))
            v.index_fill_(0, indices, 0)
            u.index_fill_(0, indices, 0)


def new_model() -> nn.Module:
    return nn.ParameterList(torch.zeros(shape) for shape in resnet50())


def timed(step: Callable[[], object]) -> Callable[[], float]:
    def run() -> float:
        start = time.perf_counter()
        step()
        return time.perf_counter() - start

    return run


def compress_time(optimizer: gradwire.Optimizer) -> Callable[[], float]:
    """From the call until the pushes are ready: all of step() but the exchange with the shard."""

    def run() -> float:
        before = optimizer.stats()["exchange_seconds"]
        return timed(optimizer.step)() - (optimizer.stats()["exchange_seconds"] - before)

    return run


def measure(address: str, steps: int) -> dict[str, list[float]]:
    contenders: dict[str, tuple[nn.Module, Callable[[], float]]] = {}
    model = new_model()
    fused = torch.optim.SGD(model.parameters(), lr=0.05, momentum=MOMENTUM, fused=True)
    contenders[SGD] = (model, timed(fused.step))
    optimizers = []
    for recipe in ("dgc", "dgc-paper"):
        model = new_model()
        sgd = torch.optim.SGD(model.parameters(), lr=0.05, momentum=MOMENTUM)
        optimizers.append(
            gradwire.Optimizer(
                sgd, model, servers=address, job=recipe, recipe=recipe, warmup_steps=0
            )
        )
        contenders[f"gradwire {recipe}"] = (model, compress_time(optimizers[-1]))
    for name, sampled in ((SAMPLED, True), ("DGC in torch operations, torch.topk", False)):
        model = new_model()
        contenders[name] = (model, timed(TorchDgc(model, sampled).step))

    # They take turns on the same fresh gradients, so that the machine's moods touch all alike.
    times: dict[str, list[float]] = {name: [] for name in contenders}
    for _ in range(steps):
        gradients = [torch.randn(shape) for shape in resnet50()]
        for name, (model, run) in contenders.items():
            for parameter, gradient in zip(model.parameters(), gradients, strict=True):
                parameter.grad = gradient
            times[name].append(run())
    for optimizer in optimizers:
        stats = optimizer.stats()
        if stats["round"] != steps or not 100 < stats["last_compression_ratio"] < 2000:
            raise AssertionError(f"gradwire did not do the work: {stats}")
        optimizer.close()
    return times


def main(arguments: Sequence[str]) -> None:
    parser = argparse.ArgumentParser(prog="./dev bench speed", description=__doc__)
    parser.add_argument("--steps", type=int, default=40)
    args = parser.parse_args(arguments)

    torch.set_num_threads(1)
    torch.manual_seed(0)
    settling = 5
    with tempfile.TemporaryDirectory() as folder, fleet(Path(folder), 1) as shards:
        times = measure(servers(shards), settling + args.steps)
    medians = {name: statistics.median(each[settling:]) for name, each in times.items()}
    print("| Step | Median ms | Slowest ms | Over fused SGD | Speed-up over sampled torch DGC |")
    print("|---|---|---|---|---|")
    for name, median in medians.items():
        print(
            f"| {name} | {median * 1e3:.1f} | {max(times[name][settling:]) * 1e3:.1f} "
            f"| {median / medians[SGD]:.2f}x | {medians[SAMPLED] / median:.1f}x |",
            flush=True,
        )
    subprocess.run([ROOT / "build/release/bench/codec_bench"], check=True)
