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


class Gauge:
    """A process's resident memory, less the code of its program and libraries."""

    def __init__(self, pid: int) -> None:
        self._folder = Path(f"/proc/{pid}")
        self._code_kb = 0
        self.take_peak()

    def take_peak(self) -> int:
        """The most bytes since the last call."""
        sizes = dict(re.findall(r"(\w+):\s*(\d+) kB", (self._folder / "status").read_text()))
        (self._folder / "clear_refs").write_text("5")
        # The system may have dropped some of the code since the peak.
        code_kb = max(self._code_kb, int(sizes["RssFile"]))
        self._code_kb = int(sizes["RssFile"])
        return (int(sizes["VmHWM"]) - code_kb) * 1024


def checkpoints(ranks: Cluster) -> int:
    return ranks.shards[0].log().count("checkpointed at round")


def main(arguments: Sequence[str]) -> None:
    argparse.ArgumentParser(prog="./dev bench memory", description=__doc__).parse_args(arguments)
    columns = ("Weight decay", "Peak during", "A worker adds", "The shard holds")
    table = Table("memory", *columns)
    flags = ["--checkpoint-interval", 1, "--log-level", "debug"]
    for decay in (0, 1e-4):
        workload = Workload("resnet50", "sgd", weight_decay=decay, options={"plan": "sparse"})
        with started(workload, flags=flags) as ranks:
            # What the trainer needs anyway, such as torch's code for a backward pass.
            ranks.ask("prepare")
            ranks.ask("backward")
            workers = [Gauge(rank.pid) for rank in ranks.ranks]
            shard = Gauge(ranks.shards[0].process.pid)
            idle = {worker: worker.take_peak() for worker in workers}
            ranks.ask("join")
            for stage in ("start and warm-up", "training"):
                steps, before = 0, checkpoints(ranks)
                while steps < WARMUP_STEPS or checkpoints(ranks) < before + 2:
                    step(ranks)
                    steps += 1
                added = max(worker.take_peak() - idle[worker] for worker in workers)
                table.add(f"{decay:g}", stage, added / MODEL_BYTES, shard.take_peak() / MODEL_BYTES)
            check(ranks)
