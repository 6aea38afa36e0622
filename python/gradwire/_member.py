"""One rank's place in a job: what the optimizer and the DDP hook have in common."""

import atexit
import functools
import sys
import weakref
from collections.abc import Mapping
from typing import Any

import torch
from torch.utils.dlpack import to_dlpack

from gradwire import _core, _devices
from gradwire._extras import Extras
from gradwire._island_replicas import IslandReplicas
from gradwire._island_worker import IslandWorker, Worker
from gradwire._leaving import Leaving
from gradwire._rendezvous import StoreRendezvous
from gradwire._replicas import Replicas

Scalar = float | torch.Tensor

_MOST_THREADS = 256
_open_members: "weakref.WeakSet[Member]" = weakref.WeakSet()
_hosts: "set[Member]" = set()  # Other ranks need these, even once the trainer has dropped them.


def choose_threads(options: _core.Options) -> None:
    if options.threads is None:
        options.threads = min(torch.get_num_threads(), _MOST_THREADS)


def number_of(value: Scalar) -> float:
    return value.item() if isinstance(value, torch.Tensor) else float(value)


class Member(Leaving):
    _worker: Worker
    _group: Any = None  # The ranks' process group, if it is not the default one.

    def _join(
        self,
        options: _core.Options,
        shapes: Mapping[str, torch.Size],
        replicas: Replicas | None,
        extras: Extras | None,
        rendezvous: StoreRendezvous,
    ) -> None:
        choose_threads(options)
        self._rendezvous = rendezvous  # Rank 0's may serve the others.
        island_size = replicas.island.size if isinstance(replicas, IslandReplicas) else 0
        meeting = options.world_size and max(options.world_size, island_size)
        publish, fetch = rendezvous.calls(meeting, self._group)
        frozen = replicas.frozen if replicas else set()
        connect = functools.partial(
            _core.Worker,
            options,
            [(name, list(shape), name in frozen) for name, shape in shapes.items()],
            [to_dlpack(replica) for replica in replicas.tensors] if replicas else [],
            extras.read if extras else None,
            extras.write if extras else None,
            publish,
            fetch,
            _devices.stream_of,
            _devices.allocate,
        )
        if isinstance(replicas, IslandReplicas) and extras is not None:
            self._worker = IslandWorker(replicas, extras, connect)
        else:
            self._worker = connect()
        _open_members.add(self)
        if self._worker.hosts_shard and self.world_size > 1:
            _hosts.add(self)

    @property
    def rank(self) -> int:
        return self._worker.rank

    @property
    def world_size(self) -> int:
        return self._worker.world_size

    @property
    def round(self) -> int:
        """The job's next round."""
        return int(self.stats()["round"])

    @property
    def steps(self) -> int:
        """The steps that the job has taken. A worker that joins late sets its schedule by this."""
        return int(self.stats()["steps"])

    @property
    def closed(self) -> bool:
        return self._worker.closed

    def stats(self) -> dict[str, float]:
        """This worker's round, bytes each way, compression ratio and timings."""
        return self._worker.stats()

    def report(self, scalars: Mapping[str, Scalar] | None = None, /, **named: Scalar) -> None:
        """Adds values such as `loss=loss` to the shards' metrics and live pages."""
        for name, value in {**(scalars or {}), **named}.items():
            self._worker.report(name, number_of(value))

    def close(self) -> None:
        """Leaves the job. A rank that hosts the shard waits here for the others."""
        _hosts.discard(self)
        self._worker.close(sys.exception() is None)  # As in the `finally` of a run that failed.

    def abandon(self) -> None:
        """Leaves at once, as after an error. The job stays unfinished."""
        _hosts.discard(self)
        self._worker.abandon()


@atexit.register
def _leave_at_exit() -> None:
    """A host must outlast the other ranks. Anyone else cannot know that training is done."""
    failed = hasattr(sys, "last_value")
    for member in list(_open_members):
        if member in _hosts and not failed:
            member.close()
        else:
            member.abandon()
