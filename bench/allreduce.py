"""The Ring beside Gloo's allreduce, in the same processes, on links of 1 Gbit/s."""

import argparse
import time
from contextlib import ExitStack
from statistics import median

import torch
import torch.distributed as dist

import gradwire
from bench.cluster import cluster, serve
from bench.report import Table
from bench.stepping import GBIT, LEAD_SECONDS
from tools.network import interface_bytes

SIZE = 25_000_000
# The density, where there is one, and whether the sum replaces the input, as Gloo's does.
WAYS = {
    "Gloo": (None, True),
    "Ring, dense": (1.0, True),
    "Ring, density 0.01": (0.01, True),
    "Ring, density 0.01, into a new array": (0.01, False),
}


class Rank:
    """Each public method is a request of `Cluster.ask`."""

    def __init__(self, stack: ExitStack) -> None:
        dist.init_process_group("gloo")
        stack.callback(dist.destroy_process_group)
        torch.manual_seed(dist.get_rank())
        self._rings = {
            way: stack.enter_context(gradwire.AllReduce("ring", SIZE, density, tag=tag))
            for tag, (way, (density, _)) in enumerate(WAYS.items())
            if density
        }
        self._pool = torch.randn(2 * SIZE)
        self._values = self._total = torch.empty(SIZE)
        self._inputs = {way: torch.zeros(SIZE) for way in WAYS}
        self._outputs = {way: torch.zeros(SIZE) for way in WAYS}

    def prepare(self, way: str) -> None:
        start = int(torch.randint(SIZE, ()))
        self._inputs[way] += self._values.copy_(self._pool[start : start + SIZE])
        self._total = self._values

    def call(self, way: str, start: float) -> tuple[float, int]:
        before = interface_bytes()
        time.sleep(max(0, start - time.monotonic()))
        if way in self._rings:
            self._total = self._rings[way](self._values, out=self._values if WAYS[way][1] else None)
        else:
            dist.all_reduce(self._values)
        return time.monotonic(), interface_bytes() - before

    def record(self, way: str) -> float:
        """Returns the share of the sum's entries that are not zero."""
        self._outputs[way] += self._total
        return int(self._total.count_nonzero()) / SIZE

    def error(self, way: str) -> float:
        """Between the outputs, with a last flush, and Gloo's sum of all inputs."""
        dist.all_reduce(self._inputs[way])
        if way in self._rings:
            self._outputs[way] += self._rings[way].flush()
        return float((self._outputs[way] - self._inputs[way]).abs().max())


def measure(ranks: int, calls: int, table: Table) -> None:
    samples: dict[str, list[tuple[float, float, float]]] = {way: [] for way in WAYS}
    with cluster("bench.allreduce", {}, ranks, 0, bits_per_second=GBIT) as made:
        for _ in range(calls + 1):
            for way in WAYS:
                made.ask("prepare", way)
                start = time.monotonic() + LEAD_SECONDS
                ends, traffic = zip(*made.ask("call", way, start), strict=True)
                delivered = min(made.ask("record", way))
                samples[way].append((max(ends) - start, sum(traffic) / ranks, delivered))
        made.shape(10 * GBIT)
        for way in WAYS:
            if (error := max(made.ask("error", way))) > 1e-4:
                raise AssertionError(f"{way} is off by {error}")
    gloo = median(seconds for seconds, *_ in samples["Gloo"][1:])
    for way, (_, *timed) in samples.items():  # The first call connects and touches memory.
        seconds, traffic, shares = zip(*timed, strict=True)
        times = (median(seconds) * 1e3, max(seconds) * 1e3, gloo / median(seconds))
        table.add(ranks, way, *times, median(traffic) / 1e6, median(shares))


def main(arguments: list[str]) -> None:
    parser = argparse.ArgumentParser(prog="./dev bench allreduce", description=__doc__)
    parser.add_argument("--ranks", type=int, nargs="+", default=[2, 4])
    parser.add_argument("--calls", type=int, default=7)
    args = parser.parse_args(arguments)
    columns = ("Ranks", "Allreduce", "Median, ms", "Slowest, ms", "Times Gloo's speed", "MB a rank")
    table = Table("allreduce", *columns, "Density of the sum")
    for ranks in args.ranks:
        measure(ranks, args.calls, table)


if __name__ == "__main__":
    serve(Rank)
