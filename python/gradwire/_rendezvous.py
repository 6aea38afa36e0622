"""Passes the embedded shard's address and token from rank 0 to the others."""

import contextlib
import itertools
import os
import socket
import time
from datetime import timedelta
from typing import Self

import torch.distributed as dist

from gradwire.errors import UnavailableError

_CONNECT_SECONDS = 5
_POLL_SECONDS = 0.05
_optimizers = itertools.count()


class StoreRendezvous:
    """Uses the store of torchrun's agent, or one that rank 0 starts where there is no agent."""

    def __init__(self, timeout: float) -> None:
        self._timeout = timeout
        self._store: dist.Store | None = None  # Kept, since rank 0's may be the server.

    @classmethod
    def find(cls, timeout: float) -> Self | None:
        named = os.environ.get("MASTER_ADDR") and os.environ.get("MASTER_PORT")
        return cls(timeout) if named else None

    def publish(self, offer: str) -> None:
        host = os.environ.get("TORCHELASTIC_USE_AGENT_STORE") != "True"
        self._open(host).set(self._key(), offer)

    def fetch(self) -> str:
        """Polls, since Ctrl-C cannot end the store's own waits."""
        key = self._key()
        deadline = time.monotonic() + self._timeout
        while time.monotonic() < deadline:
            with contextlib.suppress(OSError, dist.DistError):
                if self._store is None:
                    socket.create_connection(self._address(), _CONNECT_SECONDS).close()
                store = self._store or self._open(host=False)
                if store.check([key]):
                    return store.get(key).decode()
            time.sleep(_POLL_SECONDS)
        raise UnavailableError(
            f"rank 0 did not announce its shard within {self._timeout:g} s. Check that it has "
            "started, and MASTER_ADDR and MASTER_PORT, or raise timeout"
        )

    @staticmethod
    def _address() -> tuple[str, int]:
        return os.environ["MASTER_ADDR"].strip(), int(os.environ["MASTER_PORT"])

    def _open(self, host: bool) -> dist.Store:
        self._store = dist.TCPStore(
            *self._address(),
            is_master=host,
            timeout=timedelta(seconds=self._timeout),
            wait_for_workers=False,
            multi_tenant=True,
        )
        return self._store

    @staticmethod
    def _key() -> str:
        # The agent's store outlives its workers, so each restart needs keys of its own.
        return f"gradwire/{os.environ.get('TORCHELASTIC_RESTART_COUNT', '')}/{next(_optimizers)}"
