"""Hosts in network namespaces of their own, on one bridge. Needs root."""

import os
import subprocess
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path

BURST_SECONDS = 0.0006


@dataclass(frozen=True)
class Host:
    namespace: str
    address: str
    switch: str  # The bridge's namespace, and this host's port there.
    port: str

    def shape(self, bits_per_second: float) -> None:
        """Limits the host's link in each direction. Ethernet, IP and TCP headers count."""
        # A larger burst would let a whole compressed message through at once.
        burst = round(bits_per_second / 8 * BURST_SECONDS)
        bucket = f"tbf rate {bits_per_second:.0f}bit burst {burst} latency 100ms"
        for namespace, device in ((self.namespace, "eth0"), (self.switch, self.port)):
            command = f"tc -n {namespace} qdisc replace dev {device} root {bucket}"
            subprocess.run(command.split(), check=True)

    @property
    def prefix(self) -> list[str]:
        """Put before a command, runs it on this host."""
        return ["ip", "netns", "exec", self.namespace]


def ip(command: str) -> None:
    subprocess.run(["ip", *command.split()], check=True)


@contextmanager
def hosts(count: int, offload: bool = False) -> Iterator[list[Host]]:
    """Without segmentation `offload`, the counters see the headers of every 1,500-byte packet."""
    with ExitStack() as stack:

        def add_namespace(name: str) -> str:
            namespace = f"gradwire-{os.getpid()}-{name}"
            ip(f"netns add {namespace}")
            stack.callback(ip, f"netns del {namespace}")
            return namespace

        switch = add_namespace("switch")
        ip(f"-n {switch} link add br0 up type bridge")
        made = [
            Host(add_namespace(str(i)), f"10.77.0.{i + 1}", switch, f"p{i}") for i in range(count)
        ]
        for host in made:
            ip(f"-n {host.namespace} link add eth0 type veth peer name {host.port} netns {switch}")
            ip(f"-n {switch} link set {host.port} master br0 up")
            ip(f"-n {host.namespace} addr add {host.address}/24 dev eth0")
            ip(f"-n {host.namespace} link set eth0 {'' if offload else 'gso_max_segs 1'} up")
            ip(f"-n {host.namespace} link set lo up")
        yield made


def interface_bytes() -> int:
    """Bytes received plus sent by the host that this process runs on, Ethernet headers included."""
    statistics = Path("/sys/class/net/eth0/statistics")
    return sum(int((statistics / name).read_text()) for name in ("rx_bytes", "tx_bytes"))
