"""What gradwire's optimizers have in common: standing in for the trainer's own."""

import contextlib
import functools
import itertools
import sys
import threading
import traceback
import weakref
from collections.abc import Callable, Iterator
from types import SimpleNamespace
from typing import Any

import torch
from torch.optim.optimizer import register_optimizer_step_pre_hook

from gradwire._combined import Combined
from gradwire._local_step import Closure, LocalStep
from gradwire._replicas import Replicas
from gradwire.errors import InvalidArgumentError, MismatchError

_RANK_KEY = "gradwire.rank"
_wrappers: "weakref.WeakValueDictionary[int, Wrapper]" = weakref.WeakValueDictionary()


class _Shared:
    """An attribute that is the wrapped optimizer's, even after that has replaced it."""

    def __set_name__(self, owner: type, name: str) -> None:
        self._name = name

    def __get__(self, instance: "_StandIn | None", owner: type) -> Any:
        return self if instance is None else getattr(instance._wrapped, self._name)

    def __set__(self, instance: "_StandIn", value: Any) -> None:
        setattr(instance._wrapped, self._name, value)


class _StandIn(torch.optim.Optimizer):
    # Makes GradScaler call step() after an overflow too. The other ranks are waiting for it.
    _step_supports_amp_scaling = True

    param_groups: Any = _Shared()
    state: Any = _Shared()
    defaults: Any = _Shared()

    def _stand_in_for(self, optimizer: torch.optim.Optimizer) -> None:
        # The base class sets up its hooks, and its groups are thrown away.
        self._wrapped: Any = SimpleNamespace()
        torch.optim.Optimizer.__init__(self, [{"params": []}], {})
        self._wrapped = optimizer

    def _scale(self) -> float | None:
        """What GradScaler wants the gradients multiplied by, or None after their overflow."""
        if vars(self).get("found_inf", False):
            return None
        return 1 / float(vars(self).get("grad_scale") or 1)


class _WithinAccelerate(_StandIn):
    """Sits inside an optimizer that Accelerate has prepared, which decides when to step."""

    def __init__(self, owner: "Wrapper") -> None:
        self._owner = owner
        self._stand_in_for(owner._wrapped)

    def step(self, closure: Closure | None = None) -> Any:
        return self._owner._step_now(closure, self._scale())

    def zero_grad(self, set_to_none: bool = True) -> None:
        self._wrapped.zero_grad(set_to_none)

    def state_dict(self) -> dict[str, Any]:
        return self._owner.state_dict()

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self._owner.load_state_dict(state_dict)

    def __getattr__(self, name: str) -> Any:
        if name not in ("train", "eval"):
            raise AttributeError(name)
        return getattr(self._owner, name)


def _is_prepared(optimizer: torch.optim.Optimizer) -> bool:
    accelerate = sys.modules.get("accelerate.optimizer")
    return accelerate is not None and isinstance(optimizer, accelerate.AcceleratedOptimizer)


def _is_as_torchs(state: dict[str, Any]) -> bool:
    """An optimizer that wraps another may lay its state out as it likes."""
    return "state" in state and "param_groups" in state


def within_first_group(state: dict[str, Any], key: str, entry: Any) -> dict[str, Any]:
    """There torch.distributed.checkpoint keeps an entry, and looks into it for sliced tensors."""
    first, *others = state["param_groups"]
    return {**state, "param_groups": [{**first, key: entry}, *others]}


def out_of_first_group(state: dict[str, Any], key: str) -> dict[str, Any]:
    if not _is_as_torchs(state) or key not in state["param_groups"][0]:
        return state
    first, *others = state["param_groups"]
    rest = {name: value for name, value in first.items() if name != key}
    return {**state, "param_groups": [rest, *others], key: first[key]}


def innermost(optimizer: Any, model: torch.nn.Module) -> torch.optim.Optimizer:
    """Checks the arguments of a wrapper, and returns the optimizer that does the arithmetic."""
    if isinstance(optimizer, list | tuple) and optimizer:
        several = [innermost(each, model) for each in optimizer]
        if any(_is_prepared(each) for each in optimizer):
            raise InvalidArgumentError(
                "give gradwire the optimizers themselves, and then prepare the one that it returns"
            )
        return several[0] if len(several) == 1 else Combined(several)
    if not isinstance(optimizer, torch.optim.Optimizer) or not isinstance(model, torch.nn.Module):
        raise TypeError(
            "gradwire.Optimizer takes a torch optimizer and then the model, not "
            f"{type(optimizer).__name__} and {type(model).__name__}"
        )
    inner: torch.optim.Optimizer = (
        vars(optimizer)["optimizer"] if _is_prepared(optimizer) else optimizer
    )
    if isinstance(inner, Wrapper):
        raise InvalidArgumentError(
            "the optimizer is already gradwire's. Give the one that it wraps"
        )
    return inner._wrapped if isinstance(inner, _WithinAccelerate) else inner


class Wrapper(_StandIn):
    _replicas: Replicas
    _step: LocalStep
    _prepared: Any = None  # Accelerate's wrapper, if the trainer's optimizer came in one.
    _stepping = False
    _bypass_remedy = (
        "Step the optimizer that gradwire returned. If there are several, give it a list of those "
        "that step together, or give each one to gradwire with a module of its own"
    )
    _own_method: contextlib.ExitStack | None = None  # While one of the wrapped optimizer's runs.

    @property
    def closed(self) -> bool:
        raise NotImplementedError

    @property
    def rank(self) -> int:
        raise NotImplementedError

    def _wrap(self, optimizer: torch.optim.Optimizer) -> None:
        self._stand_in_for(optimizer)
        for group in self.param_groups:
            self._replicas.positions(group)

    def _take_over(self, given: Any) -> None:
        """From now on every step of the model's parameters is this optimizer's."""
        if _is_prepared(given):
            self._prepared = given
            # Unlike an assignment, this also rebinds the step() that it keeps for GradScaler.
            given.__setstate__({"optimizer": _WithinAccelerate(self)})
        _watch_steps()
        _wrappers[id(self)] = self

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        """Adds parameters that the model already had when this optimizer was created."""
        if isinstance(self._wrapped, SimpleNamespace):
            return
        self._wrapped.add_param_group(param_group)
        try:
            self._replicas.positions(param_group)
        except InvalidArgumentError:
            self.param_groups.pop()
            raise

    def zero_grad(self, set_to_none: bool = True) -> None:
        optimizer = self._prepared or self._wrapped
        optimizer.zero_grad() if set_to_none else optimizer.zero_grad(set_to_none=False)

    def step(self, closure: Closure | None = None) -> Any:
        """Takes a step, and exchanges it with the other ranks if that is due."""
        if self._prepared is not None:
            return self._prepared.step(closure)
        return self._step_now(closure, self._scale())

    def __getattr__(self, name: str) -> Any:
        """The wrapped optimizer's own attributes, such as a schedule-free one's `eval()`."""
        if name.startswith("_") or name in ("found_inf", "grad_scale"):
            raise AttributeError(f"{type(self).__name__!r} object has no attribute {name!r}")
        value = getattr(self._wrapped, name)
        if getattr(value, "__self__", None) is not self._wrapped:
            return value
        return functools.update_wrapper(functools.partial(self._call_own, value), value)

    def __getstate__(self) -> dict[str, Any]:
        name = type(self).__name__
        raise TypeError(f"gradwire.{name} holds connections. Save its state_dict() instead")

    def _own_weights(self, ends_step: bool = False) -> contextlib.AbstractContextManager[None]:
        """Meanwhile the model has the weights that this rank trains."""
        return contextlib.nullcontext()

    def _check_open(self) -> None:
        if self.closed:
            raise InvalidArgumentError("the optimizer is closed")

    @contextlib.contextmanager
    def _taking_step(self) -> Iterator[None]:
        self._check_open()
        # A scheduler that was made for the wrapped optimizer looks for this.
        self._wrapped._opt_called = True
        self._replicas.stepped_in = threading.get_ident()
        with self._own_weights(ends_step=True):
            self._stepping = True
            try:
                yield
            finally:
                self._stepping = False

    def _step_now(self, closure: Closure | None, scale: float | None) -> Any:
        if self._is_asked_for_state():
            return self._make_state()
        loss = None
        if closure is not None:
            with torch.enable_grad():
                loss = closure()
        self._take_step(scale, closure, loss)
        return loss

    def _take_step(self, scale: float | None, closure: Closure | None, loss: Any) -> None:
        with self._taking_step():
            self._step.take(scale, closure, loss)

    def _is_asked_for_state(self) -> bool:
        """torch.distributed.checkpoint steps an optimizer that has no state, at a rate of 0."""
        if any(group.get("lr") for group in self.param_groups):
            return False
        callers = itertools.islice(traceback.walk_stack(sys._getframe()), 16)
        return any(frame.f_code.co_name == "_init_optim_state" for frame, _ in callers)

    def _make_state(self) -> None:
        if not self._replicas.stepped_here:
            return
        self._stepping = True
        try:
            with self._replicas.lent_to(self._wrapped):
                self._wrapped.step()
        finally:
            self._stepping = False

    def _call_own(self, method: Callable[..., Any], /, *arguments: Any, **named: Any) -> Any:
        if "step" in method.__name__:  # Such as the halves of a sharpness-aware step.
            with contextlib.ExitStack() as self._own_method:
                try:
                    return method(*arguments, **named)
                finally:
                    self._own_method = None
        with self._own_weights():
            self._replicas.widen_writes()
            with self._replicas.lent_to(self._wrapped):
                result = method(*arguments, **named)
            self._replicas.publish_masters()
        return result

    def _before_other_step(self, optimizer: torch.optim.Optimizer) -> None:
        if self._stepping or self.closed:
            return
        parameters = (p for group in optimizer.param_groups for p in group["params"])
        found = (self._replicas.find(p) for p in parameters if p.grad is not None)
        if (position := next((i for i in found if i is not None), None)) is None:
            return
        if self._own_method is not None and self._replicas.stepped_here:
            self._own_method.enter_context(self._taking_step())
            if not self._own_method.enter_context(self._step.around(1)):
                optimizer.zero_grad(set_to_none=True)  # So that the step does nothing.
            return
        raise InvalidArgumentError(
            f"a plain {type(optimizer).__name__} is about to step "
            f"{self._replicas.names[position]!r} from this rank's gradient alone. "
            f"{self._bypass_remedy}"
        )

    def _for_rank(self, state: dict[str, Any]) -> dict[str, Any]:
        """Adds the way to `state` that torch.distributed.checkpoint keeps.

        That drops unknown entries, and stores one rank's copy of whatever has the same key on all.
        It leaves a parameter group's entries alone, and does not look into a tuple.
        """
        if not _is_as_torchs(state):
            return state
        whole = {key: value for key, value in state.items() if key != "param_groups"}
        whole["state"] = dict(state["state"])
        return within_first_group(state, f"{_RANK_KEY}{self.rank}", (whole,))

    def _of_rank(self, state: dict[str, Any], key: str) -> dict[str, Any]:
        """Undoes `_for_rank`, and checks that the groups fit. Our own entry is under `key`."""
        if not _is_as_torchs(state):
            return state
        groups = state["param_groups"]
        sizes = [len(group["params"]) for group in self.param_groups]
        if sizes != (saved_sizes := [len(group["params"]) for group in groups]):
            raise MismatchError(
                f"the saved state has parameter groups of sizes {saved_sizes}, but this optimizer "
                f"has {sizes}. Build it as the one that saved the state was built"
            )
        first = {k: v for k, v in groups[0].items() if not k.startswith(_RANK_KEY)}
        state = {**state, "param_groups": [first, *groups[1:]]}
        others = (value for k, value in groups[0].items() if k not in first)
        (whole,) = groups[0].get(f"{_RANK_KEY}{self.rank}") or next(others, (None,))
        if whole is None or state.get(key) is whole.get(key):
            return state
        numbers = itertools.count()
        return {
            **whole,
            "param_groups": [
                {**group, "params": list(itertools.islice(numbers, len(group["params"])))}
                for group in state["param_groups"]
            ],
        }


@functools.cache
def _watch_steps() -> None:
    """A step that bypasses gradwire would pass for an edit, and each rank would train alone."""

    def each_wrapper(optimizer: torch.optim.Optimizer) -> list[Wrapper]:
        references = [] if isinstance(optimizer, _StandIn) else _wrappers.valuerefs()
        return [wrapper for reference in references if (wrapper := reference()) is not None]

    def before(optimizer: torch.optim.Optimizer, *_: Any) -> None:
        if not torch.compiler.is_compiling():
            for wrapper in each_wrapper(optimizer):
                wrapper._before_other_step(optimizer)

    register_optimizer_step_pre_hook(before)
