"""Ranks without a server, as threads of one process."""

import socket
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import gradwire


@contextmanager
def free_addresses(count: int) -> Iterator[list[str]]:
    """Holds the ports meanwhile, so that a rank can listen on one but no client is given it."""
    with ExitStack() as stack:
        holders = [stack.enter_context(socket.socket()) for _ in range(count)]
        for holder in holders:
            holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
            holder.bind(("127.0.0.1", 0))
        yield [f"127.0.0.1:{holder.getsockname()[1]}" for holder in holders]


@contextmanager
def peer_groups(count: int, **options: Any) -> Iterator[list[gradwire.PeerGroup]]:
    """One for each rank."""
    with ExitStack() as stack:
        peers = stack.enter_context(free_addresses(count))
        yield [
            stack.enter_context(gradwire.PeerGroup(peers=peers, rank=rank, **options))
            for rank in range(count)
        ]
