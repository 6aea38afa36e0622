"""Whether a worker's arrays are on the host or on the model's GPU."""

from collections.abc import Sequence

import torch

from gradwire import _core

CPU = torch.device("cpu")


def place_of(tensor: torch.Tensor) -> int:
    return tensor.device.index if tensor.is_cuda else _core.ON_HOST


def stream_of(index: int) -> int:
    return 0 if index == _core.EMULATED else int(torch.cuda.current_stream(index).cuda_stream)


def choose_device(
    options: _core.Options, parameters: Sequence[torch.Tensor]
) -> torch.device | None:
    """Has the worker compress on the parameters' GPU if it can, and then returns that."""
    chosen = options.choose_device([place_of(each) for each in parameters])
    return parameters[0].device if chosen else None
