"""Ranks without a server, as threads of one process."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import gradwire
from tools.ports import free_addresses


@contextmanager
def peer_groups(count: int, **options: Any) -> Iterator[list[gradwire.PeerGroup]]:
    """One for each rank."""
    with ExitStack() as stack:
        peers = stack.enter_context(free_addresses(count))
        yield [
            stack.enter_context(gradwire.PeerGroup(peers=peers, rank=rank, **options))
            for rank in range(count)
        ]
