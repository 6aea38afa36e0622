"""Keeps torch's clipping of gradients from setting the ranks apart."""

import functools
import inspect
import threading
import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch.nn import utils
from torch.utils.hooks import RemovableHandle

from gradwire._finite import all_finite
from gradwire._island_worker import Worker
from gradwire._joining import Announcer
from gradwire._replicas import Replicas, as_array, copy_floats, is_sliced, plain, real


class _Thread(threading.local):
    def __init__(self) -> None:
        self.clipping = False  # torch's functions call each other.
        self.involved: list[Clipping] = []  # In the present call.
        # The parameters that the last norm gave a gradient, which only other ranks had.
        self.gained: list[weakref.ref[torch.Tensor]] = []


_thread = _Thread()
_open: "weakref.WeakValueDictionary[int, Clipping]" = weakref.WeakValueDictionary()


def average_gradients(worker: Worker, parameters: list[torch.Tensor]) -> None:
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


class Clipping:
    """With nothing compressed, clipping sees the mean gradient, as it does under DDP.

    There a norm that is not finite also shows on every rank, and trainers skip that step. Here
    the others would wait for this rank, so it passes the step as soon as it sees such a norm.
    """

    def __init__(
        self,
        worker: Worker,
        replicas: Replicas,
        announcer: Announcer,
        pass_step: Callable[[], bool],
    ) -> None:
        """`pass_step` is a method, and tells whether it could."""
        self.worker = worker
        self.replicas = replicas
        self._announcer = announcer
        self._pass_step = weakref.WeakMethod(pass_step)
        self._passed: RemovableHandle | None = None
        _intercept()
        _open[id(self)] = self

    def average(self, parameters: list[torch.Tensor]) -> None:
        if parameters:
            self._announcer.announce()
            average_gradients(self.worker, parameters)

    def take_pass(self) -> bool:
        """Whether the step of the present gradients has been passed."""
        passed, self._passed = self._passed, None
        if passed is not None:
            passed.remove()
        return passed is not None

    def pass_if_spoiled(self) -> None:
        trained = (p for p in self.replicas.parameters if p.requires_grad)
        bad = next((p for p in trained if not _is_finite(p.grad)), None)
        pass_step = self._pass_step()
        if bad is None or pass_step is None or self._passed or self.worker.world_size == 1:
            return
        if not pass_step():
            return

        def forget_if_reset(_: torch.Tensor) -> None:
            if _is_finite(bad.grad):
                self.take_pass()

        self._passed = bad.register_hook(forget_if_reset)


def _is_finite(gradient: torch.Tensor | None) -> bool:
    return gradient is None or all_finite([gradient])


def _of_this_thread() -> list[Clipping]:
    """Reading a `.grad` that another rank's thread is freeing would abort the process."""
    found = (reference() for reference in _open.valuerefs())
    live = [each for each in found if each is not None and not each.worker.closed]
    own = (None, threading.get_ident())
    return [each for each in live if len(live) == 1 or each.replicas.stepped_in in own]


def _average_for_clipping(parameters: list[torch.Tensor]) -> list[torch.Tensor]:
    for each in _of_this_thread():
        ours = [p for p in parameters if each.replicas.find(p) is not None]
        _thread.involved += [each] * bool(ours)
        if each.worker.exact:
            each.average(ours)
    return parameters


def _identity(tensor: torch.Tensor) -> int:
    """The same for a gradient that has been detached."""
    has_memory = tensor.layout is torch.strided and tensor.numel() and not is_sliced(tensor)
    return tensor.data_ptr() if has_memory else id(tensor)


def _average_for_norm(tensors: list[torch.Tensor]) -> list[torch.Tensor]:
    """A list of all the gradients that this rank has stands for those of all parameters."""
    _thread.gained = []
    for each in _of_this_thread():
        parameters = each.replicas.parameters
        owner_of = {_identity(p.grad): p for p in parameters if p.grad is not None}
        owners = [owner_of.get(_identity(tensor)) for tensor in tensors]
        listed = {id(p) for p in owners if p is not None}
        _thread.involved += [each] * bool(listed)
        if not (listed and each.worker.exact):
            continue
        whole = len(listed) == len(owner_of)
        lacking = [p for p in parameters if whole and p.grad is None]
        each.average([p for p in parameters if whole or id(p) in listed])
        gained = [p for p in lacking if p.grad is not None]
        _thread.gained += map(weakref.ref, gained)
        kept = [t if p is None else p.grad for t, p in zip(tensors, owners, strict=True)]
        tensors = [t for t in kept + [p.grad for p in gained] if t is not None]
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
            norm = function(listed or given, *more, **named)  # torch warns of an empty generator.
            if _thread.involved and norm is not None and not norm.isfinite():
                for each in _thread.involved:
                    each.pass_if_spoiled()
            return norm
        finally:
            _thread.clipping, _thread.involved = False, []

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
