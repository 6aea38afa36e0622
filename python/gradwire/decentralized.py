"""The optimizer of a PyTorch trainer that has no server."""

import contextlib
import copy
from collections.abc import Iterator
from types import SimpleNamespace
from typing import Any, Unpack

import torch

from gradwire import _core
from gradwire._keywords import DecentralizedOptions, check_names, fill
from gradwire._local_step import Closure, LocalStep
from gradwire._replicas import Replicas, as_array, plain
from gradwire.collectives import averaging_options
from gradwire.errors import InvalidArgumentError, MismatchError
from gradwire.optimizer import _check_arguments, _Shared
from gradwire.peers import Operation, group_for
from gradwire.topology import Graphs

_STATE_KEY = "gradwire_decentralized"
_STATE_VERSION = 1


class _OwnStep(LocalStep):
    def __init__(self, optimizer: torch.optim.Optimizer, replicas: Replicas) -> None:
        super().__init__(optimizer, replicas)
        self.frozen = {i for i, p in enumerate(replicas.parameters) if not p.requires_grad}

    def take(self, scale: float | None, closure: Closure | None, loss: Any) -> None:
        positions = [i for i, number in enumerate(self._groups_of_gradients()) if number >= 0]
        if thawed := self.frozen.intersection(positions):
            raise InvalidArgumentError(
                f"{self.replicas.names[min(thawed)]!r} has a gradient, but was frozen when the "
                "optimizer was created. Close it, and create another"
            )
        if scale is not None:
            self._step_locally(positions, scale, closure, loss)


class DecentralizedOptimizer(Operation, torch.optim.Optimizer):
    """Steps `optimizer` on this rank's own model, and then averages that with its neighbours'.

    On return the model holds rank 0's weights. All ranks must take the same number of steps. Their
    models then differ a little, until `sync()` or `close()` makes each the mean of all.

    Args:
        optimizer: Any torch optimizer. Its parameter groups are shared, so schedulers work.
        model: The module itself, not wrapped in DDP.
        algorithm: "choco", "deepsqueeze", "dcd", "ecd", "gossip", "relaysum-model",
            "relaysum-grad" or "relaysum-mix".
        topology: A name, the path of an edge list, a list of edges, or several of those.
        **options: See docs/serverless.md.
    """

    # Makes GradScaler call step() after an overflow too. The neighbours are waiting for it.
    _step_supports_amp_scaling = True

    param_groups: Any = _Shared()
    state: Any = _Shared()
    defaults: Any = _Shared()

    _native: _core.Decentralized

    def __init__(
        self,
        optimizer: torch.optim.Optimizer,
        model: torch.nn.Module,
        algorithm: str = "choco",
        topology: Graphs | None = None,
        **options: Unpack[DecentralizedOptions],
    ) -> None:
        _check_arguments(optimizer, model)
        check_names(options, DecentralizedOptions)
        native = _core.DecentralizedOptions()
        averaging = averaging_options(topology, options)
        fill(native, {"algorithm": algorithm, "averaging": averaging, **options})
        self._replicas = replicas = Replicas(model, True, options.get("share_frozen") is not False)
        # The base class sets up its hooks, and its groups are thrown away.
        self._wrapped: Any = SimpleNamespace(add_param_group=lambda group: None)
        torch.optim.Optimizer.__init__(self, [{"params": []}], {})
        self._wrapped = optimizer
        for group in self.param_groups:
            replicas.positions(group)
        self._step = _OwnStep(optimizer, replicas)

        self._model = model
        self._buffers = {
            name: plain(buffer).clone()
            for name, buffer in model.named_buffers()
            if options.get("share_buffers") is not False and buffer.is_floating_point()
        }
        named: list[Any] = [
            (name, list(tensor.shape), as_array(tensor))
            for name, tensor in [
                *zip(replicas.names, replicas.tensors, strict=True),
                *self._buffers.items(),
            ]
        ]
        count = len(replicas.names)
        trained = [named[i] for i in range(count) if i not in self._step.frozen]
        frozen = [named[i] for i in sorted(self._step.frozen)]
        self.group = group_for(options)
        with self._with_buffers():
            self._native = _core.Decentralized.open(
                self.group._native, native, trained, named[count:], frozen
            )

    @property
    def steps(self) -> int:
        return int(self.stats()["steps"])

    round = steps  # Every step is an exchange.

    def checkpoint(self) -> bool:
        """As `Optimizer` has. There are no shards to pin, so `state_dict()` alone is enough."""
        return True

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        """Adds parameters that the model had, not frozen, when this optimizer was created."""
        self._wrapped.add_param_group(param_group)

    def step(self, closure: Closure | None = None) -> Any:
        if self.closed:
            self._native.step()  # It says why.
        loss = None
        if closure is not None:
            with torch.enable_grad():
                loss = closure()
        # A scheduler that was made for the wrapped optimizer looks for this.
        self._wrapped._opt_called = True
        self._replicas.collect_writes()
        overflowed = getattr(self, "found_inf", False)
        scale = None if overflowed else 1 / float(getattr(self, "grad_scale", None) or 1)
        self._step.take(scale, closure, loss)
        self._replicas.stage()
        self._native.step()
        self._replicas.publish()
        return loss

    def sync(self) -> None:
        """Makes the weights and the buffers their exact means. Every rank calls it."""
        with self._with_buffers():
            self._native.sync()

    def close(self) -> None:
        """Syncs, and leaves. Every rank calls it."""
        try:
            if not self.closed:
                self.sync()
        finally:
            self.abandon()

    def state_dict(self) -> dict[str, Any]:
        """A copy of this rank's state, with its weights. Save one for each rank, at one step."""
        self._stage()
        settings, steps, arrays = self._native.save()
        with self._replicas.lent_to(self._wrapped):
            theirs = copy.deepcopy(self._wrapped.state_dict())
        ours = {"version": _STATE_VERSION, "settings": settings, "steps": steps, "arrays": arrays}
        return {**theirs, _STATE_KEY: ours}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Puts back this rank's weights too. Every rank loads its own, of the same step."""
        ours = state_dict.get(_STATE_KEY, {})
        if ours.get("version") != _STATE_VERSION:
            raise MismatchError(
                f"this is not a DecentralizedOptimizer's state of format version {_STATE_VERSION}. "
                "To go on from another checkpoint, load it into the model and the plain optimizer "
                "before giving them to gradwire"
            )
        sizes = [len(group["params"]) for group in self.param_groups]
        if sizes != (saved := [len(group["params"]) for group in state_dict["param_groups"]]):
            raise MismatchError(
                f"the saved state has parameter groups of sizes {saved}, but this optimizer has "
                f"{sizes}. Build it as the one that saved the state was built"
            )
        arrays = {name: as_array(array) for name, array in ours["arrays"].items()}
        with self._with_buffers():
            self._native.load(ours["settings"], ours["steps"], arrays)
        theirs = {key: value for key, value in state_dict.items() if key != _STATE_KEY}
        with self._replicas.lent_to(self._wrapped):
            self._wrapped.load_state_dict(copy.deepcopy(theirs))

    def __getstate__(self) -> dict[str, Any]:
        raise TypeError("DecentralizedOptimizer holds connections. Save its state_dict() instead")

    def _stage(self) -> None:
        self._replicas.collect_writes()
        self._replicas.stage()
        for name, staged in self._buffers.items():
            staged.copy_(self._model.get_buffer(name).detach())

    @contextlib.contextmanager
    def _with_buffers(self) -> Iterator[None]:
        self._stage()
        yield
        self._replicas.publish()
        for name, staged in self._buffers.items():
            buffer = self._model.get_buffer(name).detach()
            # One that is not to change keeps its version, and all its bits if it is float64.
            if not torch.equal(plain(buffer), staged):
                buffer.copy_(staged)
