"""What one step of the optimizer does, in each scheme."""

import itertools
from collections.abc import Callable
from typing import Any

import torch

from gradwire import _core
from gradwire._local_step import Closure, LocalStep, sums_of
from gradwire._replicas import Replicas, as_array
from gradwire.errors import MismatchError

Group = tuple[float, float, float, bool, bool, float]


class Step(LocalStep):
    def __init__(
        self, worker: _core.Worker, optimizer: torch.optim.Optimizer, replicas: Replicas
    ) -> None:
        super().__init__(optimizer, replicas)
        self.worker = worker

    def take(self, scale: float | None, closure: Closure | None, loss: Any) -> None:
        """Steps from the gradients times `scale`, or with None, after their overflow, passes.

        `closure` has been called once, and gave `loss`.
        """
        raise NotImplementedError

    def note_edits(self) -> None:
        """Tells the worker what has changed since the last step, if its scheme needs to know."""

    def watch(self) -> None:
        """Takes the weights as they are now for unedited."""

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


class DgcStep(Step):
    """The shards run SGD, with the optimizer's hyperparameters."""

    def take(self, scale: float | None, closure: Closure | None, loss: Any) -> None:
        try:
            self._push(scale, self._describe)
        finally:
            self.replicas.publish()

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
        self._stepped: list[int] = []
        self._sums = torch.empty(0)
        self._always_frozen = {i for i, p in enumerate(replicas.parameters) if not p.requires_grad}

    def watch(self) -> None:
        # A sum shows an edit through `.data` too, which leaves the version alone.
        self._sums = sums_of([self.replicas.masters[i] for i in self._stepped])

    def note_edits(self) -> None:
        before = self._sums
        self.watch()
        if edited := list(itertools.compress(self._stepped, (before != self._sums).tolist())):
            self.replicas.stage()
            self.worker.note_edits(edited)

    def _untrained(self) -> list[int]:
        grouped = {
            i for group in self.optimizer.param_groups for i in self.replicas.positions(group)
        }
        return list(set(range(len(self.replicas.masters))) - grouped | self._always_frozen)

    def take(self, scale: float | None, closure: Closure | None, loss: Any) -> None:
        try:
            exchanges = self.worker.begin_local_step()
        except MismatchError:
            self.replicas.publish()  # The worker has put the shared weights back.
            raise
        self.note_edits()
        positions = [i for i, number in enumerate(self._groups_of_gradients()) if number >= 0]
        if scale is not None:
            self._step_locally(positions, scale, closure, loss)
        self._stepped = positions
        self._always_frozen.difference_update(positions)
        if exchanges:
            self.replicas.stage()
        try:
            if scale is None:
                self.worker.pass_round()
            else:
                self.worker.end_local_step(self._untrained() if exchanges else [])
        finally:
            if exchanges:
                self.replicas.publish()
            self.watch()


class GradientStep(Step):
    """The shards average the gradients, and every worker's optimizer steps from the mean."""

    def take(self, scale: float | None, closure: Closure | None, loss: Any) -> None:
        self._push(scale, lambda group: (float(group.get("lr") or 0), 0, 0, False, False, 0))
        means = self.worker.means(len(self.replicas.masters))
        if not any(means):
            return
        own_rates = []
        for group in self.optimizer.param_groups:
            positions = self.replicas.positions(group)
            for i in positions:
                self._set_gradient(self.replicas.masters[i], means[i] and means[i][0])
            rates = [means[i][1] for i in positions if means[i]]
            # Workers with different rates would drift apart for good.
            if rates and isinstance(group.get("lr"), float):
                own_rates.append((group, group["lr"]))
                group["lr"] = rates[0]
        try:
            with self._stepping_masters():
                self.optimizer.step()
        finally:
            for group, rate in own_rates:
                group["lr"] = rate

    def _set_gradient(self, master: torch.Tensor, mean: torch.Tensor | None) -> None:
        if mean is None:
            master.grad = None
        elif isinstance(self.optimizer, torch.optim.SparseAdam):
            master.grad = mean.view(master.shape).to_sparse(1).to(master.device)
        else:
            old = master.grad
            into = torch.empty_like(master) if old is None or old.is_sparse else old
            master.grad = into.copy_(mean.view(master.shape))


BY_SCHEME: dict[_core.Scheme, type[Step]] = {
    _core.Scheme.DGC: DgcStep,
    _core.Scheme.DELTA: DeltaStep,
    _core.Scheme.GRADIENT: GradientStep,
}
