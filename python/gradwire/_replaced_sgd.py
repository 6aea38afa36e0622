"""Stands in for a torch SGD optimizer whose arithmetic the worker and the shards do."""

from collections import defaultdict
from typing import Any

import torch

from gradwire._island_worker import Worker
from gradwire._replicas import Replicas
from gradwire._traits import is_plain_sgd
from gradwire.errors import InvalidArgumentError


class _WatchedState(defaultdict[Any, Any]):
    """An optimizer's state that is kept elsewhere, and notes that the trainer has reset it."""

    cleared = False

    def clear(self) -> None:
        self.cleared = True
        super().clear()


class ReplacedSgd:
    def __init__(
        self, worker: Worker, optimizer: torch.optim.Optimizer, replicas: Replicas
    ) -> None:
        self._worker = worker
        self._optimizer = optimizer
        self._replicas = replicas
        self._take_momentum(or_zero=False)

    def watch_state(self) -> None:
        """The optimizer's state is now as gradwire wants it."""
        self._optimizer.state = self._state = _WatchedState(dict, self._optimizer.state)

    def follow(self) -> None:
        """Catches up with what the trainer has done to its optimizer since the last step."""
        if not is_plain_sgd(self._optimizer):
            raise InvalidArgumentError(
                "the optimizer has been given dampening or another step() since the shards took "
                'its place. Do that before creating gradwire\'s, or use recipe="delta"'
            )
        if self._optimizer.state is not self._state or self._state.cleared:
            self._take_momentum(or_zero=True)

    def _take_momentum(self, or_zero: bool) -> None:
        for position, parameter in enumerate(self._replicas.parameters):
            momentum = self._optimizer.state.pop(parameter, {}).get("momentum_buffer")
            if momentum is None and or_zero:
                momentum = torch.zeros_like(parameter)
            if momentum is not None:
                (array,) = self._replicas.arrays_of({position: momentum}, on_host=True)
                self._worker.set_momentum(position, array)
        self.watch_state()
