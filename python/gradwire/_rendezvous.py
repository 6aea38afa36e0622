"""PyTorch's stores and process groups, for the C++ library that has the ranks meet."""

import contextlib
import multiprocessing
import socket
import uuid
import weakref
from collections.abc import Callable, Iterator
from datetime import timedelta

import torch.distributed as dist
from torch.distributed.distributed_c10d import _get_process_group_store
from torch.multiprocessing.spawn import _wrap

from gradwire import _core
from gradwire.errors import UnavailableError

_CONNECT_SECONDS = 5
_group_names: "weakref.WeakKeyDictionary[dist.ProcessGroup, str]" = weakref.WeakKeyDictionary()


class StoreRendezvous:
    """Passes rank 0's address and token to the others, through a store that they share.

    That is their process group's, or that of torchrun's agent, or one that rank 0 starts.
    """

    def __init__(self, timeout: float) -> None:
        self._timeout = timeout
        self._store: dist.Store | None = None  # Kept, since rank 0's may be the server.

    def calls(
        self,
        world_size: int | None,
        group: dist.ProcessGroup | None = None,
        own_rank: Callable[[], int | None] = lambda: None,
    ) -> tuple[Callable[[str], None], Callable[[], str]] | tuple[None, None]:
        """The library's `publish` and `fetch`, if there is a store.

        Args:
            world_size: As the trainer gave it.
            group: The ranks' process group, if it is not the default one.
            own_rank: Gives `Noticeboard::Await` its `once_for`.
        """
        venue = _core.Venue.find(world_size)
        if not venue.has_store:
            return None, None
        if group is None or (world_size or 0) > group.size():
            group = dist.group.WORLD
        shared = group if venue.in_group else None
        name = "" if shared is None else _group_names.setdefault(shared, uuid.uuid4().hex)

        def put(key: str, value: str) -> None:
            # A rank other than 0 has connected, to get, before it sets anything.
            with self._using(venue, shared, serving=not venue.served) as store:
                store.set(key, value)

        def get(key: str) -> str:
            with self._using(venue, shared, serving=False) as store:
                return store.get(key).decode() if store.check([key]) else ""

        return (
            lambda offer: _core.post_offer(world_size, name, put, offer),
            lambda: _core.await_offer(world_size, name, put, get, self._timeout, own_rank()),
        )

    @contextlib.contextmanager
    def _using(
        self, venue: _core.Venue, group: dist.ProcessGroup | None, serving: bool
    ) -> Iterator[dist.Store]:
        """A group's store is not kept, or its port would outlast `destroy_process_group`."""
        try:
            yield self._open(venue, serving) if group is None else _get_process_group_store(group)
        except dist.DistError as error:
            why = str(error).partition("\n")[0]
            if group is not None:
                raise UnavailableError(
                    f"the process group's store is gone, so its rank 0 has ended: {why}"
                ) from None
            self._store = None  # One that rank 0 serves comes back with it.
            raise OSError(why) from None

    def _open(self, venue: _core.Venue, serving: bool) -> dist.Store:
        if self._store is None:
            if not serving:  # Ctrl-C cannot end the store's own wait for a server.
                socket.create_connection((venue.host, venue.port), _CONNECT_SECONDS).close()
            self._store = dist.TCPStore(
                venue.host,
                venue.port,
                is_master=serving,
                timeout=timedelta(seconds=self._timeout),
                wait_for_workers=False,
                multi_tenant=True,
            )
        return self._store


def _store_host(group: dist.ProcessGroup) -> str | None:
    if dist.get_backend(group) in ("mpi", "fake"):  # Their stores hold nothing.
        return None
    store = _get_process_group_store(group)
    while isinstance(store, dist.PrefixStore):
        store = store.underlying_store
    return store.host if isinstance(store, dist.TCPStore) else ""


def runtime() -> tuple[tuple[int, int, str | None] | None, int | None]:
    """The fields of `gradwire::Runtime`."""
    group = dist.group.WORLD
    process = vars(multiprocessing.current_process())
    return (
        None if group is None else (group.rank(), group.size(), _store_host(group)),
        process["_args"][1] if process.get("_target") is _wrap else None,
    )


_core.ask_runtime_through(runtime)
