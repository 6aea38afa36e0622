"""Federated rounds: a few of many clients train at a time, each on data of its own."""

import atexit
import operator
import os
import weakref
from collections.abc import Iterable, Mapping
from typing import Any, Self, SupportsIndex, Unpack

import torch

from gradwire import _core
from gradwire._extras import Buffers
from gradwire._member import Scalar, choose_threads, number_of
from gradwire._replicas import Replicas, as_array
from gradwire.options import Options, to_native

_open_federations: "weakref.WeakSet[Federation]" = weakref.WeakSet()


class Federation:
    """Hosts some or all of a federated job's clients, which take turns on `model`.

        with gradwire.Federation(model, num_users=100) as federation:
            while federation.round < 50:
                for client in federation.drawn:
                    train(model, data[client])
                    federation.push(client)
                federation.next_round()

    Creating it, `push`, `skip`, `next_round`, `sync` and `finish` leave the model at the shared
    weights and buffers, with no gradients. A new job starts from those of its first host.

    Args:
        model: The module that the clients train.
        num_users: How many clients the job has. Their ids count from 0.
        client_id: The id or ids that this process hosts. By default, all.
        frac: The fraction of all clients that each round draws.
        min_clients: A round with fewer pushes is skipped, and they count in the next.
        weighted: Weight the mean by the `samples` of each push.
        state_dir: Where the clients' residuals and the last weights rest. By default, in memory.
        first_download: A quantization, such as "blockwise8", for the weights that it starts with.
        **options: See `Options` and docs/reference/options.md.
    """

    def __init__(
        self,
        model: torch.nn.Module,
        *,
        num_users: int,
        client_id: SupportsIndex | Iterable[SupportsIndex] | None = None,
        frac: float = 0.1,
        min_clients: int = 1,
        weighted: bool = False,
        state_dir: str | os.PathLike[str] | None = None,
        first_download: str | None = None,
        **options: Unpack[Options],
    ) -> None:
        if not isinstance(model, torch.nn.Module):
            raise TypeError(f"gradwire.Federation takes a model, not {type(model).__name__}")
        common = to_native(options)
        choose_threads(common)
        native = _native_options(
            common=common,
            num_users=num_users,
            client_id=None if client_id is None else _ids(client_id),
            frac=frac,
            min_clients=min_clients,
            weighted=weighted,
            state_dir=None if state_dir is None else os.path.expanduser(state_dir),
            first_download=first_download,
        )
        self._replicas = Replicas(
            model, stepped_here=False, with_frozen=common.share_frozen is not False
        )
        buffers = Buffers(model, self._replicas, common.share_buffers)
        self._host = _core.Federation(
            native,
            [(name, list(shape)) for name, shape in self._replicas.shapes.items()],
            [as_array(replica) for replica in self._replicas.tensors],
            buffers.read,
            buffers.write,
        )
        _open_federations.add(self)
        self._show_shared()

    @property
    def round(self) -> int:
        return self._host.round

    @property
    def drawn(self) -> list[int]:
        """The clients hosted here that this round has drawn and that have yet to push."""
        return self._host.drawn

    @property
    def exact(self) -> bool:
        """False while the weights have the error of a quantized first download."""
        return self._host.exact

    @property
    def closed(self) -> bool:
        return self._host.closed

    def push(self, client_id: int, *, samples: int | None = None, lr_factor: float = 1) -> bool:
        """Sends how far the client has moved the model or, in the recipe "gradient", its gradients.

        Args:
            client_id: One of `drawn`.
            samples: The client's weight in the mean, if the job is weighted.
            lr_factor: Where a schedule stands, as a fraction of the full learning rate: the one
                that the client has trained with or, in the recipe "gradient", `outer_lr`.

        Returns:
            Whether it came in time. If not, it is back in the client's residual.
        """
        self._replicas.collect_writes()
        gradients = {
            position: as_array(parameter.grad)
            for position, parameter in enumerate(self._replicas.parameters)
            if parameter.grad is not None and self._host.takes_gradients
        }
        counted = self._host.push(
            operator.index(client_id),
            None if samples is None else operator.index(samples),
            lr_factor,
            list(gradients.values()),
            list(gradients),
        )
        self._show_shared()
        return counted

    def skip(self, client_id: int) -> None:
        """Says that a drawn client has nothing for this round, so that nobody waits for it."""
        self._host.skip(operator.index(client_id))
        self._show_shared()

    def next_round(self) -> int:
        """Waits for this round to end, and enters the job's open one, which may be several later.

        Returns how many clients contributed to the round before that: 0 if it was skipped.
        """
        contributors = self._host.next_round()
        self._show_shared()
        return contributors

    def sync(self) -> None:
        """Makes the weights exact. That is a download only after a quantized one."""
        self._host.sync()
        self._show_shared()

    def report(self, scalars: Mapping[str, Scalar] | None = None, /, **named: Scalar) -> None:
        """Adds values such as `loss=loss` to the shards' metrics, with the next request."""
        for name, value in {**(scalars or {}), **named}.items():
            self._host.report(name, number_of(value))

    def stats(self) -> dict[str, float]:
        """The round, and this process's pushes, bytes each way and compression ratio."""
        return self._host.stats()

    def finish(self) -> None:
        """Marks the job as finished, for its status and alerts, until some client pushes again."""
        self._host.finish()
        self._show_shared()

    def close(self) -> None:
        """Disconnects. The job goes on, and what was pushed counts."""
        self._host.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.close()

    def __getstate__(self) -> dict[str, Any]:
        raise TypeError("gradwire.Federation holds connections. Its state is in state_dir")

    def _show_shared(self) -> None:
        self._replicas.publish()
        for parameter in self._replicas.parameters:
            parameter.grad = None


def _ids(client_id: Any) -> list[int]:
    try:
        single = not isinstance(client_id, Iterable) or getattr(client_id, "ndim", 1) == 0
        return [operator.index(each) for each in ([client_id] if single else client_id)]
    except TypeError:
        raise TypeError(
            f"client_id is {client_id!r}, but must be a whole number or several"
        ) from None


def _native_options(**options: Any) -> _core.FederationOptions:
    native = _core.FederationOptions()
    for name, value in options.items():
        try:
            if value is not None:
                setattr(native, name, value)
        except TypeError:
            wanted = Federation.__init__.__annotations__[name]
            shown = getattr(wanted, "__name__", wanted)
            raise TypeError(f"{name} is {value!r}, but must be {shown}") from None
    return native


@atexit.register
def _close_at_exit() -> None:
    for federation in list(_open_federations):
        federation.close()
