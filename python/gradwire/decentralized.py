"""The optimizer of a PyTorch trainer that has no server."""

import contextlib
import copy
from collections.abc import Iterator
from typing import Any, Unpack

import torch
from torch.nn.parallel import DistributedDataParallel

from gradwire import _core
from gradwire._keywords import check_names, fill
from gradwire._local_step import LocalStep
from gradwire._operation_options import DecentralizedOptions
from gradwire._replicas import Replicas, as_array, plain
from gradwire._wrapper import Wrapper, innermost
from gradwire.collectives import averaging_options
from gradwire.errors import InvalidArgumentError, MismatchError
from gradwire.peers import Operation, group_for
from gradwire.topology import Graphs

_STATE_KEY = "gradwire_decentralized"
_STATE_VERSION = 1


class _OwnStep(LocalStep):
    native: _core.Decentralized

    def __init__(self, optimizer: torch.optim.Optimizer, replicas: Replicas) -> None:
        super().__init__(optimizer, replicas)
        self.frozen = {i for i, p in enumerate(replicas.parameters) if not p.requires_grad}

    @contextlib.contextmanager
    def around(self, scale: float | None) -> Iterator[bool]:
        self.replicas.collect_writes(stage=False)
        if thawed := self.frozen.intersection(self._gradients()):
            raise InvalidArgumentError(
                f"{self.replicas.names[min(thawed)]!r} has a gradient, but was frozen when the "
                "optimizer was created. Close it, and create another"
            )
        with super().around(scale) as steps:
            yield steps
        self.replicas.stage()
        self.native.step()
        self.replicas.publish()


class DecentralizedOptimizer(Operation, Wrapper):
    """Steps `optimizer` on this rank's own model, and then averages that with its neighbours'.

    On return the model holds rank 0's weights. All ranks must take the same number of steps. Their
    models then differ a little, until `sync()` or `close()` makes each the mean of all.

    Args:
        optimizer: Any torch optimizer. Its parameter groups are shared, so schedulers work.
        model: The module itself, not wrapped in DDP.
        algorithm: "choco", "deepsqueeze", "dcd", "ecd", "gossip", "relaysum-model",
            "relaysum-grad" or "relaysum-mix".
        topology: A name, the path of an edge list, a list of edges, or several of those.
        **options: See docs/reference/collectives.md.
    """

    _native: _core.Decentralized

    def __init__(
        self,
        optimizer: torch.optim.Optimizer,
        model: torch.nn.Module,
        algorithm: str = "choco",
        topology: Graphs | None = None,
        **options: Unpack[DecentralizedOptions],
    ) -> None:
        inner = innermost(optimizer, model)
        if any(isinstance(each, DistributedDataParallel) for each in model.modules()):
            raise InvalidArgumentError(
                "the model is wrapped in DistributedDataParallel, which would send dense gradients "
                "besides. Remove the wrapper"
            )
        check_names(options, DecentralizedOptions)
        native = _core.DecentralizedOptions()
        averaging = averaging_options(topology, options)
        fill(native, {"algorithm": algorithm, "averaging": averaging, **options})
        self._replicas = replicas = Replicas(model, True, options.get("share_frozen") is not False)
        self._wrap(inner)
        self._step = step = _OwnStep(inner, replicas)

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
        trained = [named[i] for i in range(count) if i not in step.frozen]
        frozen = [named[i] for i in sorted(step.frozen)]
        self.group = group_for(options)
        with self._with_buffers():
            self._native = step.native = _core.Decentralized.open(
                self.group._native, native, trained, named[count:], frozen
            )
        self._take_over(optimizer)

    @property
    def steps(self) -> int:
        return int(self.stats()["steps"])

    round = steps  # Every step is an exchange.

    def checkpoint(self) -> bool:
        """As `Optimizer` has. There are no shards to pin, so `state_dict()` alone is enough."""
        return True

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
        return self._for_rank({**theirs, _STATE_KEY: ours})

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Puts back this rank's weights too. Every rank loads its own, of the same step."""
        state_dict = self._of_rank(state_dict, _STATE_KEY)
        ours = state_dict.get(_STATE_KEY, {})
        if ours.get("version") != _STATE_VERSION:
            raise MismatchError(
                f"this is not a DecentralizedOptimizer's state of format version {_STATE_VERSION}. "
                "To go on from another checkpoint, load it into the model and the plain optimizer "
                "before giving them to gradwire"
            )
        arrays = {name: as_array(array) for name, array in ours["arrays"].items()}
        with self._with_buffers():
            self._native.load(ours["settings"], ours["steps"], arrays)
        theirs = {key: value for key, value in state_dict.items() if key != _STATE_KEY}
        with self._replicas.lent_to(self._wrapped):
            self._wrapped.load_state_dict(copy.deepcopy(theirs))

    def _check_open(self) -> None:
        if self.closed:
            self._native.step()  # It says why.

    def _stage(self) -> None:
        self._replicas.collect_writes()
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
