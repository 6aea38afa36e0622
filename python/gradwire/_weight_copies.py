"""Moves an optimizer's working copies of the weights when an exchange moves the weights."""

import contextlib
import re
from collections.abc import Iterator
from typing import Any

import torch

from gradwire._replicas import Replicas

# In the first parameter group, so that it goes wherever the optimizer's state does.
_FOUND_KEY = "gradwire.copies"
# Records of the past and fixed points of reference may resemble the weights too, and must stay.
_OTHER_STATE = re.compile(r"momentum|grad|av(era)?g|ema|^ax$|init|anchor|ref|pretrain|^p0$")
_NEAR = 0.7  # Of the weights' norm. Unrelated state is at a distance of 1 or more.


class WeightCopies:
    """Lookahead's slow weights and MADGRAD's origin are such copies: the step is taken from them.

    Left behind, they would pull each rank back to where it would be without the others.
    """

    def __init__(self, optimizer: torch.optim.Optimizer, replicas: Replicas) -> None:
        self._optimizer = optimizer
        self._replicas = replicas
        inner = (v for v in vars(optimizer).values() if isinstance(v, torch.optim.Optimizer))
        stock = type(optimizer).__module__.startswith("torch.optim.")  # Those keep no copies.
        self._holders = [] if stock else [optimizer, *inner]
        self._judged: set[str] = set()

    @contextlib.contextmanager
    def carried(self) -> Iterator[None]:
        """Whatever is added to the weights meanwhile is added to their copies too."""
        pairs = self._pairs()
        if not pairs:
            yield
            return
        before = self._weights([parameter for parameter, _ in pairs], clone=True)
        try:
            yield
        finally:
            after = self._weights([parameter for parameter, _ in pairs], clone=False)
            for (_, copy), old, new in zip(pairs, before, after, strict=True):
                copy.detach().add_(torch.sub(new, old, out=old).to(copy))

    def _weights(self, parameters: list[torch.Tensor], clone: bool) -> list[torch.Tensor]:
        with self._replicas.lent_to(self._optimizer):
            return [each.detach().clone() if clone else each.detach() for each in parameters]

    def _pairs(self) -> list[tuple[torch.Tensor, torch.Tensor]]:
        """Each copy, after its parameter."""
        by_key: dict[str, dict[int, tuple[torch.Tensor, torch.Tensor]]] = {}
        for holder in self._holders:
            for parameter, state in holder.state.items():
                for key, value in state.items() if isinstance(parameter, torch.Tensor) else ():
                    if isinstance(key, str) and _has_form_of(value, parameter):
                        by_key.setdefault(key, {})[id(value)] = parameter, value
        group = self._optimizer.param_groups[0]
        for key in sorted(by_key.keys() - self._judged - set(group.get(_FOUND_KEY, ()))):
            self._judged.add(key)
            if not _OTHER_STATE.search(key) and _are_near(list(by_key[key].values())):
                group[_FOUND_KEY] = (*group.get(_FOUND_KEY, ()), key)
        return [pair for key in group.get(_FOUND_KEY, ()) for pair in by_key.get(key, {}).values()]


def _has_form_of(value: Any, parameter: torch.Tensor) -> bool:
    return (
        isinstance(value, torch.Tensor)
        and value.shape == parameter.shape
        and (value.is_floating_point() or value.is_complex())
        and value.layout is torch.strided
        and value.data_ptr() != parameter.data_ptr()
    )


def _are_near(pairs: list[tuple[torch.Tensor, torch.Tensor]]) -> bool:
    distance = sum(float((p.detach() - copy.to(p)).norm()) ** 2 for p, copy in pairs)
    return distance < _NEAR**2 * sum(float(p.detach().norm()) ** 2 for p, _ in pairs)
