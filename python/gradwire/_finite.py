"""Looks for NaN and infinity in tensors, and waits for their device only when asked."""

from collections.abc import Iterable
from typing import Any

import torch

from gradwire._replicas import is_sliced, local, real, stacked


def _suits_scaler(tensor: torch.Tensor, device: torch.device) -> bool:
    """GradScaler's check writes each value back, which autograd would take for a change."""
    return (
        tensor.dtype is torch.float32
        and type(tensor) is torch.Tensor
        and not (tensor.requires_grad or tensor.is_sparse)
        and tensor.is_contiguous()
        and tensor.device == device
    )


class FiniteCheck:
    """The tensors must stay as they are until `passes` has been called."""

    def __init__(self, tensors: Iterable[torch.Tensor]) -> None:
        self._sliced: Any = None
        self._found: torch.Tensor | None = None
        self._values: list[torch.Tensor] = []
        tensors = list(tensors)
        device = tensors[0].device if tensors and tensors[0].is_cuda else None
        usual = []
        for each in tensors:
            if device is not None and _suits_scaler(each, device):
                usual.append(each)
            elif is_sliced(each):
                self._sliced = each if self._sliced is None else self._sliced
                self._values.append(real(local(each)))
            else:
                self._values.append(real(each.coalesce().values() if each.is_sparse else each))
        # A GPU may be idle while the host works, and this takes the host the least time.
        if usual:
            self._found, one = torch.arange(2, dtype=torch.float32, device=device).split(1)
            torch._amp_foreach_non_finite_check_and_unscale_(usual, self._found, one)
        if device is not None and self._values:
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
        if self._found is not None and self._found.item():
            return False
        if not self._sums or stacked(self._sums).isfinite().all():
            return True
        return all(each.isfinite().all() for each in self._values)


def all_finite(tensors: Iterable[torch.Tensor]) -> bool:
    return FiniteCheck(tensors).passes()
