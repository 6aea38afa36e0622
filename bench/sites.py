"""Sites behind home connections: islands, unequal speeds and workers that are lost.

Each site is a host of its own, with its own process group.
"""

import argparse
import itertools
import json
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from bench.home import Home
from bench.report import Table
from bench.stepping import GBIT
from tools import network
from tools.processes import ShardProcess, new_token, output_of, reaped, spawn

COMPUTE = 0.3
SETTLING_STEPS = 48
LOSS_PERIOD = 60


@dataclass
class Site:
    compute: float = COMPUTE
    wrapper: str = ""  # With one, it has two ranks.
    options: dict[str, Any] | None = field(default_factory=dict)
    ranks: list[subprocess.Popen[str]] = field(default_factory=list)

    def place(self, host: network.Host, log: Path, env: dict[str, object]) -> None:
        self.host, self._log, self._env = host, log, env
        log.touch()

    def start(self) -> None:
        task = {"log": str(self._log), "compute": self.compute, "wrapper": self.wrapper}
        command = [
            sys.executable,
            "-m",
            "bench.site",
            json.dumps({**task, "options": self.options}),
        ]
        size = 2 if self.wrapper else 1
        group = {"WORLD_SIZE": size, "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": 29500}
        for rank in range(size):
            env = {**self._env, **group, "RANK": rank, "GLOO_SOCKET_IFNAME": "lo"}
            self.ranks.append(spawn([*self.host.prefix, *command], env))

    def restart(self) -> None:
        """Kills its last rank, and then the others as a launcher does, and starts all anew."""
        with reaped(self.ranks[::-1]):
            self.ranks.clear()
        self.start()

    def times(self, since: float = 0, until: float = float("inf")) -> list[float]:
        lines = self._log.read_text().split("\n")[:-1]
        return [each for each in map(float, lines) if since <= each <= until]

    def moved_bytes(self) -> int:
        files = (f"/sys/class/net/eth0/statistics/{way}_bytes" for way in ("rx", "tx"))
        return sum(map(int, output_of(*self.host.prefix, "cat", *files).split()))


@contextmanager
def training(sites: Sequence[Site]) -> Iterator[None]:
    """They start on fast links, and have settled on the slow ones by the time that it yields."""
    home = Home()
    with ExitStack() as stack:
        *hosts, center = stack.enter_context(
            network.hosts(len(sites) + 1, offload=True, distances=[home.distance] * len(sites))
        )
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        secret = {"GRADWIRE_TOKEN": new_token()}
        shard = ShardProcess(folder, env=secret, host=center.address, prefix=center.prefix)
        stack.callback(shard.kill)
        job = {**secret, "GRADWIRE_SERVERS": shard.address, "GRADWIRE_JOB": "bench"}
        for i, (site, host) in enumerate(zip(sites, hosts, strict=True)):
            host.shape(GBIT)
            site.place(host, folder / str(i), {**job, "GRADWIRE_SITE": f"{i + 1}/{len(sites)}"})
            stack.enter_context(reaped(site.ranks))
            site.start()
        await_steps(sites, SETTLING_STEPS if sites[0].options is not None else 2)
        for host in hosts:
            host.shape(home.up, home.down)
        await_steps(sites, SETTLING_STEPS if sites[0].options is not None else 0)
        yield


def await_steps(sites: Sequence[Site], steps: int) -> None:
    """Of the first site."""
    wanted = len(sites[0].times()) + steps
    while len(sites[0].times()) < wanted:
        if any(rank.poll() is not None for site in sites for rank in site.ranks):
            raise ChildProcessError("a rank has ended")
        time.sleep(0.01)


def rate_alone(compute: float) -> float:
    """Steps in a second, with the plain optimizer and no network."""
    site = Site(compute, options=None)
    with training([site]):
        await_steps([site], round(4 / compute))
        times = site.times()[1:]
    return (len(times) - 1) / (times[-1] - times[0])


def measure_bytes() -> None:
    table = Table("sites-bytes", "Site", "Step, ms", "kB in a step", "Of a single worker's")
    sites, steps = [Site(), Site(wrapper="ddp"), Site(wrapper="fsdp")], 128
    with training(sites):
        start, before = time.monotonic(), [each.moved_bytes() for each in sites]
        await_steps(sites, steps)
        moved = [each.moved_bytes() - old for each, old in zip(sites, before, strict=True)]
        step = (time.monotonic() - start) / steps
    for site, each in zip(sites, moved, strict=True):
        table.add(site.wrapper or "single", 1e3 * step, each / steps / 1e3, each / moved[0])


def measure_uneven() -> None:
    table = Table("sites-uneven", "pace", "Steps in a second", "Alone", "Share, %")
    speeds = (1, 1, 0.5, 0.25)
    rates = {speed: rate_alone(COMPUTE / speed) for speed in set(speeds)}
    alone = sum(rates[speed] for speed in speeds)
    for name, paces in {"fixed": speeds, "auto": ["auto"] * 4}.items():
        sites = [Site(COMPUTE / s, options={"pace": p}) for s, p in zip(speeds, paces, strict=True)]
        with training(sites):
            start = time.monotonic()
            await_steps(sites, 128)
            end = time.monotonic()
            rate = sum(len(each.times(start, end)) for each in sites) / (end - start)
        table.add(name, rate, alone, 100 * rate / alone)


def measure_losses() -> None:
    """Each site in turn loses a rank, one in each period. Its own time away counts as lost."""
    table = Table("sites-losses", "Longest stall, s", "Steps in a second", "Alone", "Useful, %")
    sites = [Site(wrapper="fsdp"), Site(), Site(wrapper="ddp"), Site()]
    alone = len(sites) * rate_alone(COMPUTE)
    stalls = []
    with training(sites):
        start = time.monotonic()
        for lost in sites[:3]:
            time.sleep(LOSS_PERIOD / 4)
            struck = time.monotonic()
            lost.restart()
            time.sleep(struck + LOSS_PERIOD * 3 / 4 - time.monotonic())
            times = [*sites[-1].times(struck - 1), time.monotonic()]
            stalls.append(max(b - a for a, b in itertools.pairwise(times)))
        end = time.monotonic()
        rate = sum(len(each.times(start, end)) for each in sites) / (end - start)
    table.add(max(stalls), rate, alone, 100 * rate / alone, stalls=stalls)


def main(arguments: Sequence[str]) -> None:
    cases = {"bytes": measure_bytes, "uneven": measure_uneven, "losses": measure_losses}
    parser = argparse.ArgumentParser(prog="./dev bench sites", description=__doc__)
    parser.add_argument("--cases", nargs="+", choices=cases, default=list(cases))
    for name in parser.parse_args(arguments).cases:
        cases[name]()
