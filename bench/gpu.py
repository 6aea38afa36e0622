"""Runs every check and benchmark that needs a GPU, and prints their tables."""

import argparse
import json
import math
import os
import re
import statistics
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor, as_completed
from pathlib import Path

import torch

from bench import shapes
from bench.report import Table
from bench.torch_dgc import DENSITY, TorchDgc
from tools.processes import ROOT, output_of, spawn

BUILD = ROOT / "build/release"
SANITIZERS = ("memcheck", "racecheck", "initcheck", "synccheck")
CHECK_SECONDS = 300  # It leaves the other half of 10 minutes to the benchmarks.
TIMED_OUT = 124  # The status of timeout(1).
MODELS = {
    "ResNet-50": shapes.resnet50(),
    "GPT-2 small": shapes.gpt2(),
    "A billion parameters": shapes.gpt2(width=2048, layers=18),
}
# The step reads three floats for each element and writes two. A copy reads one and writes one.
COPIES_IN_A_STEP = 2.5


def checks(emulate: bool) -> dict[str, list[object]]:
    """Each command prints how many tests have passed."""
    only = f"--gtest_filter=*/{'Emulator' if emulate else 'Gpu'}"
    # LibTorch finds its GPUs only if their library has been loaded.
    libraries = Path(torch.__file__).with_name("lib")
    with_cuda = [f"LD_LIBRARY_PATH={libraries}:{os.getenv('LD_LIBRARY_PATH', '')}"]
    with_cuda += [] if emulate else [f"LD_PRELOAD={libraries / 'libtorch_cuda.so'}"]
    pytest = [sys.executable, "-m", "pytest", "-q", "--numprocesses", 4, "tests/python/test_gpu.py"]
    return {
        "The kernels against the CPU's codecs": [BUILD / "tests/compression_test", only],
        "The C++ worker": [BUILD / "tests/protocol_test", only],
        "LibTorch": ["env", *with_cuda, BUILD / "tests/torch_test", only],
        "PyTorch": [*pytest, "-k", "emulated" if emulate else "cuda"],
    }


def sanitized_checks() -> dict[str, list[object]]:
    kernels = BUILD / "tests/compression_test", "--gtest_filter=*/Gpu"
    return {
        tool: ["compute-sanitizer", "--tool", tool, "--error-exitcode", 1, *kernels]
        for tool in SANITIZERS
    }


def outcome_of(command: list[object]) -> int | str:
    """The number of tests if all have passed and none was skipped, or else what went wrong."""
    # Only timeout itself would otherwise die with this process.
    limited = ["timeout", CHECK_SECONDS, "setpriv", "--pdeathsig", "KILL", *command]
    with spawn(limited, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, cwd=ROOT) as process:
        output = process.communicate()[0]
    count = re.search(r"PASSED  \] (\d+)|(\d+) passed", output)
    if process.returncode == 0 and count and "SKIPPED" not in output:
        return int(count[1] or count[2])
    print("+", *command, f"\n{output}", flush=True)
    return "UNFINISHED" if process.returncode == TIMED_OUT else "FAILED"


def check(table: Table, commands: dict[str, list[object]]) -> bool:
    with ThreadPoolExecutor(len(commands)) as pool:
        names = {pool.submit(outcome_of, command): name for name, command in commands.items()}
        for done in as_completed(names):
            table.add(names[done], done.result())
    return all(isinstance(each.result(), int) for each in names)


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


def compress(emulate: bool) -> None:
    name, device, steps = ("emulator", "cpu", 1) if emulate else ("0", "cuda", 30)
    peers = ("Speed-up over torch.topk by tensor", "On one flat tensor")
    table = Table("gpu", "Model", "Step, ms", "Over the bandwidth's time", *peers)
    for title, model in list(MODELS.items())[: 1 if emulate else None]:
        ours = json.loads(output_of(BUILD / "bench/gpu_speed", name, steps, *map(math.prod, model)))
        if not 1 < ours["bytes"] / (DENSITY * shapes.elements(model)) < 3:
            raise AssertionError(f"the kernels did not do the work: {ours}")
        step, floor = ours["compress_seconds"], COPIES_IN_A_STEP * ours["copy_seconds"]
        layouts: list[list[tuple[int, ...]]] = [model, [(shapes.elements(model),)]]
        ratios = [time_torch(each, torch.device(device), steps) / step for each in layouts]
        table.add(title, step * 1e3, step / floor, *ratios)
        torch.cuda.empty_cache()


def main(argv: list[str]) -> None:
    parser = argparse.ArgumentParser(prog="./dev gpu", description=__doc__)
    parts = ["check", "compress", "speed", "loss", "sanitize"]
    parser.add_argument("--parts", nargs="+", choices=parts, default=parts)
    parser.add_argument("--options", type=json.loads, default={}, help="gradwire's, as JSON")
    parser.add_argument("--emulate", action="store_true", help="rehearse a small part on the CPU")
    args = parser.parse_args(argv)
    if not args.emulate and not torch.cuda.is_available():
        sys.exit("PyTorch finds no GPU. To rehearse without one, pass --emulate")
    where = "The emulator" if args.emulate else torch.cuda.get_device_name()
    print(f"{where}, PyTorch {torch.__version__}, {os.cpu_count()} cores", flush=True)

    passed = True
    if "check" in args.parts:
        passed = check(Table("gpu-checks", "Check", "Tests passed"), checks(args.emulate))
    if "compress" in args.parts:
        compress(args.emulate)
    if {"speed", "loss"} & set(args.parts):
        from bench import gpu_training  # It needs transformers.

        gpu_training.main(args.parts, args.options, args.emulate)
    # Last, because these are slow and starve whatever else uses the GPU.
    if "sanitize" in args.parts and not args.emulate:
        table = Table("gpu-sanitizer", "compute-sanitizer's tool", "Tests passed")
        passed &= check(table, sanitized_checks())
    sys.exit(0 if passed else "A check has failed")


if __name__ == "__main__":
    main(sys.argv[1:])
