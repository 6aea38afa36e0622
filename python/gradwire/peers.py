"""One rank's connections to the others, and what the operations on them have in common."""

import atexit
import os
import threading
import weakref
from collections.abc import Mapping
from typing import Any, Self, Unpack

from gradwire import _core
from gradwire._keywords import PeerOptions, check_names, fill
from gradwire._leaving import Leaving
from gradwire._member import Scalar, number_of
from gradwire._metrics_server import MetricsServer
from gradwire._rendezvous import StoreRendezvous, runtime
from gradwire.errors import InvalidArgumentError

_VARIABLES = ("GRADWIRE_PEERS", "RANK", "WORLD_SIZE", "MASTER_ADDR", "MASTER_PORT")
_IDENTITY = ("peers", "rank", "world_size", "listen")
_open_groups: "weakref.WeakSet[PeerGroup]" = weakref.WeakSet()
_shared_groups: dict[str, "PeerGroup"] = {}
_sharing: dict[str, threading.Lock] = {}


def _given(options: Mapping[str, Any]) -> dict[str, Any]:
    given = {k: v for k in PeerOptions.__annotations__ if (v := options.get(k)) is not None}
    if not isinstance(given.get("peers", ""), str):
        given["peers"] = ",".join(given["peers"])
    if "token_file" in given:
        given["token_file"] = os.path.expanduser(given["token_file"])
    return given


class PeerGroup:
    """Finds the other ranks: those in `peers`, or else those of the process group or the launcher.

    Operations that are given no `group` share one that lasts until the process ends.
    """

    def __init__(self, **options: Unpack[PeerOptions]) -> None:
        check_names(options, PeerOptions)
        self._given = given = _given(options)
        native = _core.PeerOptions()
        fill(native, given)
        self._store = StoreRendezvous(native.timeout)  # Rank 0's may serve the others.
        publish, fetch = self._store.calls(
            native.world_size,
            own_rank=lambda: _core.Launch.find(native.rank, native.world_size).rank,
        )
        self._native = _core.PeerGroup.connect(native, publish, fetch)
        self._server = (
            MetricsServer(given["http"], self._native.metrics) if "http" in given else None
        )
        self._process = os.getpid()
        _open_groups.add(self)

    @property
    def rank(self) -> int:
        return self._native.rank

    @property
    def world_size(self) -> int:
        return self._native.world_size

    @property
    def http(self) -> str | None:
        """Where `/metrics` is served, with the port that was taken for a 0."""
        return self._server.address if self._server else None

    def metrics(self) -> str:
        """The `stats()` of the open operations, in Prometheus's text format."""
        return self._native.metrics()

    def close(self) -> None:
        """Ends the open operations, and waits until the peers have all that was sent to them."""
        _open_groups.discard(self)
        server, self._server = self._server, None
        if server and self._process == os.getpid():
            server.close()
        self._native.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


def group_for(options: Mapping[str, Any]) -> PeerGroup:
    given = _given(options)
    group: PeerGroup | None = options.get("group")
    if group is not None:
        if not isinstance(group, PeerGroup):
            raise TypeError(f"group must be a gradwire.PeerGroup, not {type(group).__name__}")
        if given:
            raise InvalidArgumentError(f"with a group, give {', '.join(given)} to the PeerGroup")
        return group
    identity = [given.get(name) for name in _IDENTITY]
    launched = [os.environ.get(name) for name in _VARIABLES]
    key = repr((os.getpid(), identity, launched, runtime()))
    with _sharing.setdefault(key, threading.Lock()):
        if key in _shared_groups and not _shared_groups[key]._native.healthy:
            _shared_groups.pop(key).close()
        if key not in _shared_groups:
            _shared_groups[key] = PeerGroup(**given)
        group = _shared_groups[key]
    if differing := [name for name, each in given.items() if group._given.get(name) != each]:
        raise InvalidArgumentError(
            f"this operation would share the group of an earlier one, which had another "
            f"{' and '.join(differing)}. Leave that out here, or make a gradwire.PeerGroup and "
            "give it to both as group="
        )
    return group


class Operation(Leaving):
    """All ranks open the same operations for each tag, and make the same calls on each."""

    group: PeerGroup
    _native: _core.PeerOperation

    @property
    def rank(self) -> int:
        return self.group.rank

    @property
    def world_size(self) -> int:
        return self.group.world_size

    @property
    def closed(self) -> bool:
        return self._native.closed

    def stats(self) -> dict[str, float]:
        """This rank's steps, bytes, dropped messages, and distance from its neighbours."""
        return self._native.stats()

    def report(self, scalars: Mapping[str, Scalar] | None = None, /, **named: Scalar) -> None:
        """Adds values such as `loss=loss` to the group's metrics."""
        for name, value in {**(scalars or {}), **named}.items():
            self._native.report(name, number_of(value))

    def close(self) -> None:
        """Frees the tag, and waits until the peers have all that was sent to them."""
        self._native.close()

    def abandon(self) -> None:
        """Leaves without any last exchange, as after an error."""
        self._native.close()


@atexit.register
def _close_at_exit() -> None:
    for group in list(_open_groups):
        group.close()
