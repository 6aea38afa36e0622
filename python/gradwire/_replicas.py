"""A model's parameters as the float32 arrays that the worker library reads and writes."""

import contextlib
import itertools
import math
from collections.abc import Iterator
from typing import Any, cast

import torch
from torch.utils.dlpack import to_dlpack

from gradwire import _core
from gradwire._devices import CPU, choose_device
from gradwire.errors import InvalidArgumentError

_NARROW = (torch.float16, torch.bfloat16)
_TRAINABLE = (*_NARROW, torch.float32, torch.float64, torch.complex64, torch.complex128)


def _is_plain(tensor: torch.Tensor) -> bool:
    return (
        tensor.dtype is torch.float32
        and tensor.is_cpu
        and not tensor.is_sparse
        and tensor.is_contiguous()
    )


def is_sliced(tensor: torch.Tensor) -> bool:
    """Whether it is a DTensor, as under FSDP. To import that class would slow every start."""
    return hasattr(tensor, "_local_tensor")


def own_range(tensor: Any) -> range:
    """The elements of a tensor that this rank holds, in row-major order."""
    for dimension, placement in enumerate(tensor.placements if is_sliced(tensor) else ()):
        if placement.is_shard():
            mesh = tensor.device_mesh
            rows = -(-len(tensor) // mesh.size(dimension))
            first = min(rows * mesh.get_local_rank(dimension), len(tensor))
            start = first * math.prod(tensor.shape[1:])
            return range(start, start + tensor._local_tensor.numel())
    return range(tensor.numel())


def local(tensor: Any) -> torch.Tensor:
    """Those elements, as a flat view."""
    own: torch.Tensor = tensor._local_tensor if is_sliced(tensor) else tensor
    return own.detach().view(-1)


def real(tensor: torch.Tensor) -> torch.Tensor:
    """A complex tensor as pairs of real numbers, in a last dimension. Any other as it is."""
    return torch.view_as_real(tensor.resolve_conj()) if tensor.is_complex() else tensor


def plain(tensor: torch.Tensor, device: torch.device = CPU) -> torch.Tensor:
    """The tensor as contiguous float32 on `device`: a view if it already is, else a copy."""
    whole = cast(Any, tensor).full_tensor() if is_sliced(tensor) else tensor
    return real(whole.detach().to_dense()).to(device, torch.float32).contiguous()


def stacked(scalars: list[torch.Tensor]) -> torch.Tensor:
    """In one tensor, so that reading them all waits for their device only once."""
    device = scalars[0].device
    return torch.stack([each if each.device == device else each.to(device) for each in scalars])


def as_array(tensor: torch.Tensor, device: torch.device | None = None) -> Any:
    """For a worker on the host, or else on `device`, where it also takes floats of 16 bits."""
    if device is not None and tensor.dtype in _NARROW:
        return to_dlpack(tensor.to_dense().contiguous())
    return to_dlpack(
        tensor if device is None and _is_plain(tensor) else plain(tensor, device or CPU)
    )


def from_view(view: memoryview, shape: torch.Size | list[int]) -> torch.Tensor:
    """A tensor over the worker library's own memory."""
    return torch.frombuffer(view, dtype=torch.float32).view(shape)


def copy_floats(floats: torch.Tensor, into: torch.Tensor) -> torch.Tensor:
    """Fills a tensor of any trainable type from what `plain` makes of such a one."""
    if is_sliced(into) and not is_sliced(floats):
        own = own_range(into)
        local(into).copy_(floats.view(-1)[own.start : own.stop])
    else:
        real(into).copy_(floats.view(real(into).shape))
    return into


def is_trainable(parameter: torch.Tensor) -> bool:
    """By its type. Others, such as quantized weights, are shared as buffers are."""
    return parameter.dtype in _TRAINABLE


def check_trainable(name: str, parameter: torch.Tensor) -> None:
    if torch.nn.parameter.is_lazy(parameter) or parameter.is_meta:
        raise InvalidArgumentError(
            f"{name!r} has no values yet. Materialize the model, or run a lazy one once, "
            "before creating the optimizer"
        )
    if not is_trainable(parameter):
        raise InvalidArgumentError(
            f"{name!r} is {parameter.dtype}, which gradwire cannot train. Convert it to a float "
            "of 16 bits or more, or freeze it"
        )


def _rebind(parameter: torch.Tensor, data: torch.Tensor, gradient: torch.Tensor | None) -> None:
    parameter.grad = None
    parameter.data = data
    parameter.grad = gradient


class Replicas:
    """Keeps three forms of each parameter equal. They usually are one piece of memory.

    The model's parameter lives in its *home*. Its *master* is at least float32, since a narrower
    float would round small steps away. The worker library has the *replica*, which is float32 and
    contiguous, and on the CPU unless the worker compresses on `device`.
    """

    stepped_in: int | None = None  # The thread that took the last step.

    def __init__(
        self,
        model: torch.nn.Module,
        stepped_here: bool,
        with_frozen: bool,
        options: _core.Options | None = None,
    ) -> None:
        """With `stepped_here`, an optimizer needs the masters, so they stay on their devices.

        `options` are those of a worker that can use a GPU, and get the choice.
        """
        every = dict(model.named_parameters())
        named = {
            name: p
            for name, p in every.items()
            if p.requires_grad or (with_frozen and is_trainable(p))
        }
        for name, parameter in named.items():
            check_trainable(name, parameter)
        self.stepped_here = stepped_here
        self.with_frozen = with_frozen
        self.names = list(named)
        self.parameters: list[torch.Tensor] = list(named.values())
        self.homes = [parameter.data for parameter in self.parameters]
        self.device = choose_device(options, self.parameters) if options else None
        self._position = {id(parameter): i for i, parameter in enumerate(self.parameters)}
        self._left_out = {id(p) for p in every.values()} - self._position.keys()
        self._lent = False
        self._allocate(self.device or CPU)

    def _allocate(self, place: torch.device) -> None:
        self._narrow = [i for i, home in enumerate(self.homes) if home.dtype in _NARROW]
        self.masters = list(self.homes)
        for i in self._narrow:
            home = self.homes[i]
            self.masters[i] = home.float() if self.stepped_here else plain(home, place)
        self.tensors = [plain(master, place) for master in self.masters]
        self._remote = [
            i
            for i, master in enumerate(self.masters)
            if master.data_ptr() != self.tensors[i].data_ptr()
        ]

    @property
    def shapes(self) -> dict[str, torch.Size]:
        """Of the replicas."""
        return {name: each.shape for name, each in zip(self.names, self.tensors, strict=True)}

    @property
    def frozen(self) -> set[str]:
        return {n for n, p in zip(self.names, self.parameters, strict=True) if not p.requires_grad}

    def arrays_of(self, tensors: dict[int, torch.Tensor], on_host: bool = False) -> list[Any]:
        """What the worker is to get for tensors that are like the parameters at these positions."""
        return [as_array(each, None if on_host else self.device) for each in tensors.values()]

    def find(self, parameter: torch.Tensor) -> int | None:
        return self._position.get(id(parameter))

    def positions(self, group: dict[str, Any]) -> list[int]:
        try:
            return [
                self._position[id(parameter)]
                for parameter in group["params"]
                if parameter.requires_grad or id(parameter) not in self._left_out
            ]
        except KeyError:
            raise InvalidArgumentError(
                "the optimizer has a parameter that is not the model's, or that share_frozen "
                "leaves out. Give gradwire a module that holds them all, such as a ModuleList"
            ) from None

    def away(self) -> list[int]:
        """The parameters whose `.data` has been given other memory than their home."""
        pairs = enumerate(zip(self.parameters, self.homes, strict=True))
        return [i for i, (parameter, home) in pairs if parameter.data_ptr() != home.data_ptr()]

    def converted(self) -> list[str]:
        """Those of them that could not go back there."""

        def kind(tensor: torch.Tensor) -> tuple[Any, ...]:
            return tensor.dtype, tensor.device, tensor.shape

        return [
            self.names[i] for i in self.away() if kind(self.parameters[i]) != kind(self.homes[i])
        ]

    def collect_writes(self, stage: bool = True) -> None:
        """Passes whatever the trainer has written to the parameters on to the masters."""
        if away := self.away():
            if converted := self.converted():
                raise InvalidArgumentError(
                    f"{converted[0]!r} has moved to another device, type or shape. Move and "
                    "convert the model before creating the optimizer"
                )
            # One parameter may have been given another's home.
            for i, values in [(i, self.parameters[i].data.clone()) for i in away]:
                self.parameters[i].data = self.homes[i].copy_(values)
        self.widen_writes()
        if stage:
            self.stage()

    def widen_writes(self) -> None:
        """A master keeps its low bits wherever its home has not been written to."""
        pairs = [(self.homes[i], self.masters[i]) for i in self._narrow]
        written = [home.ne(master.to(home)).any() for home, master in pairs]
        for home, master in itertools.compress(pairs, stacked(written).tolist() if pairs else ()):
            kept = (home == master.to(home)).to(master.device)
            master.copy_(master.where(kept, home.to(master)))

    def call_back_unchanged(self) -> None:
        """Those that are away with the values of their homes, as after `flatten_parameters()`."""
        for i in [] if self.converted() else self.away():
            if torch.equal(self.parameters[i].data, self.homes[i]):
                self.parameters[i].data = self.homes[i]

    @contextlib.contextmanager
    def visiting(self) -> Iterator[None]:
        """As `collect_writes`, but only meanwhile: a trainer may put the old `.data` back."""
        self.call_back_unchanged()
        away = [] if self.converted() else self.away()
        visitors = [(i, self.parameters[i].data, self.homes[i].clone()) for i in away]
        self.collect_writes()
        try:
            yield
        finally:
            for i, data, old in visitors:
                self.homes[i].copy_(old)
                self.parameters[i].data = data

    def stage(self) -> None:
        """Brings the replicas up to date with the masters."""
        for i in self._remote:
            self.tensors[i].copy_(real(self.masters[i]))

    def publish(self) -> None:
        """Shows the model that the replicas have changed."""
        for i in self._remote:
            master, replica = real(self.masters[i]), self.tensors[i]
            if master.dtype is torch.float64 and not self.parameters[i].requires_grad:
                replica = replica.to(master).where(
                    master.float() != replica.to(master.device), master
                )
            master.copy_(replica)
        self.publish_masters()

    def publish_masters(self) -> None:
        """Shows the model, and autograd, that the masters have changed."""
        for i in self._narrow:
            self.homes[i].copy_(self.masters[i])
        torch.autograd.graph.increment_version(self.parameters)

    @contextlib.contextmanager
    def lent_to(self, optimizer: torch.optim.Optimizer) -> Iterator[None]:
        """Meanwhile narrow parameters hold their masters, with float32 gradients and state.

        They stay the same objects, since libraries keep settings and state by the parameter.
        """
        if self._lent or not self._narrow:
            yield
            return
        for i in self._narrow:
            state = optimizer.state.get(self.parameters[i], {})
            for key, value in state.items():  # It may be from before gradwire's time.
                if isinstance(value, torch.Tensor) and value.dtype in _NARROW:
                    state[key] = value.float()
        self._lend()
        try:
            yield
        finally:
            self._take_back()

    @contextlib.contextmanager
    def returned(self) -> Iterator[None]:
        """Within `lent_to`: gives the model its own types, for a forward and a backward pass."""
        if not self._lent:
            yield
            return
        self._take_back()
        self.publish_masters()
        try:
            yield
        finally:
            self._lend()

    def _lend(self) -> None:
        self._owned = [(p.data, p.grad) for p in (self.parameters[i] for i in self._narrow)]
        for i, (_, gradient) in zip(self._narrow, self._owned, strict=True):
            master = self.masters[i]
            _rebind(self.parameters[i], master, None if gradient is None else gradient.to(master))
        self._lent = True

    def _take_back(self) -> None:
        self._lent = False
        for i, (data, gradient) in zip(self._narrow, self._owned, strict=True):
            parameter = self.parameters[i]
            if parameter.data_ptr() != self.masters[i].data_ptr():
                self.masters[i].copy_(parameter.data)
            _rebind(parameter, data, None if parameter.grad is None else gradient)
