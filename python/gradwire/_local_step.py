"""Steps the trainer's own optimizer on the float32 masters of a model's parameters."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import torch

from gradwire._finite import FiniteCheck, all_finite
from gradwire._replicas import Replicas, plain
from gradwire.errors import NotFiniteError

Closure = Callable[[], Any]


class LocalStep:
    def __init__(self, optimizer: torch.optim.Optimizer, replicas: Replicas) -> None:
        self.optimizer = optimizer
        self.replicas = replicas

    def take(self, scale: float | None, closure: Closure | None, loss: Any) -> None:
        """Steps from the gradients times `scale`, or with None, after their overflow, passes.

        `closure` has been called once, and gave `loss`.
        """
        with self.around(scale) as steps:
            if steps:
                self._step(scale or 1, closure, loss)

    @contextlib.contextmanager
    def around(self, scale: float | None) -> Iterator[bool]:
        """All but the optimizer's own step. It says whether that is to be taken."""
        if scale is None:
            yield False
            return
        with self._stepping_masters():
            self._unscale(scale)
            yield True

    def _groups_of_gradients(self) -> list[int]:
        """For each parameter its group, or -1 if the optimizer has no gradient for it."""
        group_of = [-1] * len(self.replicas.parameters)
        for number, group in enumerate(self.optimizer.param_groups):
            for position in self.replicas.positions(group):
                if self.replicas.parameters[position].grad is not None:
                    group_of[position] = number
        return group_of

    def _gradients(self) -> dict[int, torch.Tensor]:
        parameters, groups = self.replicas.parameters, self.optimizer.param_groups
        grouped = sorted(i for group in groups for i in self.replicas.positions(group))
        return {i: gradient for i in grouped if (gradient := parameters[i].grad) is not None}

    @contextlib.contextmanager
    def _stepping_masters(self) -> Iterator[None]:
        try:
            with self.replicas.lent_to(self.optimizer):
                yield
        finally:
            self.replicas.publish_masters()
            if self.replicas.away():  # Some optimizers assign to `.data`.
                self.replicas.collect_writes(stage=False)

    def _step(self, scale: float, closure: Closure | None, loss: Any) -> None:
        losses = [loss]

        def evaluate() -> Any:
            """An optimizer such as L-BFGS asks more than once."""
            if losses or closure is None:
                return losses.pop()
            with self.replicas.returned(), torch.enable_grad():
                for parameter in self.replicas.parameters:
                    parameter.grad = None
                again = closure()
            self._unscale(scale)
            return again

        self.optimizer.step(evaluate) if closure else self.optimizer.step()

    def _unscale(self, scale: float, check: FiniteCheck | None = None) -> None:
        """Scales the gradients, once all are known not to spoil the optimizer."""
        self.check_gradients(check)
        if scale != 1:
            for gradient in self._gradients().values():
                gradient.mul_(scale)

    def check_gradients(self, begun: FiniteCheck | None = None) -> None:
        if not (begun or FiniteCheck(self._gradients().values())).passes():
            gradients = self._gradients()
            i, bad = next((i, each) for i, each in gradients.items() if not all_finite([each]))
            raise NotFiniteError(
                f"the gradient of {self.replicas.names[i]!r} holds "
                f"{'NaN' if plain(bad).isnan().any() else 'infinity'}, so this step changed "
                "nothing. Check the batch and the loss, or lower the learning rate"
            )
