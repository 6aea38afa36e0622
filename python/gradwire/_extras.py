"""What a trainer has besides its parameters: buffers, tied names and the optimizer's state."""

import copy
from collections.abc import Mapping, Sequence
from typing import Any

import torch

from gradwire import _plain_state
from gradwire._replicas import Replicas, is_trainable
from gradwire.errors import InvalidArgumentError, MismatchError

PackedBuffer = tuple[str, str, Sequence[int], bytes]
# Buffers, aliases, the names of complex parameters, and the optimizer's state.
Packed = tuple[Sequence[PackedBuffer], Mapping[str, str], Sequence[str], bytes]

# As safetensors names them.
_TYPES = {
    torch.float32: "F32",
    torch.float64: "F64",
    torch.int64: "I64",
    torch.int32: "I32",
    torch.int16: "I16",
    torch.int8: "I8",
    torch.uint64: "U64",
    torch.uint32: "U32",
    torch.uint16: "U16",
    torch.uint8: "U8",
    torch.bool: "BOOL",
    torch.complex64: "C64",
}


def _pack(name: str, buffer: torch.Tensor) -> PackedBuffer:
    narrow = buffer.is_floating_point() and buffer.element_size() < 4
    wide = buffer.detach().to("cpu", torch.float32 if narrow else buffer.dtype)
    if wide.dtype not in _TYPES or wide.layout is not torch.strided:
        raise InvalidArgumentError(
            f"the buffer {name!r} is {buffer.dtype} and {buffer.layout}, which gradwire cannot "
            "share. Register it with persistent=False, or set share_buffers to False"
        )
    data = bytearray(wide.nbytes)
    if data:
        torch.frombuffer(data, dtype=wide.dtype).view(wide.shape).copy_(wide)
    return name, _TYPES[wide.dtype], list(wide.shape), bytes(data)


class Buffers:
    """A model's buffers and tied names, as the worker library reads and writes them."""

    def __init__(self, model: torch.nn.Module, replicas: Replicas, share_buffers: bool) -> None:
        self._model = model
        self._replicas = replicas
        self._share_buffers = share_buffers

    def buffers(self) -> dict[str, torch.Tensor]:
        return self._survey()[0]

    def restore_buffers(self, saved: dict[str, torch.Tensor]) -> None:
        for name, buffer in self.buffers().items():
            # One that is not to change keeps its version, since a graph may still refer to it.
            if name in saved and not torch.equal(buffer, value := saved[name].to(buffer)):
                buffer.detach().copy_(value)

    def check_buffers(self, saved: dict[str, torch.Tensor]) -> None:
        for name, buffer in self.buffers().items():
            if name in saved and saved[name].shape != buffer.shape:
                raise MismatchError(
                    f"the buffer {name!r} has shape {list(saved[name].shape)} in the saved state "
                    f"but {list(buffer.shape)} in this model"
                )

    def read(self, whole: bool) -> Packed:
        buffers, aliases = self._survey()
        named = zip(self._replicas.names, self._replicas.homes, strict=True)
        pairs = [name for name, home in named if home.is_complex()]
        return [_pack(*each) for each in buffers.items()], aliases, pairs, b""

    def write(self, extras: Packed, whole: bool) -> None:
        dtypes = {name: dtype for dtype, name in _TYPES.items()}
        self.restore_buffers(
            {
                name: torch.frombuffer(bytearray(data), dtype=dtypes[kind]).view(shape)
                for name, kind, shape, data in extras[0]
                if data
            }
        )

    def _survey(self) -> tuple[dict[str, torch.Tensor], dict[str, str]]:
        """The persistent buffers, which a module may have replaced, and the aliases.

        Frozen parameters of a type that cannot be trained count as buffers.
        """
        first_names: dict[int, str] = {}
        aliases = {}

        def is_new(name: str, tensor: torch.Tensor) -> bool:
            if (first := first_names.setdefault(id(tensor), name)) != name:
                aliases[name] = first
            return first == name

        shared = {id(parameter) for parameter in self._replicas.parameters}
        for name, parameter in self._model.named_parameters(remove_duplicate=False):
            if id(parameter) in shared:
                is_new(name, parameter)
        buffers: dict[str, torch.Tensor] = {}
        if self._share_buffers and self._replicas.with_frozen:
            for name, parameter in self._model.named_parameters(remove_duplicate=False):
                if not is_trainable(parameter) and is_new(name, parameter):
                    buffers[name] = parameter
        modules = self._model.named_modules(remove_duplicate=False) if self._share_buffers else []
        for prefix, module in modules:
            for name, buffer in module.named_buffers(prefix, recurse=False, remove_duplicate=False):
                persistent = name.rpartition(".")[2] not in module._non_persistent_buffers_set
                if persistent and is_new(name, buffer):
                    buffers[name] = buffer
        return buffers, aliases


class Extras(Buffers):
    """With `whole`, they include the optimizer's state."""

    replacements = 0  # How often they have been written whole.

    def __init__(
        self,
        model: torch.nn.Module,
        optimizer: torch.optim.Optimizer,
        replicas: Replicas,
        share_buffers: bool,
    ) -> None:
        super().__init__(model, replicas, share_buffers)
        self._optimizer = optimizer

    def read(self, whole: bool) -> Packed:
        buffers, aliases, pairs, _ = super().read(whole)
        state = b""
        if whole:
            self._replicas.stage()
            if self._optimizer.state:
                state = _plain_state.dumps(self.optimizer_state())
        return buffers, aliases, pairs, state

    def write(self, extras: Packed, whole: bool) -> None:
        super().write(extras, whole)
        if not whole:
            return
        state = extras[3]
        self.replacements += 1
        self._replicas.publish()
        if state:
            self._load_all_but_rates(_plain_state.loads(state))
        else:
            self._optimizer.state.clear()

    def optimizer_state(self) -> dict[str, Any]:
        with self._replicas.lent_to(self._optimizer):
            return self._optimizer.state_dict()

    def load_optimizer_state(self, state: dict[str, Any]) -> None:
        with self._replicas.lent_to(self._optimizer):
            self._optimizer.load_state_dict(state)

    def load_only_rates(self, state: dict[str, Any]) -> None:
        kept = copy.deepcopy(self.optimizer_state())
        self.load_optimizer_state(state)
        self._load_all_but_rates(kept)

    def _load_all_but_rates(self, state: dict[str, Any]) -> None:
        """Our scheduler expects its own. Not every optimizer saves its groups as torch's do."""
        rates: list[dict[str, Any]] = [
            {key: group[key] for key in ("lr", "initial_lr") if key in group}
            for group in self._optimizer.param_groups
        ]
        self.load_optimizer_state(state)
        for group, own in zip(self._optimizer.param_groups, rates, strict=True):
            group.update(own)
