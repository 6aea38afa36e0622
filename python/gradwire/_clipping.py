"""Has torch's clipping see the mean gradient, as it does under DDP, when nothing is compressed."""

import functools
import weakref
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch.nn.utils import clip_grad

from gradwire import _core
from gradwire._local_step import all_finite
from gradwire._replicas import Replicas, as_array, copy_floats, plain, real

_workers: "weakref.WeakKeyDictionary[Replicas, _core.Worker]" = weakref.WeakKeyDictionary()


def average_gradients(worker: _core.Worker, parameters: list[torch.Tensor]) -> None:
    """A rank whose gradients have overflowed takes no part, since it is about to pass the step."""
    trained = [parameter for parameter in parameters if parameter.requires_grad]
    if not trained or not all_finite([p.grad for p in trained if p.grad is not None]):
        return
    sizes = [real(parameter).numel() for parameter in trained]
    flat = torch.zeros(len(trained) + sum(sizes))
    present, *parts = flat.split([len(trained), *sizes])
    present.copy_(torch.tensor([parameter.grad is not None for parameter in trained]))
    for parameter, part in zip(trained, parts, strict=True):
        if parameter.grad is not None:
            part.copy_(plain(parameter.grad).flatten())
    worker.average_gradients(as_array(flat))
    for parameter, part, share in zip(trained, parts, present.tolist(), strict=True):
        if share == 0:
            continue
        if parameter.grad is None or parameter.grad.is_sparse:
            parameter.grad = torch.empty_like(parameter)
        copy_floats(part, parameter.grad.detach())


def clip_the_mean(worker: _core.Worker, replicas: Replicas) -> None:
    _intercept()
    _workers[replicas] = worker


def _averaging_first(clip: Callable[..., Any]) -> Callable[..., Any]:
    def averaging(
        parameters: torch.Tensor | Iterable[torch.Tensor], *more: Any, **named: Any
    ) -> Any:
        listed = [parameters] if isinstance(parameters, torch.Tensor) else list(parameters)
        for reference in _workers.keyrefs():
            if (replicas := reference()) is not None and not _workers[replicas].closed:
                ours = [each for each in listed if replicas.find(each) is not None]
                average_gradients(_workers[replicas], ours)
        # torch warns of a generator that is empty.
        return clip(listed or parameters, *more, **named)

    return averaging


@functools.cache
def _intercept() -> None:
    """Trainers import these by name, so what is replaced is the function inside torch's wrapper."""
    functions: list[Any] = [clip_grad.clip_grad_norm_, clip_grad.clip_grad_value_]
    for function in functions:
        (cell,) = (c for c in function.__closure__ if c.cell_contents is function.__wrapped__)
        cell.cell_contents = _averaging_first(function.__wrapped__)
