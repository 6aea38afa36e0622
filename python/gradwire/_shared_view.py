"""Shows a model the job's weights while it is evaluated or saved, and notices the saves."""

import contextlib
import threading
import warnings
import weakref
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch.nn.modules import module as every_module
from torch.utils.hooks import RemovableHandle

from gradwire import _core
from gradwire._replicas import Replicas, copy_floats, from_view, real


@contextlib.contextmanager
def _outside_autograd() -> Iterator[None]:
    with torch.inference_mode(False), torch.no_grad(), torch._C._DisableFuncTorch():
        yield


class SharedView:
    """With local steps each rank trains weights of its own, which nobody wants to test or keep.

    So the job's are swapped in by `eval()`, by a forward pass without gradients between steps, by
    `state_dict()` and by pickling. The next pass that trains swaps them out, with no bit changed.
    """

    def __init__(
        self,
        model: torch.nn.Module,
        worker: _core.Worker,
        replicas: Replicas,
        stepped: set[int] | None,
    ) -> None:
        """Only the positions in `stepped` can differ from the job's weights. With None, none do."""
        self._model = model
        self._worker = worker
        self.replicas = replicas
        self._swaps = stepped is not None
        self._stepped = set() if stepped is None else stepped
        self._swapped: dict[int, tuple[torch.Tensor, torch.Tensor]] | None = None  # Own, shown.
        self._paused = False
        self._in_step = False  # A forward pass has been made for the next step.
        self._trains_in_eval_mode = not model.training
        self._sees_forward = False  # Of the model itself, which torch.compile can hide.
        saves = {"state_dict": SharedView._save, "__getstate__": SharedView._copy}
        if self._swaps:
            others = {"train": SharedView._train, "_apply": SharedView._convert}
            _watcher.add(self)
        else:  # A model that has been loaded is as much the trainer's last word as a saved one.
            others = {"load_state_dict": SharedView._load}
        self._overrides = [_Override(self, model, *each) for each in others.items()] + [
            _Override(self, module, *each)
            for module in (model.modules() if self._swaps else [model])
            for each in saves.items()
        ]

    def remove(self) -> None:
        for override in self._overrides:
            override.remove()
        self._overrides = []
        _watcher.discard(self)

    def __del__(self) -> None:
        self.remove()

    def show(self, every: bool = False) -> None:
        """With `every`, any trainable parameter may differ, as after loading a state."""
        if every:
            self._stepped.update(
                i for i, p in enumerate(self.replicas.parameters) if p.requires_grad
            )
        if self._swapped is not None or self._paused or not self._swaps:
            return
        if self.replicas.converted():
            return
        with self._pausing(), _outside_autograd():
            with self.replicas.visiting():
                views = self._worker.shared_weights()
            self._swapped = {}
            for i in self._stepped:
                if (view := views[i]) is not None:
                    home, shown = self.replicas.homes[i], from_view(view, [-1])
                    self._swapped[i] = home.clone(), shown
                    copy_floats(shown, home)

    def hide(self) -> None:
        if self._swapped is None or self._paused:
            return
        swapped, self._swapped = self._swapped, None
        with self._pausing(), _outside_autograd():
            self.replicas.call_back_unchanged()
            edits = []
            for i, (own, shown) in swapped.items():
                home = self.replicas.homes[i]
                if not (torch.equal(real(home).flatten(), shown.to(real(home))) or home.equal(own)):
                    edits.append((home, home.clone()))
                home.copy_(own)
            if not edits and not swapped.keys() & self.replicas.away():
                return
            # The trainer has edited the job's weights, so it goes on from those.
            try:
                self.replicas.widen_writes()
                self.replicas.stage()
                self._worker.take_shared_weights()
                self.replicas.publish()
            finally:
                for home, edited in edits:
                    home.copy_(edited)

    @contextlib.contextmanager
    def hidden(self, ends_step: bool = False) -> Iterator[None]:
        """For a call that needs this rank's own weights."""
        shown = self._swapped is not None and not self._paused
        self.hide()
        with self._pausing():
            yield
        if ends_step:
            if self._in_step:
                self._trains_in_eval_mode = not self._model.training
            else:
                self._sees_forward = False
            self._in_step = False
        elif shown:
            self.show()

    def before_forward(self, module: torch.nn.Module) -> None:
        if self._paused:
            return None
        if not (self._model.training or self._trains_in_eval_mode):
            if not torch.is_grad_enabled() or self._swapped is not None:
                return self.show()
        elif not torch.is_grad_enabled():
            # Reentrant activation checkpointing turns off both kinds of gradient, and trains.
            checkpointed = not (
                torch._C._is_fwd_grad_enabled() or torch.is_inference_mode_enabled()
            )
            if not checkpointed:
                return None if self._in_step else self.show()
        if not self._in_step:
            self._sees_forward = module is self._model
        self._in_step = True
        return self.hide()

    def show_between_steps(self) -> None:
        if not self._in_step:
            self.show()

    @contextlib.contextmanager
    def _pausing(self) -> Iterator[None]:
        was, self._paused = self._paused, True
        try:
            yield
        finally:
            self._paused = was

    def _train(self, call: Callable[..., Any], *arguments: Any, **named: Any) -> Any:
        if arguments[0] if arguments else named.get("mode", True):
            # Where it can, that waits for the forward pass: a state_dict() may yet be written out.
            if not self._sees_forward:
                self.hide()
        elif not self._trains_in_eval_mode:
            self.show()
        return call(*arguments, **named)

    def _convert(self, call: Callable[..., Any], *arguments: Any, **named: Any) -> Any:
        self.show_between_steps()
        return call(*arguments, **named)

    def _load(self, call: Callable[..., Any], *arguments: Any, **named: Any) -> Any:
        self._worker.note_saved()
        return call(*arguments, **named)

    def _save(self, call: Callable[..., Any], *arguments: Any, **named: Any) -> Any:
        if self._paused:
            return call(*arguments, **named)
        # A backward pass may be yet to come, which needs the weights of its forward pass.
        only_meanwhile = self._in_step and self._swapped is None and not named.get("keep_vars")
        self.show()
        self._worker.note_saved()
        with self._pausing():
            state = call(*arguments, **named)
        if only_meanwhile:
            homes = (self.replicas.homes[i] for i in self._swapped or ())
            copies = {(home.data_ptr(), home.shape): home for home in homes}
            clones: dict[Any, torch.Tensor] = {}
            for name, value in state.items():
                dense = isinstance(value, torch.Tensor) and value.layout is torch.strided
                if dense and (key := (value.data_ptr(), value.shape)) in copies:
                    state[name] = clones[key] = clones[key] if key in clones else value.clone()
            self.hide()
        return state

    def _copy(self, call: Callable[[], Any]) -> Any:
        if not self._paused:
            self.show()
            self._worker.note_saved()
        state = call()
        if not isinstance(state, dict):
            return state
        return {key: value for key, value in state.items() if not isinstance(value, _Override)}


class _Override:
    """Takes the place of one module's method. Unlike a hook, it stays out of its copies."""

    def __init__(
        self, view: SharedView, module: torch.nn.Module, name: str, around: Callable[..., Any]
    ) -> None:
        self._view = weakref.ref(view)
        self._module = module
        self._name = name
        self._around = around
        self._replaced = vars(module).get(name)
        self.__wrapped__ = getattr(module, name)
        vars(module)[name] = self

    def __call__(self, *arguments: Any, **named: Any) -> Any:
        if (view := self._view()) is None:
            return self.__wrapped__(*arguments, **named)
        return self._around(view, self.__wrapped__, *arguments, **named)

    def __reduce__(self) -> tuple[Any, ...]:
        return getattr, (self._module, self._name)

    def remove(self) -> None:
        self._view = lambda: None  # type: ignore[assignment]
        attributes = vars(self._module)
        if attributes.get(self._name) is self:
            del attributes[self._name]
            if self._replaced is not None:
                attributes[self._name] = self._replaced


class _Watcher:
    """One hook on all modules. A hook on the model's own would keep TorchScript from compiling it,
    and would miss a model whose parameters gradwire was given in a container."""

    def __init__(self) -> None:
        self._lock = threading.RLock()
        self._views: dict[int, weakref.ref[SharedView]] = {}
        self._by_module: dict[int, tuple[weakref.ref[Any], list[weakref.ref[SharedView]]]] = {}
        self._hooks: list[RemovableHandle] = []

    def add(self, view: SharedView) -> None:
        warnings.filterwarnings("ignore", r"Using `torch.compile\(module\)` when there are global")
        with self._lock:
            self._views = {**self._views, id(view): weakref.ref(view)}
            self._by_module = {}
            self._hooks = self._hooks or [
                every_module.register_module_forward_pre_hook(_before_forward),
                every_module.register_module_parameter_registration_hook(_before_registration),
            ]

    def discard(self, view: SharedView) -> None:
        with self._lock:
            self._views = {key: each for key, each in self._views.items() if key != id(view)}
            self._by_module = {}
            while self._hooks and not self._views:
                self._hooks.pop().remove()

    def views_with(self, parameter: torch.Tensor) -> list[SharedView]:
        views = (reference() for reference in self._views.values())
        return [view for view in views if view and view.replicas.find(parameter) is not None]

    def views_of(self, module: torch.nn.Module) -> list[weakref.ref[SharedView]]:
        known, key = self._by_module, id(module)
        if key not in known:
            parameters = list(module.parameters())
            known[key] = (
                weakref.ref(module, lambda _: known.pop(key, None)),
                [
                    reference
                    for reference in self._views.values()
                    if (view := reference()) is not None
                    and any(view.replicas.find(each) is not None for each in parameters)
                ],
            )
        return known[key][1]


_watcher = _Watcher()


def _before_forward(module: torch.nn.Module, _: object) -> None:
    if torch.compiler.is_compiling() or torch._C._get_tracing_state():
        return
    for reference in _watcher.views_of(module):
        if (view := reference()) is not None:
            view.before_forward(module)


def _before_registration(module: torch.nn.Module, name: str, parameter: torch.Tensor) -> None:
    """Pruning and parametrizing start so, and must find the same weights on every rank."""
    for view in _watcher.views_with(parameter):
        view.show_between_steps()
