"""Several optimizers that step together, as one."""

import itertools
from collections.abc import Iterator, Sequence
from typing import Any

import torch

from gradwire._local_step import Closure
from gradwire.errors import InvalidArgumentError


class _States(dict[Any, Any]):
    """Those of all the optimizers, as they are now."""

    def __init__(self, optimizers: Sequence[torch.optim.Optimizer]) -> None:
        super().__init__(item for each in optimizers for item in each.state.items())
        self._optimizers = optimizers

    def clear(self) -> None:
        for each in self._optimizers:
            each.state.clear()


class Combined(torch.optim.Optimizer):
    """It has all their groups, in order, and a state dict laid out as one optimizer's."""

    def __init__(self, optimizers: Sequence[torch.optim.Optimizer]) -> None:
        self.optimizers = list(optimizers)
        self.__setstate__({"defaults": {}})  # Which sets up the hooks.
        parameters = [id(p) for group in self.param_groups for p in group["params"]]
        if len(set(parameters)) < len(parameters):
            raise InvalidArgumentError("two of the optimizers have the same parameter")

    @property
    def param_groups(self) -> list[dict[str, Any]]:  # type: ignore[override]
        return [group for each in self.optimizers for group in each.param_groups]

    @property
    def state(self) -> dict[Any, Any]:  # type: ignore[override]
        return _States(self.optimizers)

    def owner_of(self, group: dict[str, Any]) -> torch.optim.Optimizer:
        return next(o for o in self.optimizers if any(each is group for each in o.param_groups))

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        raise InvalidArgumentError("there are several optimizers, so add the group to one of them")

    def zero_grad(self, set_to_none: bool = True) -> None:
        for each in self.optimizers:
            each.zero_grad(set_to_none)

    def step(self, closure: Closure | None = None) -> Any:
        loss = closure() if closure else None
        for each in self.optimizers:
            each.step()
        return loss

    def state_dict(self) -> dict[str, Any]:
        state, groups = {}, []
        for optimizer, numbers in self._numbered():
            own = optimizer.state_dict()
            state.update({numbers[i]: values for i, values in own["state"].items()})
            groups += [
                {**g, "params": [numbers[i] for i in g["params"]]} for g in own["param_groups"]
            ]
        return {"state": state, "param_groups": groups}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        groups = iter(state_dict["param_groups"])
        for optimizer in self.optimizers:
            own = list(itertools.islice(groups, len(optimizer.param_groups)))
            keys = {key for group in own for key in group["params"]}
            state = {key: values for key, values in state_dict["state"].items() if key in keys}
            optimizer.load_state_dict({"state": state, "param_groups": own})

    def _numbered(self) -> Iterator[tuple[torch.optim.Optimizer, range]]:
        numbers = range(0)
        for optimizer in self.optimizers:
            count = sum(len(group["params"]) for group in optimizer.param_groups)
            numbers = range(numbers.stop, numbers.stop + count)
            yield optimizer, numbers
