"""How much of a 1 Gbit/s link one worker and one shard fill, with no compression or journal."""

import argparse
import os
import statistics
import time
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from bench.cluster import Cluster
from bench.report import Table
from bench.shapes import elements, resnet50
from bench.stepping import GBIT, LEAD_SECONDS, check, started, step
from bench.synthetic import Workload

PAYLOAD_BYTES = 4 * elements(resnet50())
# The reply has begun once this much has come within one look. Acknowledgements are far less.
REPLY_BYTES = 60_000
LOOK_SECONDS = 0.002


def received(pid: int) -> int:
    lines = Path(f"/proc/{pid}/net/dev").read_text().splitlines()
    return next(int(line.split()[1]) for line in lines if "eth0:" in line)


def phases(ranks: Cluster) -> tuple[float, float]:
    """The push lasts from the call of step() until the reply begins, and the pull from then on."""
    ranks.ask("prepare")
    start = time.monotonic() + LEAD_SECONDS
    with ThreadPoolExecutor(1) as pool:
        stepping = pool.submit(ranks.ask, "step", start)
        before = now = received(ranks.ranks[0].pid)
        while now - before < REPLY_BYTES and not stepping.done():
            turn = time.monotonic()
            time.sleep(LOOK_SECONDS)
            before, now = now, received(ranks.ranks[0].pid)
        (end,) = stepping.result()
    return turn - start, end - turn


def main(arguments: Sequence[str]) -> None:
    parser = argparse.ArgumentParser(prog="./dev bench fill", description=__doc__)
    parser.add_argument("--steps", type=int, default=7)
    args = parser.parse_args(arguments)

    cores = len(os.sched_getaffinity(0))  # As a lone worker has by default, and as the shard has.
    workload = Workload("resnet50", "sgd", options={"density": 1, "threads": cores})
    with started(workload, ranks=1, flags=["--durability", "checkpoints"]) as ranks:
        ranks.ask("join")
        step(ranks)
        ranks.shape(GBIT)
        pushes, pulls = zip(*(phases(ranks) for _ in range(args.steps)), strict=True)
        check(ranks)
    table = Table("fill", "Phase", "Median, ms", "Float32 payload, % of the link")
    for name, times in (("push", pushes), ("pull", pulls)):
        seconds = statistics.median(times)
        table.add(name, seconds * 1e3, 100 * 8 * PAYLOAD_BYTES / seconds / GBIT, seconds=times)
