"""Any framework's arrays as flat float32 on the CPU, and back."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch.utils.dlpack import from_dlpack

from gradwire.errors import InvalidArgumentError

Restore = Callable[[torch.Tensor], Any]


def _is_numpy(array: object) -> bool:
    return hasattr(array, "__array_interface__")


def _as_tensor(array: Any) -> torch.Tensor:
    if isinstance(array, torch.Tensor):
        return array.detach()
    if hasattr(array, "__dlpack__"):
        return from_dlpack(array)
    raise TypeError(f"expected a numpy array or one with __dlpack__, not {type(array).__name__}")


def _refuse_type(dtype: object) -> InvalidArgumentError:
    return InvalidArgumentError(f"the array is {dtype}, but must hold floats. Convert it")


def readable(array: Any) -> Any:
    """A view if the array is contiguous float32 on the CPU, and otherwise a copy."""
    if _is_numpy(array):  # It may be read-only or run backwards, which torch does not take.
        if array.dtype.kind in "biucOSU":
            raise _refuse_type(array.dtype)
        return array.reshape(-1).astype("float32", order="C", copy=False)
    tensor = _as_tensor(array)
    if not tensor.is_floating_point():
        raise _refuse_type(tensor.dtype)
    return tensor.to_dense().to("cpu", torch.float32).contiguous()


def writable(array: Any) -> Any:
    if isinstance(array, torch.Tensor):
        if array.dtype is torch.float32 and array.is_cpu and array.is_contiguous():
            torch.autograd.graph.increment_version(array)
            return array.detach()
    elif _is_numpy(array) and array.dtype == "float32" and array.flags.carray:
        return array
    raise InvalidArgumentError(
        "to be written in place, an array must be torch's or numpy's, writable, contiguous, "
        "float32 and on the CPU"
    )


def _restore(shape: tuple[int, ...], convert: Restore, flat: torch.Tensor) -> Any:
    return convert(flat.view(shape))


def restorer(array: Any) -> Restore:
    """What gives a flat result the shape and device of `array`, and its kind where that can be."""
    convert: Restore = torch.Tensor.numpy
    if isinstance(array, torch.Tensor):
        convert = functools.partial(torch.Tensor.to, device=array.device)
    elif not _is_numpy(array) and hasattr(array, "__array_namespace__"):
        asarray, device = array.__array_namespace__().asarray, array.device

        def convert(tensor: torch.Tensor) -> Any:
            return asarray(tensor.numpy(), device=device)

    return functools.partial(_restore, tuple(getattr(array, "shape", [-1])), convert)
