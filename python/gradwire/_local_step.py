"""Steps the trainer's own optimizer on the float32 masters of a model's parameters."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import torch

from gradwire._replicas import Replicas
from gradwire.errors import NotFiniteError

Closure = Callable[[], Any]


def sums_of(tensors: list[torch.Tensor]) -> torch.Tensor:
    sums = [tensor.detach().sum().to(tensors[0].device) for tensor in tensors]
    return torch.stack(sums) if sums else torch.empty(0)


class LocalStep:
    def __init__(self, optimizer: torch.optim.Optimizer, replicas: Replicas) -> None:
        self.optimizer = optimizer
        self.replicas = replicas

    def _groups_of_gradients(self) -> list[int]:
        """For each parameter its group, or -1 if the optimizer has no gradient for it."""
        group_of = [-1] * len(self.replicas.parameters)
        for number, group in enumerate(self.optimizer.param_groups):
            for position in self.replicas.positions(group):
                if self.replicas.parameters[position].grad is not None:
                    group_of[position] = number
        return group_of

    @contextlib.contextmanager
    def _stepping_masters(self) -> Iterator[None]:
        try:
            with self.replicas.lent_to(self.optimizer):
                yield
        finally:
            for master, parameter in zip(
                self.replicas.masters, self.replicas.parameters, strict=True
            ):
                if master is not parameter:
                    master.grad = None
            self.replicas.publish_masters()

    def _step_locally(
        self, positions: list[int], scale: float, closure: Closure | None, loss: Any
    ) -> None:
        self._hand_over(positions, scale)
        losses = [loss]

        def evaluate() -> Any:
            """An optimizer such as L-BFGS asks more than once."""
            if losses or closure is None:
                return losses.pop()
            self.replicas.publish_masters()
            for parameter in self.replicas.parameters:
                parameter.grad = None
            again = closure()
            self._hand_over(positions, scale)
            return again

        with self._stepping_masters():
            self.optimizer.step(evaluate) if closure else self.optimizer.step()

    def _hand_over(self, positions: list[int], scale: float) -> None:
        """Gives the masters their gradients, once all are known not to spoil the optimizer."""
        parameters = self.replicas.parameters
        gradients = {i: g.float() for i in positions if (g := parameters[i].grad) is not None}
        values = {i: g.coalesce().values() if g.is_sparse else g for i, g in gradients.items()}
        # A sum is the cheapest pass that any NaN or infinity shows in.
        if not sums_of(list(values.values())).isfinite().all():
            for i, each in values.items():
                if not each.isfinite().all():
                    raise NotFiniteError(
                        f"the gradient of {self.replicas.names[i]!r} holds "
                        f"{'NaN' if each.isnan().any() else 'infinity'}, so this step changed "
                        "nothing. Check the batch and the loss, or lower the learning rate"
                    )
        for i, gradient in gradients.items():
            self.replicas.masters[i].grad = gradient if scale == 1 else gradient.mul_(scale)
