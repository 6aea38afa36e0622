"""The optimizer that a PyTorch trainer steps."""

import contextlib
import copy
import sys
from collections.abc import Iterator, Sequence
from typing import Any, Unpack

import torch

from gradwire import _core, _island_state, _state, _traits
from gradwire._clipping import Clipping, average_gradients
from gradwire._ddp_guard import DdpGuard
from gradwire._extras import Extras
from gradwire._feed import Feed
from gradwire._island import Island
from gradwire._island_replicas import IslandReplicas, SlicedReplicas
from gradwire._island_worker import IslandWorker
from gradwire._job_names import name_job
from gradwire._joining import Joining
from gradwire._local_step import Closure
from gradwire._member import Member
from gradwire._placement import place
from gradwire._rendezvous import StoreRendezvous
from gradwire._replicas import Replicas
from gradwire._shared_view import SharedView
from gradwire._step import Step
from gradwire._wrapper import Wrapper, innermost, out_of_first_group, within_first_group
from gradwire.errors import Error, InvalidArgumentError
from gradwire.options import Options, to_native


class Optimizer(Member, Wrapper, Joining):
    """Trains `model` together with the other ranks of a job, in place of DDP and `optimizer`.

    It shares `optimizer`'s parameter groups and reads them at every step, so schedulers work.
    On return the model holds the job's weights: rank 0's, if the job is new.

    Args:
        optimizer: Any torch optimizer over some or all of the model's parameters, or a list of
            those that step together.
        model: Under FSDP2, or under DDP at one of several sites, its ranks are one worker.
        **options: See `Options`. With no servers named, rank 0 hosts a shard in its own process.
    """

    _step: Step
    _view: SharedView | None = None
    _clipping: Clipping | None = None
    _ddp_guard: DdpGuard | None = None
    _island: Island | None = None

    def __init__(
        self,
        optimizer: torch.optim.Optimizer | Sequence[torch.optim.Optimizer],
        model: torch.nn.Module,
        **options: Unpack[Options],
    ) -> None:
        inner = innermost(optimizer, model)
        native = to_native(options)
        model, island, sliced, replaced = place(model, native)
        self._island = island
        _traits.describe(inner, native)
        native.plan = island.lead(native.settle_plan) if island else native.settle_plan()
        scheme = native.scheme()
        if scheme is _core.Scheme.GRADIENT and isinstance(inner, torch.optim.LBFGS):
            raise InvalidArgumentError(
                'LBFGS needs many gradients for a step, so use it with recipe="delta"'
            )
        held = model, scheme is not _core.Scheme.DGC, native.share_frozen is not False, native
        of_island = SlicedReplicas if sliced else IslandReplicas
        self._replicas = of_island(island, *held) if island else Replicas(*held)
        self._wrap(inner)
        self._become_joinable()
        self._extras = Extras(model, inner, self._replicas, native.share_buffers)
        name_job(self, self._replicas, native)
        rendezvous = StoreRendezvous(native.timeout)
        self._join(native, self._replicas.shapes, self._replicas, self._extras, rendezvous)
        self._replicas.publish()
        self._feed = Feed(self._worker)
        self._step = step = Step(self._worker, inner, self._replicas)
        self._take_over(optimizer)
        # To show an island other weights would take all of its ranks.
        if not isinstance(self._worker, IslandWorker):
            self._view = SharedView(model, self._worker, self._replicas, step.stepped)
            parameters = self._replicas.parameters
            self._ddp_guard = DdpGuard(parameters, self.world_size, "world_size" in options)
            if replaced is not None:
                self._ddp_guard.replace(replaced)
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
                self._feed.before_push()
                self._worker.flush()

    def checkpoint(self) -> bool:
        """Has the shards keep this round's state. Every rank calls it, then saves `state_dict()`.

        Returns whether all shards could, which a run needs to resume with the same bits.
        """
        with self._updating():
            return self._worker.checkpoint()

    def state_dict(self) -> dict[str, Any]:
        """A copy of this rank's state. The other ranks need not call it, except under FSDP."""
        detached = self.closed or self._replicas.converted()
        with (
            self._own_weights(),
            contextlib.nullcontext() if detached else self._replicas.visiting(),
        ):
            buffers = {name: each.detach().clone() for name, each in self._extras.buffers().items()}
            ours = {**self._save_worker(), "buffers": buffers}
            theirs = copy.deepcopy(self._extras.optimizer_state())
        if isinstance(self._replicas, SlicedReplicas):
            return within_first_group(theirs, "gradwire", ours)
        state = {**theirs, "gradwire": ours}
        return self._for_rank(state) if "tensors" in ours else state

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Rewinds the job if every rank loads a state; joins the others if they train on."""
        state = self._of_rank(out_of_first_group(state_dict, "gradwire"), "gradwire")
        ours = state.get("gradwire")

        def check() -> tuple[str, bool]:
            checked = _state.check(ours)
            self._extras.check_buffers(checked.get("buffers", {}))
            return checked.get("sampler", ""), checked["rank"] == self.rank

        sampler, is_own = self._island.lead(check) if self._island else check()
        ours = ours or {}
        with self._own_weights(ends_step=True):
            self._replicas.collect_writes()
            with self._updating():
                if isinstance(self._worker, IslandWorker):
                    restored = _island_state.load(self._worker, ours)
                else:
                    restored = _state.load(self._worker, ours)
            if restored:
                self._extras.restore_buffers(ours.get("buffers", {}))
            theirs = copy.deepcopy({k: v for k, v in state.items() if k != "gradwire"})
            if not restored and self._worker.shares_optimizer:
                self._extras.load_only_rates(theirs)
            else:
                self._extras.load_optimizer_state(theirs)
            self._step.note_loaded(_state.momenta(ours, self.rank))
        self._feed.load(sampler, keeps_hand=restored and is_own)
        if self._view is not None and restored:
            # A trainer that goes on to load its model's state then changes nothing.
            self._view.show(every=True)

    def _save_worker(self) -> dict[str, Any]:
        def save(own: _core.Worker) -> dict[str, Any]:
            return {**_state.save(own), "sampler": self._feed.saved(own)}

        if not isinstance(self._worker, IslandWorker):
            return save(self._worker)
        grouped = {i for group in self.param_groups for i in self._replicas.positions(group)}
        parameters = enumerate(self._replicas.parameters)
        trained = [i for i, each in parameters if each.requires_grad or i in grouped]
        return _island_state.save(self._worker, save, trained)

    def close(self) -> None:
        """Leaves the job. A rank that hosts the shard waits here for the others."""
        try:
            # A model that has been converted, to be saved perhaps, is no longer the worker's.
            if self.closed or self._replicas.converted():
                return super().close()
            with self._own_weights(ends_step=True):
                self._replicas.collect_writes()
                with self._updating():
                    if sys.exception() is None:
                        self._feed.before_push()
                    return super().close()
        finally:
            self._let_go()

    def abandon(self) -> None:
        """Leaves at once, as after an error. The job stays unfinished."""
        if self._view is not None:
            with contextlib.suppress(Error):
                self._view.hide()
        super().abandon()
        self._let_go()

    def __del__(self) -> None:
        """A function that trains and returns the model may never close its optimizer."""
        if self._view is not None:
            with contextlib.suppress(Error):
                self._view.show()

    def _let_go(self) -> None:
        if self._view is not None and self.closed:
            self._view.remove()
            self._view = None
        if self._ddp_guard is not None and self.closed:
            self._ddp_guard.release()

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
            if self._ddp_guard is not None:
                self._ddp_guard.look_once()
            self._announcer.announce()
            self._feed.before_step()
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
