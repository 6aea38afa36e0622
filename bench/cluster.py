"""The ranks and shards of a benchmark, each in a network namespace of its own."""

import json
import os
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from tools import network
from tools.processes import ShardProcess, new_token, reaped, servers, spawn


@dataclass(frozen=True)
class Cluster:
    hosts: list[network.Host]  # The ranks' come first.
    ranks: list[subprocess.Popen[str]]
    shards: list[ShardProcess]

    def shape(self, bits_per_second: float) -> None:
        for host in self.hosts:
            host.shape(bits_per_second)

    def tell(self, *request: object) -> None:
        for rank in self.ranks:
            print(json.dumps(request), file=rank.stdin, flush=True)

    def ask(self, *request: object) -> list[Any]:
        """Sends each rank a line of JSON, and returns the line that each prints."""
        self.tell(*request)
        lines = [rank.stdout.readline() for rank in self.ranks if rank.stdout]
        if not all(lines):
            raise ChildProcessError("a rank has failed")
        return [json.loads(line) for line in lines]


@contextmanager
def cluster(
    module: str,
    argument: object,
    ranks: int,
    shards: int,
    flags: Sequence[object] = (),
    bits_per_second: float | None = None,
    distance: network.Distance | None = None,
) -> Iterator[Cluster]:
    """Runs `module` with a JSON argument on each rank. The environment says how to join.

    Links with a rate offload segmentation, as network cards do, and the others count every header.
    The ranks are at `distance` from the switch, and the shards beside it.
    """
    with ExitStack() as stack:
        offload, far = bits_per_second is not None, [distance] * ranks if distance else []
        hosts = stack.enter_context(network.hosts(ranks + shards, offload, far))
        made = Cluster(hosts, [], [])
        if bits_per_second:
            made.shape(bits_per_second)
        secret = {"GRADWIRE_TOKEN": new_token()}
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        cores = len(os.sched_getaffinity(0))
        for i, host in enumerate(hosts[ranks:]):
            shard = ShardProcess(folder, i, shards, flags, secret, host.address, host.prefix, cores)
            stack.callback(shard.kill)
            made.shards.append(shard)
        env = {
            **secret,
            "GRADWIRE_SERVERS": servers(made.shards),
            "GRADWIRE_JOB": "bench",
            "WORLD_SIZE": ranks,
            "MASTER_ADDR": hosts[0].address,
            "MASTER_PORT": 29500,
            "GLOO_SOCKET_IFNAME": "eth0",
            "TORCH_CPP_LOG_LEVEL": "ERROR",  # These hosts have no names, and torch would warn.
        }
        stack.enter_context(reaped(made.ranks))
        for rank, host in enumerate(hosts[:ranks]):
            command = [*host.prefix, sys.executable, "-m", module, json.dumps(argument)]
            pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
            made.ranks.append(spawn(command, {**env, "RANK": rank}, **pipes))
        yield made


def serve(make: Callable[..., object]) -> None:
    """A rank's side: makes an object from the JSON argument, and calls the methods asked for."""
    with ExitStack() as stack:
        rank = make(stack, **json.loads(sys.argv[1]))
        for line in sys.stdin:
            name, *arguments = json.loads(line)
            print(json.dumps(getattr(rank, name)(*arguments)), flush=True)
