"""Drives the ranks of bench.synthetic, and checks what they have done."""

import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import asdict

from bench.cluster import Cluster, cluster
from bench.synthetic import Workload

MBIT = 1e6
GBIT = 1e9
WARMUP_STEPS = 200  # The default of the recipe "dgc".
LEAD_SECONDS = 0.002
# Unrelated vectors of the probe's size have a cosine of about 0.001.
LEAST_COSINE = 0.005


@contextmanager
def started(workload: Workload, ranks: int = 2, flags: Sequence[object] = ()) -> Iterator[Cluster]:
    """Ranks that have their models and have yet to join, on links of 10 Gbit/s."""
    shards = 1 if workload.exchange == "gradwire" else 0
    with cluster("bench.synthetic", asdict(workload), ranks, shards, flags, 10 * GBIT) as made:
        made.ask("watch")
        yield made


def step(ranks: Cluster) -> float:
    """The seconds from all ranks' start until the last has its new weights."""
    ranks.ask("prepare")
    start = time.monotonic() + LEAD_SECONDS
    end: float = max(ranks.ask("step", start))
    return end - start


def check(ranks: Cluster) -> None:
    """All ranks have the same weights, and since "watch" those have followed each's gradients."""
    digests, cosines = zip(*ranks.ask("verdict"), strict=True)
    if len(set(digests)) != 1 or min(cosines) < LEAST_COSINE:
        raise AssertionError(f"the exchange did not do its work: {digests}, {cosines}")
