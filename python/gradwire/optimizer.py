"""The optimizer that a PyTorch trainer steps."""

import contextlib
import copy
from collections.abc import Iterator
from typing import Any, Unpack

import torch

from gradwire import _core, _state, _traits
from gradwire._clipping import Clipping, average_gradients
from gradwire._ddp_guard import DdpGuard, refuse_wrapped
from gradwire._extras import Extras
from gradwire._joining import Joining
from gradwire._local_step import Closure
from gradwire._member import Member
from gradwire._rendezvous import StoreRendezvous
from gradwire._replicas import Replicas
from gradwire._shared_view import SharedView
from gradwire._step import Step
from gradwire._wrapper import Wrapper, innermost
from gradwire.errors import Error, InvalidArgumentError
from gradwire.options import Options, to_native


class Optimizer(Member, Wrapper, Joining):
    """Trains `model` together with the other ranks of a job, in place of DDP and `optimizer`.

    It shares `optimizer`'s parameter groups and reads them at every step, so schedulers work.
    On return the model holds the job's weights: rank 0's, if the job is new.

    Args:
        optimizer: Any torch optimizer over some or all of the model's parameters.
        model: The module itself, not wrapped in DDP.
        **options: See `Options`. With no servers named, rank 0 hosts a shard in its own process.
    """

    _step: Step
    _view: SharedView | None = None
    _clipping: Clipping | None = None

    def __init__(
        self, optimizer: torch.optim.Optimizer, model: torch.nn.Module, **options: Unpack[Options]
    ) -> None:
        inner = innermost(optimizer, model)
        refuse_wrapped(model)
        native = to_native(options)
        _traits.describe(inner, native)
        native.settle_plan()
        scheme = native.scheme()
        if scheme is _core.Scheme.GRADIENT and isinstance(inner, torch.optim.LBFGS):
            raise InvalidArgumentError(
                'LBFGS needs many gradients for a step, so use it with recipe="delta"'
            )
        self._replicas = Replicas(
            model, scheme is not _core.Scheme.DGC, native.share_frozen is not False, native
        )
        self._wrap(inner)
        self._become_joinable()
        self._extras = Extras(model, inner, self._replicas, native.share_buffers)
        rendezvous = StoreRendezvous(native.timeout)
        self._join(native, self._replicas.shapes, self._replicas, self._extras, rendezvous)
        self._replicas.publish()
        self._ddp_guard = DdpGuard(self, self._replicas.parameters, "world_size" in options)
        self._step = step = Step(self._worker, inner, self._replicas)
        self._take_over(optimizer)
        self._view = SharedView(model, self._worker, self._replicas, step.stepped)
        if self.world_size > 1 or self._worker.exact:
            self._clipping = Clipping(
                self._worker, self._replicas, self._announcer, self._pass_step
            )

    def average_gradients(self) -> None:
        """Makes each `.grad` its mean over the ranks, as DDP does, by a dense exchange."""
        self._check_open()
        self._announcer.announce()
        average_gradients(self._worker, self._replicas.parameters)

    def sync(self) -> None:
        """Makes the model's parameters the shared weights, and averages its buffers."""
        with self._updating():
            self._worker.sync()

    def flush(self) -> None:
        """Exchanges what `close()` would, except under the plan sparse. Every rank calls it."""
        with self._own_weights(ends_step=True):
            self._replicas.collect_writes()
            with self._updating():
                self._worker.flush()

    def checkpoint(self) -> bool:
        """Has the shards keep this round's state. Every rank calls it, then saves `state_dict()`.

        Returns whether all shards could, which a run needs to resume with the same bits.
        """
        with self._updating():
            return self._worker.checkpoint()

    def state_dict(self) -> dict[str, Any]:
        """A copy of this rank's state. The other ranks need not call it."""
        detached = self.closed or self._replicas.converted()
        with (
            self._own_weights(),
            contextlib.nullcontext() if detached else self._replicas.visiting(),
        ):
            buffers = {name: each.detach().clone() for name, each in self._extras.buffers().items()}
            ours = {**_state.save(self._worker), "buffers": buffers}
            theirs = copy.deepcopy(self._extras.optimizer_state())
        return self._for_rank({**theirs, "gradwire": ours})

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Rewinds the job if every rank loads a state; joins the others if they train on."""
        state = self._of_rank(state_dict, "gradwire")
        ours = _state.check(state.get("gradwire"))
        self._extras.check_buffers(ours.get("buffers", {}))
        with self._own_weights(ends_step=True):
            self._replicas.collect_writes()
            with self._updating():
                restored = _state.load(self._worker, ours)
            if restored:
                self._extras.restore_buffers(ours.get("buffers", {}))
            theirs = copy.deepcopy({k: v for k, v in state.items() if k != "gradwire"})
            if not restored and self._worker.shares_optimizer:
                self._extras.load_only_rates(theirs)
            else:
                self._extras.load_optimizer_state(theirs)
            self._step.note_loaded(_state.momenta(ours, self.rank))
        if self._view is not None and restored:
            # A trainer that goes on to load its model's state then changes nothing.
            self._view.show(every=True)

    def close(self) -> None:
        """Leaves the job. A rank that hosts the shard waits here for the others."""
        try:
            # A model that has been converted, to be saved perhaps, is no longer the worker's.
            if self.closed or self._replicas.converted():
                return super().close()
            with self._own_weights(ends_step=True):
                self._replicas.collect_writes()
                with self._updating():
                    return super().close()
        finally:
            self._drop_view()

    def abandon(self) -> None:
        """Leaves at once, as after an error. The job stays unfinished."""
        if self._view is not None:
            with contextlib.suppress(Error):
                self._view.hide()
        super().abandon()
        self._drop_view()

    def __del__(self) -> None:
        """A function that trains and returns the model may never close its optimizer."""
        if self._view is not None:
            with contextlib.suppress(Error):
                self._view.show()

    def _drop_view(self) -> None:
        if self._view is not None and self.closed:
            self._view.remove()
            self._view = None

    def _take_step(self, scale: float | None, closure: Closure | None, loss: Any) -> None:
        if self._clipping is None or not self._clipping.take_pass():
            super()._take_step(scale, closure, loss)
        elif scale is not None:
            self._step.check_gradients()

    def _pass_step(self) -> bool:
        """False within a step, which sees to that itself."""
        if self._stepping or self._own_method is not None:
            return False
        gradients = [(p, p.grad) for p in self._replicas.parameters]
        for parameter, _ in gradients:  # A pass may put the others' mean there.
            parameter.grad = None
        try:
            super()._take_step(None, None, None)
        finally:
            for parameter, gradient in gradients:
                parameter.grad = gradient
        return True

    def _own_weights(self, ends_step: bool = False) -> contextlib.AbstractContextManager[None]:
        return self._view.hidden(ends_step) if self._view else contextlib.nullcontext()

    @contextlib.contextmanager
    def _taking_step(self) -> Iterator[None]:
        with super()._taking_step():
            self._ddp_guard.look_once()
            self._announcer.announce()
            yield
            self._announcer.announced = False

    @contextlib.contextmanager
    def _updating(self) -> Iterator[None]:
        self._check_open()
        with self._own_weights(), self._step.moving_weights(), self._replicas.visiting():
            try:
                yield
            finally:
                self._replicas.publish()
