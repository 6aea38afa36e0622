"""Has torch's clipping see the mean gradient, as it does under DDP, when nothing is compressed."""

import functools
import inspect
import threading
import weakref
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch.nn import utils

from gradwire import _core
from gradwire._local_step import all_finite
from gradwire._replicas import Replicas, as_array, copy_floats, plain, real


class _Thread(threading.local):
    def __init__(self) -> None:
        self.clipping = False  # torch's functions call each other.
        # The parameters that the last norm gave a gradient, which only other ranks had.
        self.gained: list[weakref.ref[torch.Tensor]] = []


_thread = _Thread()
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


def _open_workers() -> Iterator[tuple[_core.Worker, Replicas]]:
    for reference in _workers.keyrefs():
        if (replicas := reference()) is not None and not _workers[replicas].closed:
            yield _workers[replicas], replicas


def _average_for_clipping(parameters: list[torch.Tensor]) -> list[torch.Tensor]:
    for worker, replicas in _open_workers():
        average_gradients(worker, [each for each in parameters if replicas.find(each) is not None])
    return parameters


def _average_for_norm(tensors: list[torch.Tensor]) -> list[torch.Tensor]:
    """A list of all the gradients that this rank has stands for those of all parameters."""
    _thread.gained = []
    workers = list(_open_workers())
    for worker, replicas in workers:
        # Reading a `.grad` that another rank's thread is freeing would abort the process.
        if len(workers) > 1 and replicas.stepped_in not in (None, threading.get_ident()):
            continue
        owner_of = {id(p.grad): p for p in replicas.parameters if p.grad is not None}
        listed = {id(each) for each in tensors} & owner_of.keys()
        if not listed:
            continue
        whole = len(listed) == len(owner_of)
        lacking = [p for p in replicas.parameters if whole and p.grad is None]
        chosen = [p for p in replicas.parameters if whole or id(p.grad) in listed]
        average_gradients(worker, chosen)
        gained = [p for p in lacking if p.grad is not None]
        _thread.gained += map(weakref.ref, gained)
        owners = [owner_of.get(id(each)) for each in tensors]
        kept = [each if p is None else p.grad for each, p in zip(tensors, owners, strict=True)]
        tensors = [each for each in kept + [p.grad for p in gained] if each is not None]
    return tensors


def _with_gained(parameters: list[torch.Tensor]) -> list[torch.Tensor]:
    gained, _thread.gained = _thread.gained, []
    listed = {id(each) for each in parameters}
    return parameters + [p for each in gained if (p := each()) is not None and id(p) not in listed]


def _preceded_by(
    prepare: Callable[[list[torch.Tensor]], list[torch.Tensor]], function: Callable[..., Any]
) -> Callable[..., Any]:
    first = next(iter(inspect.signature(function).parameters))

    def call(*arguments: Any, **named: Any) -> Any:
        if _thread.clipping or not (arguments or first in named):
            return function(*arguments, **named)
        given, *more = arguments or (named.pop(first),)
        _thread.clipping = True
        try:
            listed = prepare([given] if isinstance(given, torch.Tensor) else list(given))
            return function(listed or given, *more, **named)  # torch warns of an empty generator.
        finally:
            _thread.clipping = False

    return call


@functools.cache
def _intercept() -> None:
    """Trainers import these by name, so what is replaced is the function inside torch's wrapper."""
    preparations: dict[Any, Callable[[list[torch.Tensor]], list[torch.Tensor]]] = {
        utils.clip_grad_norm_: _average_for_clipping,
        utils.clip_grad_value_: _average_for_clipping,
        # The two halves of clip_grad_norm_, which Accelerate calls itself.
        utils.get_total_norm: _average_for_norm,
        utils.clip_grads_with_norm_: _with_gained,
    }
    for function, prepare in preparations.items():
        (cell,) = (c for c in function.__closure__ if c.cell_contents is function.__wrapped__)
        cell.cell_contents = _preceded_by(prepare, function.__wrapped__)
