"""Builds the GPU kernels, and tests and times them: python -m bench.gpu

It needs nvcc with compute-sanitizer, CMake and PyTorch, and no network. If gradwire is installed
too, it then trains a model on the GPU through a real shard.
"""

import argparse
import importlib.util
import json
import math
import os
import statistics
import subprocess
import sys
import time

import torch

from bench import shapes
from bench.report import Table
from bench.torch_dgc import DENSITY, TorchDgc
from tools.processes import ROOT

BUILD = ROOT / "build/gpu"
SANITIZERS = ("memcheck", "racecheck", "initcheck", "synccheck")
MODELS = {"ResNet-50": shapes.resnet50, "GPT-2": shapes.gpt2}
# The step reads three floats for each element and writes two. A copy reads one and writes one.
COPIES_IN_A_STEP = 2.5


def run(*command: object) -> None:
    print("+", *command, flush=True)
    subprocess.run([str(word) for word in command], cwd=ROOT, check=True)


def time_torch(model: list[tuple[int, ...]], device: torch.device, steps: int) -> float:
    parameters = [torch.zeros(shape, device=device) for shape in model]
    peer = TorchDgc(parameters, sampled=False)
    seconds = []
    for _ in range(steps + 1):
        for parameter in parameters:
            parameter.grad = torch.randn_like(parameter)
        torch.get_device_module(device).synchronize()
        start = time.perf_counter()
        peer.step()
        torch.get_device_module(device).synchronize()
        seconds.append(time.perf_counter() - start)
    return statistics.median(seconds[1:])


def benchmark(name: str, device: torch.device, models: list[str], steps: int) -> None:
    columns = ("Step, ms", "Over the copy bandwidth's time", "Speed-up over DGC with torch.topk")
    table = Table("gpu", "Model", *columns)
    for title in models:
        model = MODELS[title]()
        sizes = [str(math.prod(shape)) for shape in model]
        command = [str(BUILD / "gpu_check"), name, "time", str(steps), *sizes]
        ours = json.loads(subprocess.check_output(command))
        if not 1 < ours["bytes"] / (DENSITY * shapes.elements(model)) < 3:
            raise AssertionError(f"the kernels did not do the work: {ours}")
        step, floor = ours["compress_seconds"], COPIES_IN_A_STEP * ours["copy_seconds"]
        table.add(title, step * 1e3, step / floor, time_torch(model, device, steps) / step)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parts = ["test", "bench", "train", "sanitize"]
    parser.add_argument("--parts", nargs="+", choices=parts, default=parts)
    parser.add_argument("--models", nargs="+", choices=MODELS, default=list(MODELS))
    parser.add_argument("--steps", type=int, default=50)
    parser.add_argument("--emulate", action="store_true", help="rehearse it on the CPU")
    args = parser.parse_args()
    if not args.emulate and not torch.cuda.is_available():
        sys.exit("PyTorch finds no GPU. To rehearse without one, pass --emulate")
    name, device = ("emulator", "cpu") if args.emulate else ("0", "cuda")

    settings = ["-DCMAKE_BUILD_TYPE=Release", "-DGRADWIRE_CUDA=ON"]
    run("cmake", "-S", ROOT / "tests/gpu", "-B", BUILD, *settings)
    run("cmake", "--build", BUILD, "--parallel", os.cpu_count())
    if "test" in args.parts:
        run(BUILD / "gpu_check", name, "test")
    if "bench" in args.parts:
        benchmark(name, torch.device(device), args.models, args.steps)
    if "train" in args.parts and importlib.util.find_spec("gradwire"):
        run(sys.executable, "-m", "tests.gpu.train", name)
    elif "train" in args.parts:
        print("NOT RUN: training through a shard, since gradwire is not installed")
    if "sanitize" in args.parts and args.emulate:
        print("NOT RUN: compute-sanitizer, which needs a GPU")
    elif "sanitize" in args.parts:
        for tool in SANITIZERS:
            flags = ["--tool", tool, "--error-exitcode", 1]
            run("compute-sanitizer", *flags, BUILD / "gpu_check", name, "test")


if __name__ == "__main__":
    main()
