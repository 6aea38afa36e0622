"""Passes the embedded shard's address and token from rank 0 to the others."""

import itertools
import os
import time
from datetime import timedelta
from typing import Self

import torch.distributed as dist

from gradwire.errors import UnavailableError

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
        key = self._key()
        try:
            store = self._open(host=False)
            # The store's own wait cannot be interrupted.
            deadline = time.monotonic() + self._timeout
            while not store.check([key]) and time.monotonic() < deadline:
                time.sleep(_POLL_SECONDS)
            if store.check([key]):
                return store.get(key).decode()
        except dist.DistError as error:
            raise self._silence() from error
        raise self._silence()

    def _silence(self) -> UnavailableError:
        return UnavailableError(
            f"rank 0 did not announce its shard within {self._timeout:g} s. Check that it has "
            "started, and MASTER_ADDR and MASTER_PORT, or raise timeout"
        )

    def _open(self, host: bool) -> dist.Store:
        self._store = dist.TCPStore(
            os.environ["MASTER_ADDR"].strip(),
            int(os.environ["MASTER_PORT"]),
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
