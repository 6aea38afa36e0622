"""Passes the embedded shard's address and token from rank 0 to the others."""

import itertools
import os
from datetime import timedelta

import torch.distributed as dist

from gradwire.errors import UnavailableError

_optimizers = itertools.count()


class StoreRendezvous:
    """Uses the store of torchrun's agent, or one that rank 0 starts where there is no agent."""

    def __init__(self, timeout: float) -> None:
        self._timeout = timeout
        self._store: dist.TCPStore | None = None  # Kept, since rank 0's may be the server.

    @staticmethod
    def available() -> bool:
        return bool(os.environ.get("MASTER_ADDR") and os.environ.get("MASTER_PORT"))

    def publish(self, offer: str) -> None:
        host = os.environ.get("TORCHELASTIC_USE_AGENT_STORE") != "True"
        self._open(host).set(self._key(), offer)

    def fetch(self) -> str:
        try:
            return self._open(host=False).get(self._key()).decode()
        except dist.DistError as error:
            raise UnavailableError(
                f"rank 0 did not announce its shard within {self._timeout:g} s. Check that it has "
                "started, and MASTER_ADDR and MASTER_PORT, or raise timeout"
            ) from error

    def _open(self, host: bool) -> dist.TCPStore:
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
