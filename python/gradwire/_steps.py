"""What one step of the optimizer does, in each scheme."""

import contextlib
from collections import OrderedDict, defaultdict
from collections.abc import Callable, Iterator
from typing import Any

import torch

from gradwire import _core
from gradwire._clipping import average_gradients
from gradwire._local_step import Closure, LocalStep
from gradwire._replicas import Replicas, as_array, copy_floats
from gradwire._traits import decays_apart, is_plain_sgd
from gradwire._weight_copies import WeightCopies
from gradwire.errors import InvalidArgumentError, MismatchError

Group = tuple[float, float, float, bool, bool, float]


@contextlib.contextmanager
def _changed(changes: list[tuple[dict[str, Any], str, Any]]) -> Iterator[None]:
    """Meanwhile each dict has another value under a key."""
    kept = [(values, key, values[key]) for values, key, _ in changes]
    for values, key, value in changes:
        values[key] = value
    try:
        yield
    finally:
        for values, key, value in kept:
            values[key] = value


def _rate_changes(
    groups: list[dict[str, Any]], rates: list[float | None]
) -> list[tuple[dict[str, Any], str, Any]]:
    return [
        (group, "lr", torch.full_like(own, rate) if isinstance(own, torch.Tensor) else rate)
        for group, rate in zip(groups, rates, strict=False)
        if rate is not None and (own := group.get("lr")) is not None
    ]


class _WatchedState(defaultdict[Any, Any]):
    """An optimizer's state that is kept elsewhere, and notes that the trainer has reset it."""

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self.cleared = False

    def clear(self) -> None:
        self.cleared = True
        super().clear()


class Step(LocalStep):
    stepped: set[int] | None = None  # With local steps, the positions that have had one.

    def __init__(
        self, worker: _core.Worker, optimizer: torch.optim.Optimizer, replicas: Replicas
    ) -> None:
        super().__init__(optimizer, replicas)
        self.worker = worker

    def note_loaded(self) -> None:
        """The optimizer has been given a state that gradwire saved."""

    def moving_weights(self) -> contextlib.AbstractContextManager[None]:
        """For a call in which the worker may change the weights."""
        return contextlib.nullcontext()

    def _push(self, scale: float | None, describe: Callable[[dict[str, Any]], Group]) -> None:
        if scale is None:
            return self.worker.pass_round()
        group_of = self._groups_of_gradients()
        gradients = [
            as_array(p.grad, self.replicas.device)
            for p, number in zip(self.replicas.parameters, group_of, strict=True)
            if number >= 0 and p.grad is not None
        ]
        groups = [describe(group) for group in self.optimizer.param_groups]
        return self.worker.step(gradients, group_of, groups, scale)

    def _run_hooks(self, hooks: dict[int, Any]) -> None:
        for hook in list(hooks.values()):
            hook(self.optimizer, (self.optimizer,), {})


class DgcStep(Step):
    """The shards run SGD, with the optimizer's hyperparameters."""

    def __init__(
        self, worker: _core.Worker, optimizer: torch.optim.Optimizer, replicas: Replicas
    ) -> None:
        super().__init__(worker, optimizer, replicas)
        self._take_momentum(or_zero=False)

    def note_loaded(self) -> None:
        self.optimizer.state = self._state = _WatchedState(dict, self.optimizer.state)

    def _take_momentum(self, or_zero: bool) -> None:
        pairs = zip(self.replicas.parameters, self.replicas.tensors, strict=True)
        for position, (parameter, replica) in enumerate(pairs):
            momentum = self.optimizer.state.pop(parameter, {}).get("momentum_buffer")
            if momentum is None and or_zero:
                momentum = torch.zeros(replica.shape)
            if momentum is not None:
                self.worker.set_momentum(position, as_array(momentum))
        self.note_loaded()

    def take(self, scale: float | None, closure: Closure | None, loss: Any) -> None:
        if not is_plain_sgd(self.optimizer):
            raise InvalidArgumentError(
                "the optimizer has been given dampening or another step() since the shards took "
                'its place. Do that before creating gradwire\'s, or use recipe="delta"'
            )
        if self.optimizer.state is not self._state or self._state.cleared:
            self._take_momentum(or_zero=True)
        if scale is not None and self.optimizer._optimizer_step_pre_hooks:
            self._unscale(scale)
            scale = 1
            if self.worker.exact:
                average_gradients(self.worker, self.replicas.parameters)
            self._run_hooks(self.optimizer._optimizer_step_pre_hooks)
        self.replicas.collect_writes()
        try:
            self._push(scale, self._describe)
        finally:
            self.replicas.publish()
        if scale is not None:
            self._run_hooks(self.optimizer._optimizer_step_post_hooks)

    @staticmethod
    def _describe(group: dict[str, Any]) -> Group:
        return (
            float(group["lr"]),
            float(group["momentum"]),
            float(group["weight_decay"]),
            bool(group["nesterov"]),
            bool(group["maximize"]),
            float(group["dampening"]),
        )


class DeltaStep(Step):
    """The optimizer steps from this worker's gradients, and the change goes to the shards."""

    def __init__(
        self, worker: _core.Worker, optimizer: torch.optim.Optimizer, replicas: Replicas
    ) -> None:
        super().__init__(worker, optimizer, replicas)
        self.stepped: set[int] = set()
        self._copies = WeightCopies(optimizer, replicas)

    def moving_weights(self) -> contextlib.AbstractContextManager[None]:
        return self._copies.carried()

    def take(self, scale: float | None, closure: Closure | None, loss: Any) -> None:
        # What these do to the weights must come after the exchange, which overwrites them.
        hooks = self.optimizer._optimizer_step_post_hooks
        with _changed([(vars(self.optimizer), "_optimizer_step_post_hooks", OrderedDict())]):
            super().take(scale, closure, loss)
        if scale is not None:
            self._run_hooks(hooks)

    @contextlib.contextmanager
    def around(self, scale: float | None) -> Iterator[bool]:
        self.replicas.collect_writes()
        try:
            exchanges = self.worker.begin_local_step()
        except Exception:
            self.replicas.publish()  # The worker may have put the job's weights back.
            raise
        self.stepped.update(self._gradients())
        with _changed(self._adjustments()), super().around(scale) as steps:
            yield steps
        self.replicas.stage()
        with self.moving_weights() if exchanges else contextlib.nullcontext():
            try:
                if scale is None:
                    self.worker.pass_round()
                else:
                    self.worker.end_local_step(self._untrained() if exchanges else [])
            finally:
                if exchanges:
                    self.replicas.publish()

    def _adjustments(self) -> list[tuple[dict[str, Any], str, Any]]:
        groups = self.optimizer.param_groups
        rates, decay_scale = self.worker.rates_for([float(g.get("lr") or 0) for g in groups])
        decays = [
            (group, "weight_decay", group["weight_decay"] * decay_scale)
            for group in groups
            if decay_scale != 1
            and group.get("weight_decay")
            and decays_apart(self.optimizer, group)
        ]
        return _rate_changes(groups, list(rates)) + decays

    def _untrained(self) -> list[int]:
        grouped = {
            i for group in self.optimizer.param_groups for i in self.replicas.positions(group)
        }
        parameters = enumerate(self.replicas.parameters)
        return [i for i, parameter in parameters if i not in grouped or not parameter.requires_grad]


class GradientStep(Step):
    """The shards average the gradients, and every worker's optimizer steps from the mean."""

    _has_pushed = False

    def take(self, scale: float | None, closure: Closure | None, loss: Any) -> None:
        with self.around(scale) as steps:
            if steps:
                self._step(1, closure and (lambda: self._evaluate(closure)), loss)

    def _evaluate(self, closure: Closure) -> Any:
        """A further gradient within one step, which must be the same on every rank too."""
        loss = closure()
        average_gradients(self.worker, self.replicas.parameters)
        return loss

    @contextlib.contextmanager
    def around(self, scale: float | None) -> Iterator[bool]:
        # The worker looks at the weights only to see that they are still those that it joined with.
        first = not self._has_pushed
        self.replicas.collect_writes(stage=first)
        try:
            self._push(scale, lambda group: (float(group.get("lr") or 0), 0, 0, False, False, 0))
        except MismatchError:
            if first:
                self.replicas.publish()
            raise
        self._has_pushed = True
        means = self.worker.means(len(self.replicas.masters))
        groups = self.optimizer.param_groups
        positions = [self.replicas.positions(group) for group in groups]
        # Workers with different rates would drift apart for good.
        rates = [next((means[i][1] for i in each if means[i]), None) for each in positions]
        with _changed(_rate_changes(groups, rates)), self._stepping_masters():
            for i in (i for each in positions for i in each):
                self._set_gradient(self.replicas.parameters[i], means[i] and means[i][0])
            yield any(means)

    def _set_gradient(self, parameter: torch.Tensor, mean: torch.Tensor | None) -> None:
        if mean is None:
            parameter.grad = None
        elif isinstance(self.optimizer, torch.optim.SparseAdam):
            parameter.grad = mean.view(parameter.shape).to_sparse(1).to(parameter)
        else:
            old = parameter.grad
            into = torch.empty_like(parameter) if old is None or old.is_sparse else old
            parameter.grad = copy_floats(mean, into)


BY_SCHEME: dict[_core.Scheme, type[Step]] = {
    _core.Scheme.DGC: DgcStep,
    _core.Scheme.DELTA: DeltaStep,
    _core.Scheme.GRADIENT: GradientStep,
}
