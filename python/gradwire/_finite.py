"""Looks for NaN and infinity in tensors, and waits for their device only when asked."""

from collections.abc import Iterable
from typing import Any

import torch

from gradwire._replicas import is_sliced, local, real, stacked


class FiniteCheck:
    """The tensors must stay as they are until `passes` has been called."""

    def __init__(self, tensors: Iterable[torch.Tensor]) -> None:
        self._sliced: Any = None
        self._values: list[torch.Tensor] = []
        for each in tensors:
            if is_sliced(each):
                self._sliced = each if self._sliced is None else self._sliced
                self._values.append(real(local(each)))
            else:
                self._values.append(real(each.coalesce().values() if each.is_sparse else each))
        if self._values and self._values[0].is_cuda:  # A launch for each would take longer.
            self._sums = list(torch._foreach_norm(self._values))
        else:
            self._sums = [each.sum(dtype=torch.float32) for each in self._values]

    def passes(self) -> bool:
        """If some are sliced, all ranks that hold them must ask, and get the same answer."""
        if self._sliced is None:
            return self._passes_here()
        faults = torch.tensor(float(not self._passes_here()), device=self._sliced.device)
        for group in self._sliced.device_mesh.get_all_groups():
            torch.distributed.all_reduce(faults, group=group)
        return not faults

    def _passes_here(self) -> bool:
        """Any NaN or infinity shows in a sum or a norm, but that may itself overflow."""
        if not self._sums or stacked(self._sums).isfinite().all():
            return True
        return all(each.isfinite().all() for each in self._values)


def all_finite(tensors: Iterable[torch.Tensor]) -> bool:
    return FiniteCheck(tensors).passes()
