"""The optimizer that a PyTorch trainer steps."""

import atexit
import contextlib
import sys
import weakref
from collections.abc import Callable, Iterator, Mapping
from types import TracebackType
from typing import Any, Self, Unpack

import torch

from gradwire import _core, _state
from gradwire._rendezvous import StoreRendezvous
from gradwire._replicas import Replicas, as_array
from gradwire.errors import InvalidArgumentError, MismatchError
from gradwire.options import Options, to_native

Scalar = float | torch.Tensor

_MOST_THREADS = 256
_open_optimizers: "weakref.WeakSet[Optimizer]" = weakref.WeakSet()
_hosts: "set[Optimizer]" = set()  # Other ranks need these, even once the trainer has dropped them.


class Optimizer(torch.optim.Optimizer):
    """Trains `model` together with the other ranks of a job, in place of DDP and `optimizer`.

    It shares `optimizer`'s parameter groups and reads them at every step, so schedulers work.
    On return the model holds the job's weights: rank 0's, if the job is new.

    Args:
        optimizer: A `torch.optim.SGD` over some or all of the model's parameters.
        model: The module itself, not wrapped in DDP.
        **options: See `Options`. With no servers named, rank 0 hosts a shard in its own process.
    """

    # Makes GradScaler call step() after an overflow too. The other ranks are waiting for it.
    _step_supports_amp_scaling = True

    def __init__(
        self, optimizer: torch.optim.Optimizer, model: torch.nn.Module, **options: Unpack[Options]
    ) -> None:
        _check_arguments(optimizer, model)
        native = to_native(options)
        if native.threads is None:
            native.threads = min(torch.get_num_threads(), _MOST_THREADS)
        self._replicas = Replicas(model)
        self._position = {id(p): i for i, p in enumerate(self._replicas.parameters)}
        super().__init__(optimizer.param_groups, optimizer.defaults)
        self.param_groups = optimizer.param_groups
        self._wrapped = optimizer
        self._rendezvous = StoreRendezvous(native.timeout)
        shared = StoreRendezvous.available()
        self._worker = _core.Worker(
            native,
            self._replicas.names,
            [as_array(replica) for replica in self._replicas.tensors],
            self._rendezvous.publish if shared else None,
            self._rendezvous.fetch if shared else None,
        )
        self._replicas.publish()
        _open_optimizers.add(self)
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
        """The job's next round. A worker that joins a running job sets its schedule by this."""
        return int(self.stats()["round"])

    def stats(self) -> dict[str, float]:
        """This worker's round, bytes each way, compression ratio and timings."""
        return self._worker.stats()

    def report(self, scalars: Mapping[str, Scalar] | None = None, /, **named: Scalar) -> None:
        """Adds values such as `loss=loss` to the shards' metrics and live pages."""
        for name, value in {**(scalars or {}), **named}.items():
            number = value.item() if isinstance(value, torch.Tensor) else float(value)
            self._worker.report(name, number)

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        """Adds parameters that the model already had when this optimizer was created."""
        super().add_param_group(param_group)
        try:
            self._positions(self.param_groups[-1])
        except InvalidArgumentError:
            self.param_groups.pop()
            raise

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """Pushes this worker's gradients, waits for the round, and updates the model."""
        loss = None
        if closure is not None:
            with torch.enable_grad():
                loss = closure()
        # A scheduler that was made for the wrapped optimizer looks for this.
        self._wrapped._opt_called = True  # type: ignore[attr-defined]
        with self._updating():
            if getattr(self, "found_inf", False):
                self._worker.pass_round()
            else:
                self._push()
        return loss

    def sync(self) -> None:
        """Makes the model's parameters the shared weights."""
        with self._updating():
            self._worker.sync()

    def checkpoint(self) -> bool:
        """Has the shards keep this round's state. Every rank calls it, then saves `state_dict()`.

        Returns whether all shards could, which a run needs to resume with the same bits.
        """
        with self._updating():
            return self._worker.checkpoint()

    def state_dict(self) -> dict[str, Any]:
        """A copy of this rank's state. It does not wait for the other ranks."""
        return {**super().state_dict(), "gradwire": _state.save(self._worker)}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Rewinds the job if every rank loads a state; joins the others if they train on."""
        sizes = [len(group["params"]) for group in self.param_groups]
        saved_sizes = [len(group["params"]) for group in state_dict["param_groups"]]
        if sizes != saved_sizes:
            raise MismatchError(
                f"the saved state has parameter groups of sizes {saved_sizes}, but this optimizer "
                f"has {sizes}. Build it as the one that saved the state was built"
            )
        with self._updating():
            _state.load(self._worker, state_dict.get("gradwire"))
        super().load_state_dict(state_dict)
        self._wrapped.param_groups = self.param_groups

    def close(self) -> None:
        """Leaves the job. A rank that hosts the shard waits here for the others."""
        _hosts.discard(self)
        # A model that has moved, to be saved perhaps, is no longer the worker's to update.
        detached = self._worker.closed or self._replicas.moved()
        with contextlib.nullcontext() if detached else self._updating():
            self._worker.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        if kind is None:
            self.close()
        else:
            _hosts.discard(self)
            self._worker.abandon()

    def __getstate__(self) -> dict[str, Any]:
        raise TypeError("gradwire.Optimizer holds connections. Save its state_dict() instead")

    @contextlib.contextmanager
    def _updating(self) -> Iterator[None]:
        if self._worker.closed:
            raise InvalidArgumentError("the optimizer is closed")
        if self._replicas.collect_writes():
            self._worker.note_write()
        try:
            yield
        finally:
            self._replicas.publish()

    def _positions(self, group: dict[str, Any]) -> list[int]:
        try:
            return [self._position[id(parameter)] for parameter in group["params"]]
        except KeyError:
            raise InvalidArgumentError(
                "the optimizer has a parameter that is not the model's. Give gradwire a module "
                "that holds them all, such as a ModuleList"
            ) from None

    def _push(self) -> None:
        parameters = self._replicas.parameters
        group_of = [-1] * len(parameters)
        for number, group in enumerate(self.param_groups):
            for position in self._positions(group):
                if parameters[position].grad is not None:
                    group_of[position] = number
        gradients = [
            as_array(p.grad)
            for p, number in zip(parameters, group_of, strict=True)
            if number >= 0 and p.grad is not None
        ]
        groups = [
            (
                float(group["lr"]),
                float(group["momentum"]),
                float(group["weight_decay"]),
                bool(group["nesterov"]),
                bool(group["maximize"]),
                float(group["dampening"]),
            )
            for group in self.param_groups
        ]
        loss_scale = getattr(self, "grad_scale", None)
        self._worker.step(gradients, group_of, groups, 1 / float(loss_scale or 1))


def _check_arguments(optimizer: torch.optim.Optimizer, model: torch.nn.Module) -> None:
    if not isinstance(optimizer, torch.optim.Optimizer) or not isinstance(model, torch.nn.Module):
        raise TypeError(
            "gradwire.Optimizer takes a torch optimizer and then the model, not "
            f"{type(optimizer).__name__} and {type(model).__name__}"
        )
    if not isinstance(optimizer, torch.optim.SGD):
        raise InvalidArgumentError(
            "the recipes dgc and dgc-paper are for torch.optim.SGD, not "
            f"{type(optimizer).__name__}. Use SGD, with or without momentum"
        )
    if any(isinstance(m, torch.nn.parallel.DistributedDataParallel) for m in model.modules()):
        raise InvalidArgumentError(
            "the model is wrapped in DistributedDataParallel, which would send dense gradients "
            "besides. Remove the wrapper: gradwire takes its place"
        )


@atexit.register
def _leave_at_exit() -> None:
    """A host must outlast the other ranks. Anyone else cannot know that training is done."""
    failed = hasattr(sys, "last_value")
    for optimizer in list(_open_optimizers):
        if optimizer in _hosts and not failed:
            optimizer.close()
        else:
            optimizer._worker.abandon()
