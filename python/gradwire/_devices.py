"""Whether a worker's arrays are on the host or on the model's GPU."""

from collections.abc import Sequence
from typing import Any

import torch
from torch.utils.dlpack import to_dlpack

from gradwire import _core

CPU = torch.device("cpu")


def place_of(tensor: torch.Tensor) -> int:
    return tensor.device.index if tensor.is_cuda else _core.ON_HOST


def stream_of(index: int) -> int:
    return 0 if index == _core.EMULATED else int(torch.cuda.current_stream(index).cuda_stream)


def allocate(index: int, size: int) -> Any:
    """Bytes from PyTorch's own allocator, which counts them and can empty its cache for them."""
    device = CPU if index == _core.EMULATED else torch.device("cuda", index)
    return to_dlpack(torch.empty(size, dtype=torch.uint8, device=device))


def choose_device(
    options: _core.Options, parameters: Sequence[torch.Tensor]
) -> torch.device | None:
    """Has the worker compress on the parameters' GPU if it can, and then returns that."""
    chosen = options.choose_device([place_of(each) for each in parameters])
    return parameters[0].device if chosen else None
