"""Carries out a step on a torch optimizer, as the worker orders it."""

import contextlib
from collections import OrderedDict
from collections.abc import Iterator
from typing import Any

import torch

from gradwire import _core
from gradwire._clipping import average_gradients
from gradwire._finite import FiniteCheck
from gradwire._island_worker import Worker
from gradwire._local_step import Closure, LocalStep
from gradwire._moments import pool_moments
from gradwire._replaced_sgd import ReplacedSgd
from gradwire._replicas import Replicas, copy_floats
from gradwire._traits import decays_apart
from gradwire._weight_copies import WeightCopies

Changes = list[tuple[dict[str, Any], str, Any]]

_SGD_OPTIONS = ("momentum", "weight_decay", "nesterov", "maximize", "dampening")


@contextlib.contextmanager
def _changed(changes: Changes) -> Iterator[None]:
    """Meanwhile each dict has another value under a key."""
    kept = [(values, key, values[key]) for values, key, _ in changes]
    for values, key, value in changes:
        values[key] = value
    try:
        yield
    finally:
        for values, key, value in kept:
            values[key] = value


class Step(LocalStep):
    _from_means = False

    def __init__(
        self, worker: Worker, optimizer: torch.optim.Optimizer, replicas: Replicas
    ) -> None:
        super().__init__(optimizer, replicas)
        self.worker = worker
        local = not worker.next_step().takes_gradients
        self.stepped: set[int] | None = set() if local else None  # Positions with a local step.
        self._copies = WeightCopies(optimizer, replicas) if local else None
        self._sgd = None if replicas.stepped_here else ReplacedSgd(worker, optimizer, replicas)

    def note_loaded(self, momenta: dict[str, torch.Tensor]) -> None:
        """The optimizer has been given a state that gradwire saved, with SGD's momenta apart."""
        if self._sgd:
            self._sgd.watch_state()
            return
        for group in self.optimizer.param_groups:
            for i in self.replicas.positions(group):
                if (momentum := momenta.get(self.replicas.names[i])) is not None:
                    buffer = copy_floats(momentum, torch.empty_like(self.replicas.masters[i]))
                    self.optimizer.state[self.replicas.parameters[i]]["momentum_buffer"] = buffer

    def moving_weights(self, moves: bool = True) -> contextlib.AbstractContextManager[None]:
        """For a call in which the worker may change the weights."""
        return self._copies.carried() if self._copies and moves else contextlib.nullcontext()

    def take(self, scale: float | None, closure: Closure | None, loss: Any) -> None:
        if self._sgd:
            self._sgd.follow()
            scale = self._run_pre_hooks(scale)
        # What these do to the weights must follow a local step's exchange, which overwrites them.
        hooks = self.optimizer._optimizer_step_post_hooks
        held: Changes = []
        if self.stepped is not None:
            held.append((vars(self.optimizer), "_optimizer_step_post_hooks", OrderedDict()))
        with _changed(held), self.around(scale) as steps:
            if steps and self._from_means:
                self._step(1, closure and (lambda: self._evaluate(closure)), loss)
            elif steps:
                self._step(scale or 1, closure, loss)
        if (steps and held) or (self._sgd and scale is not None):
            self._run_hooks(hooks)

    @contextlib.contextmanager
    def around(self, scale: float | None) -> Iterator[bool]:
        plan, check = self.worker.next_step(), None
        if self.stepped is not None:
            gradients = self._gradients()
            self.stepped.update(gradients)
            # A device works on this meanwhile, and the worker's own wait for it serves both.
            check = None if scale is None else FiniteCheck(gradients.values())
        self.replicas.collect_writes(stage=plan.reads_weights)
        with self.moving_weights(plan.moves_weights and scale is None):
            order = self._begin(plan, scale)
        self._from_means = order.source is _core.StepSource.MEANS
        if order.source is _core.StepSource.OWN_GRADIENTS:
            with _changed(self._adjustments(order)), self._stepping_masters():
                self._unscale(scale or 1, check)
                yield True
            self._end(plan)
        elif self._from_means:
            with self._given_means():
                yield True
        else:
            yield False

    def _begin(self, plan: _core.NextStep, scale: float | None) -> _core.StepOrder:
        group_of, gradients = [], []
        if plan.takes_gradients and scale is not None:
            group_of = self._groups_of_gradients()
            gradients = self.replicas.arrays_of(self._gradients())
        groups = [self._describe(group) for group in self.optimizer.param_groups]
        try:
            order = self.worker.begin_step(gradients, group_of, groups, scale)
        except BaseException:
            if plan.reads_weights:  # The worker may have put the job's weights back.
                self.replicas.publish()
            raise
        if order.weights_written:
            self.replicas.publish()
        return order

    def _end(self, plan: _core.NextStep) -> None:
        self.replicas.stage()
        if plan.moves_weights:
            pool_moments(self.worker, self.optimizer, self.replicas)
        with self.moving_weights(plan.moves_weights):
            try:
                self.worker.end_local_step(self._untrained() if plan.moves_weights else [])
            finally:
                if plan.moves_weights:
                    self.replicas.publish()

    def _describe(self, group: dict[str, Any]) -> list[float]:
        others = (float(group[key] or 0) if self._sgd else 0 for key in _SGD_OPTIONS)
        return [float(group.get("lr") or 0), *others]

    def _run_pre_hooks(self, scale: float | None) -> float | None:
        """They see unscaled gradients. It returns the scale that is left to apply."""
        if scale is None or not self.optimizer._optimizer_step_pre_hooks:
            return scale
        self._unscale(scale)
        if self.worker.exact:
            average_gradients(self.worker, self.replicas.parameters)
        self._run_hooks(self.optimizer._optimizer_step_pre_hooks)
        return 1

    def _run_hooks(self, hooks: dict[int, Any]) -> None:
        for hook in list(hooks.values()):
            hook(self.optimizer, (self.optimizer,), {})

    def _rate_changes(self, rates: list[float | None]) -> Changes:
        return [
            (group, "lr", torch.full_like(own, rate) if isinstance(own, torch.Tensor) else rate)
            for group, rate in zip(self.optimizer.param_groups, rates, strict=False)
            if rate is not None and (own := group.get("lr")) is not None
        ]

    def _adjustments(self, order: _core.StepOrder) -> Changes:
        return self._rate_changes(list(order.learning_rates)) + [
            (group, "weight_decay", group["weight_decay"] * order.decay_scale)
            for group in self.optimizer.param_groups
            if order.decay_scale != 1
            and group.get("weight_decay")
            and decays_apart(self.optimizer, group)
        ]

    def _untrained(self) -> list[int]:
        grouped = {
            i for group in self.optimizer.param_groups for i in self.replicas.positions(group)
        }
        parameters = enumerate(self.replicas.parameters)
        return [i for i, parameter in parameters if i not in grouped or not parameter.requires_grad]

    def _evaluate(self, closure: Closure) -> Any:
        """A further gradient within one step, which must be the same on every rank too."""
        loss = closure()
        average_gradients(self.worker, self.replicas.parameters)
        return loss

    @contextlib.contextmanager
    def _given_means(self) -> Iterator[None]:
        means = self.worker.means(len(self.replicas.masters))
        positions = [self.replicas.positions(group) for group in self.optimizer.param_groups]
        # Workers with different rates would drift apart for good.
        rates = [next((means[i][1] for i in each if means[i]), None) for each in positions]
        with _changed(self._rate_changes(rates)), self._stepping_masters():
            for i in (i for each in positions for i in each):
                self._set_gradient(self.replicas.parameters[i], means[i] and means[i][0])
            yield

    def _set_gradient(self, parameter: torch.Tensor, mean: torch.Tensor | None) -> None:
        if mean is None:
            parameter.grad = None
        elif isinstance(self.optimizer, torch.optim.SparseAdam):
            parameter.grad = mean.view(parameter.shape).to_sparse(1).to(parameter)
        else:
            old = parameter.grad
            into = torch.empty_like(parameter) if old is None or old.is_sparse else old
            parameter.grad = copy_floats(mean, into)
