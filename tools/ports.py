"""Ports on loopback for programs that must be told theirs."""

import socket
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager


@contextmanager
def free_ports(count: int) -> Iterator[list[int]]:
    """Holds the ports meanwhile: a server can listen on one, but the kernel gives it to nobody."""
    with ExitStack() as stack:
        holders = [stack.enter_context(socket.socket()) for _ in range(count)]
        for holder in holders:
            holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
            holder.bind(("127.0.0.1", 0))
        yield [holder.getsockname()[1] for holder in holders]


@contextmanager
def free_addresses(count: int) -> Iterator[list[str]]:
    with free_ports(count) as ports:
        yield [f"127.0.0.1:{port}" for port in ports]
