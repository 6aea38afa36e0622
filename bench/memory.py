"""The memory that a worker adds and that a shard holds under DGC, on ResNet-50's shapes."""

import argparse
import re
from collections.abc import Sequence
from pathlib import Path

from bench.cluster import Cluster
from bench.report import Table
from bench.shapes import elements, resnet50
from bench.stepping import WARMUP_STEPS, check, started, step
from bench.synthetic import Workload

MODEL_BYTES = 4 * elements(resnet50())


def take_peak(pid: int) -> int:
    """The most resident bytes since the last call, less the code of programs and libraries."""
    sizes = dict(re.findall(r"(\w+):\s*(\d+) kB", Path(f"/proc/{pid}/status").read_text()))
    Path(f"/proc/{pid}/clear_refs").write_text("5")
    return (int(sizes["VmHWM"]) - int(sizes["RssFile"])) * 1024


def checkpoints(ranks: Cluster) -> int:
    return ranks.shards[0].log().count("checkpointed at round")


def main(arguments: Sequence[str]) -> None:
    argparse.ArgumentParser(prog="./dev bench memory", description=__doc__).parse_args(arguments)
    columns = ("Weight decay", "Peak during", "A worker adds", "The shard holds")
    table = Table("memory", *columns)
    flags = ["--checkpoint-interval", 1, "--log-level", "debug"]
    for decay in (0, 1e-4):
        with started(Workload("resnet50", "sgd", weight_decay=decay), flags=flags) as ranks:
            pids = [rank.pid for rank in ranks.ranks]
            # What the trainer needs anyway, such as torch's code for a backward pass.
            ranks.ask("prepare")
            ranks.ask("backward")
            for pid in pids:
                take_peak(pid)
            idle = {pid: take_peak(pid) for pid in pids}
            ranks.ask("join")
            for stage in ("start and warm-up", "training"):
                steps, before = 0, checkpoints(ranks)
                while steps < WARMUP_STEPS or checkpoints(ranks) < before + 2:
                    step(ranks)
                    steps += 1
                worker = max(take_peak(pid) - idle[pid] for pid in pids)
                shard = take_peak(ranks.shards[0].process.pid)
                table.add(f"{decay:g}", stage, worker / MODEL_BYTES, shard / MODEL_BYTES)
            check(ranks)
