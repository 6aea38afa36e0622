"""A worker's compress step on ResNet-50's shapes, beside its peers, on one thread."""

import argparse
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
from bench.torch_dgc import MOMENTUM, TorchDgc
from gradwire import _core
from tools.processes import ROOT, fleet, servers

SGD = "fused torch.optim.SGD step"
SAMPLED = "DGC in torch operations, sampled threshold"


def new_model() -> nn.Module:
    return nn.ParameterList(torch.zeros(shape) for shape in resnet50())


def timed(step: Callable[[], object]) -> Callable[[], float]:
    def run() -> float:
        start = time.perf_counter()
        step()
        return time.perf_counter() - start

    return run


def compress_time(optimizer: gradwire.Optimizer, instructions: str) -> Callable[[], float]:
    """From the call until the pushes are ready: all of step() but the exchange with the shard."""

    def run() -> float:
        _core.use_instruction_set(instructions)
        before = optimizer.stats()["exchange_seconds"]
        return timed(optimizer.step)() - (optimizer.stats()["exchange_seconds"] - before)

    return run


def measure(address: str, steps: int) -> dict[str, list[float]]:
    contenders: dict[str, tuple[nn.Module, Callable[[], float]]] = {}
    model = new_model()
    fused = torch.optim.SGD(model.parameters(), lr=0.05, momentum=MOMENTUM, fused=True)
    contenders[SGD] = (model, timed(fused.step))
    optimizers: list[gradwire.Optimizer] = []
    best, *others = _core.instruction_sets()
    variants = [("dgc", best), *(("dgc", each) for each in others if each == "AVX2")]
    for recipe, instructions in (*variants, ("dgc-paper", best)):
        name = f"gradwire {recipe}, {instructions.replace('AVX3', 'AVX-512')}"
        model = new_model()
        sgd = torch.optim.SGD(model.parameters(), lr=0.05, momentum=MOMENTUM)
        job = f"job{len(optimizers)}"
        optimizers.append(
            gradwire.Optimizer(sgd, model, servers=address, job=job, recipe=recipe, warmup_steps=0)
        )
        contenders[name] = (model, compress_time(optimizers[-1], instructions))
    for name, sampled in ((SAMPLED, True), ("DGC in torch operations, torch.topk", False)):
        model = new_model()
        contenders[name] = (model, timed(TorchDgc(list(model.parameters()), sampled).step))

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
