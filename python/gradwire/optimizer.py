"""The optimizer that a PyTorch trainer steps."""

import contextlib
import copy
from collections.abc import Callable, Iterator
from types import SimpleNamespace
from typing import Any, Unpack

import torch

from gradwire import _core, _state, _steps
from gradwire._ddp_guard import DdpGuard, refusal
from gradwire._extras import Extras, with_rates_of
from gradwire._member import Member
from gradwire._rendezvous import StoreRendezvous
from gradwire._replicas import Replicas
from gradwire.errors import InvalidArgumentError, MismatchError
from gradwire.options import Options, to_native


class _Shared:
    """An attribute that is the wrapped optimizer's, even after that has replaced it."""

    def __set_name__(self, owner: type, name: str) -> None:
        self._name = name

    def __get__(self, instance: "Optimizer | None", owner: type) -> Any:
        return self if instance is None else getattr(instance._wrapped, self._name)

    def __set__(self, instance: "Optimizer", value: Any) -> None:
        setattr(instance._wrapped, self._name, value)


class Optimizer(Member, torch.optim.Optimizer):
    """Trains `model` together with the other ranks of a job, in place of DDP and `optimizer`.

    It shares `optimizer`'s parameter groups and reads them at every step, so schedulers work.
    On return the model holds the job's weights: rank 0's, if the job is new.

    Args:
        optimizer: Any torch optimizer over some or all of the model's parameters.
        model: The module itself, not wrapped in DDP.
        **options: See `Options`. With no servers named, rank 0 hosts a shard in its own process.
    """

    # Makes GradScaler call step() after an overflow too. The other ranks are waiting for it.
    _step_supports_amp_scaling = True

    param_groups: Any = _Shared()
    state: Any = _Shared()
    defaults: Any = _Shared()

    def __init__(
        self, optimizer: torch.optim.Optimizer, model: torch.nn.Module, **options: Unpack[Options]
    ) -> None:
        _check_arguments(optimizer, model)
        native = to_native(options)
        _describe(optimizer, native)
        self._scheme = native.scheme()
        if self._scheme is _core.Scheme.GRADIENT and isinstance(optimizer, torch.optim.LBFGS):
            raise InvalidArgumentError(
                'LBFGS needs many gradients for a step, so use it with recipe="delta"'
            )
        self._replicas = Replicas(
            model, self._scheme is not _core.Scheme.DGC, native.share_frozen, native
        )
        # The base class sets up its hooks, and its groups are thrown away.
        self._wrapped: Any = SimpleNamespace(add_param_group=lambda group: None)
        super().__init__([{"params": []}], {})
        self._wrapped = optimizer
        for group in self.param_groups:
            self._replicas.positions(group)

        self._extras = Extras(model, optimizer, self._replicas, native.share_buffers)
        named = zip(self._replicas.names, self._replicas.parameters, strict=True)
        shapes = {name: parameter.shape for name, parameter in named}
        rendezvous = StoreRendezvous.find(native.timeout)
        self._join(native, shapes, self._replicas.tensors, self._extras, rendezvous)
        self._replicas.publish()
        self._ddp_guard = DdpGuard(self, self._replicas.parameters)
        self._step = _steps.BY_SCHEME[self._scheme](self._worker, optimizer, self._replicas)

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        """Adds parameters that the model already had when this optimizer was created."""
        self._wrapped.add_param_group(param_group)
        try:
            self._replicas.positions(param_group)
        except InvalidArgumentError:
            self.param_groups.pop()
            raise

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """Takes a step, and exchanges it with the other ranks if that is due."""
        loss = None
        if closure is not None:
            with torch.enable_grad():
                loss = closure()
        # A scheduler that was made for the wrapped optimizer looks for this.
        self._wrapped._opt_called = True
        self._note_writes()
        self._ddp_guard.look_once()
        overflowed = getattr(self, "found_inf", False)
        scale = None if overflowed else 1 / float(getattr(self, "grad_scale", None) or 1)
        self._step.take(scale, closure, loss)
        return loss

    def sync(self) -> None:
        """Makes the model's parameters the shared weights, and averages its buffers."""
        with self._updating():
            self._step.note_edits()
            self._worker.sync()

    def checkpoint(self) -> bool:
        """Has the shards keep this round's state. Every rank calls it, then saves `state_dict()`.

        Returns whether all shards could, which a run needs to resume with the same bits.
        """
        with self._updating():
            self._step.note_edits()
            return self._worker.checkpoint()

    def state_dict(self) -> dict[str, Any]:
        """A copy of this rank's state. The other ranks need not call it."""
        if not self.closed:
            self._step.note_edits()
        self._stage()
        buffers = {name: each.detach().clone() for name, each in self._extras.buffers().items()}
        ours = {**_state.save(self._worker), "buffers": buffers}
        return {**copy.deepcopy(self._extras.optimizer_state()), "gradwire": ours}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Rewinds the job if every rank loads a state; joins the others if they train on."""
        sizes = [len(group["params"]) for group in self.param_groups]
        saved_sizes = [len(group["params"]) for group in state_dict["param_groups"]]
        if sizes != saved_sizes:
            raise MismatchError(
                f"the saved state has parameter groups of sizes {saved_sizes}, but this optimizer "
                f"has {sizes}. Build it as the one that saved the state was built"
            )
        ours = _state.check(state_dict.get("gradwire"))
        self._extras.check_buffers(ours.get("buffers", {}))
        with self._updating():
            restored = _state.load(self._worker, ours)
        if restored:
            self._extras.restore_buffers(ours.get("buffers", {}))
        theirs = copy.deepcopy({k: v for k, v in state_dict.items() if k != "gradwire"})
        if not restored and self._scheme is _core.Scheme.GRADIENT:
            theirs = with_rates_of(theirs, self._extras.optimizer_state())
        self._extras.load_optimizer_state(theirs)

    def close(self) -> None:
        """Leaves the job. A rank that hosts the shard waits here for the others."""
        # A model that has moved, to be saved perhaps, is no longer the worker's to update.
        detached = self.closed or self._replicas.moved()
        with contextlib.nullcontext() if detached else self._updating():
            super().close()

    def __getstate__(self) -> dict[str, Any]:
        raise TypeError("gradwire.Optimizer holds connections. Save its state_dict() instead")

    def _note_writes(self) -> None:
        if self.closed:
            raise InvalidArgumentError("the optimizer is closed")
        if self._replicas.collect_writes():
            self._worker.note_write()

    def _stage(self) -> None:
        if self._scheme is not _core.Scheme.DGC and not self.closed:
            self._replicas.stage()

    @contextlib.contextmanager
    def _updating(self) -> Iterator[None]:
        self._note_writes()
        self._stage()
        try:
            yield
        finally:
            self._replicas.publish()
            self._step.watch()


def _describe(optimizer: torch.optim.Optimizer, options: _core.Options) -> None:
    """Goes by the names of the hyperparameters, which optimizers outside torch share."""
    group = optimizer.param_groups[0]
    betas = group.get("betas")
    momentum = betas[0] if betas else group.get("momentum") or group.get("beta1") or 0
    options.describe_optimizer(
        sgd=isinstance(optimizer, torch.optim.SGD),
        adaptive=betas is not None or "eps" in group,
        momentum=float(momentum),
    )


def _check_arguments(optimizer: torch.optim.Optimizer, model: torch.nn.Module) -> None:
    if not isinstance(optimizer, torch.optim.Optimizer) or not isinstance(model, torch.nn.Module):
        raise TypeError(
            "gradwire.Optimizer takes a torch optimizer and then the model, not "
            f"{type(optimizer).__name__} and {type(model).__name__}"
        )
    if isinstance(optimizer, Optimizer):
        raise InvalidArgumentError(
            "the optimizer is already gradwire's. Give the one that it wraps"
        )
    if any(isinstance(m, torch.nn.parallel.DistributedDataParallel) for m in model.modules()):
        raise refusal()
