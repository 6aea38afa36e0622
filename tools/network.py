"""Hosts in network namespaces of their own, on one bridge. Needs root."""

import json
import os
import signal
import subprocess
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

from tools.processes import ROOT, output_of, reaped, spawn

BURST_SECONDS = 0.0006
LEAST_BURST_BYTES = 4500
DELAY_LINE = ROOT / "build/release/bench/delay_line"


@dataclass(frozen=True)
class Distance:
    """What befalls a frame between a host and the switch, in each direction."""

    delay_ms: float
    jitter_ms: float = 0
    loss: float = 0


@dataclass(frozen=True)
class Host:
    namespace: str
    address: str
    switch: str  # The bridge's namespace, and this host's port there.
    port: str

    def shape(self, bits_per_second: float, down: float | None = None) -> None:
        """Limits the host's link, alike in each direction unless told. All headers count."""
        ends = {(self.namespace, "eth0"): bits_per_second}
        ends[self.switch, self.port] = down or bits_per_second
        for (namespace, device), rate in ends.items():
            # A larger burst would let a whole compressed message through at once.
            burst = max(round(rate / 8 * BURST_SECONDS), LEAST_BURST_BYTES)
            bucket = f"tbf rate {rate:.0f}bit burst {burst} latency 100ms"
            command = f"tc -n {namespace} qdisc replace dev {device} root {bucket}"
            subprocess.run(command.split(), check=True)

    @property
    def prefix(self) -> list[str]:
        """Put before a command, runs it on this host."""
        return ["ip", "netns", "exec", self.namespace]


def ip(command: str) -> None:
    subprocess.run(["ip", *command.split()], check=True)


def remove(namespace: str) -> None:
    """Also ends what its processes have left running there."""
    for pid in output_of("ip", "netns", "pids", namespace).split():
        with suppress(ProcessLookupError):
            os.kill(int(pid), signal.SIGKILL)
    ip(f"netns del {namespace}")


@contextmanager
def distant_link(host: Host, distance: Distance) -> Iterator[None]:
    path = ["--delay", distance.delay_ms, "--jitter", distance.jitter_ms, "--loss", distance.loss]
    command = ["ip", "netns", "exec", host.switch, DELAY_LINE, "eth0", host.port, *path]
    with reaped([spawn(command, stdout=subprocess.PIPE)]) as (line,):
        if not (line.stdout and line.stdout.readline()):
            raise ChildProcessError("the delay line did not start")
        for device in ("eth0", host.port):
            ip(f"-n {host.switch} link set {device} txqueuelen 10000")
        ip(f"-n {host.switch} link set eth0 netns {host.namespace}")
        yield


@contextmanager
def hosts(
    count: int, offload: bool = False, distances: Sequence[Distance] = ()
) -> Iterator[list[Host]]:
    """The first ones are at these `distances`, and the rest beside the switch.

    Without segmentation `offload`, the counters see the headers of every 1,500-byte packet.
    """
    with ExitStack() as stack:

        def add_namespace(name: str) -> str:
            namespace = f"gradwire-{os.getpid()}-{name}"
            ip(f"netns add {namespace}")
            stack.callback(remove, namespace)
            return namespace

        switch = add_namespace("switch")
        ip(f"-n {switch} link add br0 up type bridge")
        made = [
            Host(add_namespace(str(i)), f"10.77.0.{i + 1}", switch, f"p{i}") for i in range(count)
        ]
        for i, host in enumerate(made):
            if i < len(distances):
                stack.enter_context(distant_link(host, distances[i]))
            else:
                peer = f"peer name {host.port} netns {switch}"
                ip(f"-n {host.namespace} link add eth0 type veth {peer}")
            ip(f"-n {switch} link set {host.port} master br0 up")
            ip(f"-n {host.namespace} addr add {host.address}/24 dev eth0")
            ip(f"-n {host.namespace} link set eth0 {'' if offload else 'gso_max_segs 1'} up")
            ip(f"-n {host.namespace} link set lo up")
        yield made


def own_address() -> str:
    """That of the host that this process runs on."""
    (device,) = json.loads(output_of("ip", "-json", "-4", "address", "show", "eth0"))
    return str(device["addr_info"][0]["local"])


def interface_bytes() -> int:
    """Bytes received plus sent by the host that this process runs on, Ethernet headers included."""
    statistics = Path("/sys/class/net/eth0/statistics")
    return sum(int((statistics / name).read_text()) for name in ("rx_bytes", "tx_bytes"))
