"""A model's parameters as the float32 arrays that the worker library reads and writes."""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch
from torch.utils.dlpack import to_dlpack

from gradwire import _core
from gradwire._devices import CPU, choose_device
from gradwire.errors import InvalidArgumentError

_TRAINABLE = (torch.float32, torch.float16, torch.bfloat16)


def _is_plain(tensor: torch.Tensor) -> bool:
    return (
        tensor.dtype is torch.float32
        and tensor.is_cpu
        and not tensor.is_sparse
        and tensor.is_contiguous()
    )


def plain(tensor: torch.Tensor, device: torch.device = CPU) -> torch.Tensor:
    """The tensor as contiguous float32 on `device`: a view if it already is, else a copy."""
    return tensor.detach().to_dense().to(device, torch.float32).contiguous()


def as_array(tensor: torch.Tensor, device: torch.device | None = None) -> Any:
    """For a worker on the host, or else on `device`, where it also takes floats of 16 bits."""
    if device is None:
        return to_dlpack(tensor if _is_plain(tensor) else plain(tensor))
    return to_dlpack((tensor.to_dense() if tensor.is_sparse else tensor).contiguous())


def from_view(view: memoryview, shape: torch.Size | list[int]) -> torch.Tensor:
    """A tensor over the worker library's own memory."""
    return torch.frombuffer(view, dtype=torch.float32).view(shape)


def check_trainable(name: str, parameter: torch.Tensor) -> None:
    if torch.nn.parameter.is_lazy(parameter) or parameter.is_meta:
        raise InvalidArgumentError(
            f"{name!r} has no values yet. Materialize the model, or run a lazy one once, "
            "before creating the optimizer"
        )
    if parameter.dtype not in _TRAINABLE:
        raise InvalidArgumentError(
            f"{name!r} is {parameter.dtype}, but gradwire trains in float32. "
            "Convert the model to that or a narrower float. If this parameter is frozen, set "
            "share_frozen to False"
        )


def _apart(
    ones: list[torch.Tensor], others: list[torch.Tensor]
) -> list[tuple[torch.Tensor, torch.Tensor]]:
    pairs = zip(ones, others, strict=True)
    return [
        (one.detach(), other.detach()) for one, other in pairs if one.data_ptr() != other.data_ptr()
    ]


class Replicas:
    """Keeps three forms of each parameter equal. They usually are one piece of memory.

    The model has the *parameter*. Its *master* is float32, since a narrower float would round small
    steps away. The worker library has the *replica*, which is also contiguous, and on the CPU
    unless the worker compresses on `device`.
    """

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
        named = {name: p for name, p in model.named_parameters() if with_frozen or p.requires_grad}
        for name, parameter in named.items():
            check_trainable(name, parameter)
        self.names = list(named)
        self.parameters: list[torch.Tensor] = list(named.values())
        self.device = choose_device(options, self.parameters) if options else None
        home = self.device or CPU
        narrow = (lambda p: p.detach().float()) if stepped_here else (lambda p: plain(p, home))
        self.masters = [p if p.dtype is torch.float32 else narrow(p) for p in self.parameters]
        self.tensors = [plain(master, home) for master in self.masters]
        self._position = {id(parameter): i for i, parameter in enumerate(self.parameters)}
        self._addresses = [parameter.data_ptr() for parameter in self.parameters]
        self._narrow = _apart(self.parameters, self.masters)
        self._remote = _apart(self.masters, self.tensors)
        self._versions = self._current_versions()

    def positions(self, group: dict[str, Any]) -> list[int]:
        try:
            return [self._position[id(parameter)] for parameter in group["params"]]
        except KeyError:
            raise InvalidArgumentError(
                "the optimizer has a parameter that is not the model's, or that share_frozen "
                "leaves out. Give gradwire a module that holds them all, such as a ModuleList"
            ) from None

    def moved(self) -> list[str]:
        """The parameters that now live in other memory."""
        places = zip(self.names, self.parameters, self._addresses, strict=True)
        return [name for name, parameter, address in places if parameter.data_ptr() != address]

    def collect_writes(self, surely: bool = False) -> bool:
        """Whether the trainer has written to the parameters. Stages what it wrote."""
        if moved := self.moved():
            raise InvalidArgumentError(
                f"{moved[0]!r} has moved to other memory. Move and convert the model before "
                "creating the optimizer"
            )
        if not surely and self._versions == self._current_versions():
            return False
        for parameter, master in self._narrow:
            master.copy_(master.where(parameter == master.to(parameter), parameter.to(master)))
        self.stage()
        return True

    def stage(self) -> None:
        """Brings the replicas up to date with the masters."""
        for master, replica in self._remote:
            replica.copy_(master)

    def publish(self) -> None:
        """Shows the model that the replicas have changed."""
        for master, replica in self._remote:
            master.copy_(replica)
        self.publish_masters()

    def publish_masters(self) -> None:
        """Shows the model, and autograd, that the masters have changed."""
        for parameter, master in self._narrow:
            parameter.copy_(master)
        torch.autograd.graph.increment_version(self.parameters)
        self._versions = self._current_versions()

    @contextlib.contextmanager
    def lent_to(self, optimizer: torch.optim.Optimizer) -> Iterator[None]:
        """Meanwhile the optimizer has the masters for its parameters, and float32 state."""
        if not self._narrow:
            yield
            return
        lists = [(group["params"], self.positions(group)) for group in optimizer.param_groups]

        def exchange(old: list[torch.Tensor], new: list[torch.Tensor]) -> None:
            for params, positions in lists:
                params[:] = [new[i] for i in positions]
                for i in positions:
                    if old[i] in optimizer.state:
                        optimizer.state[new[i]] = optimizer.state.pop(old[i])

        exchange(self.parameters, self.masters)
        for state in optimizer.state.values():  # It may be from before gradwire's time.
            for key, value in state.items():
                if isinstance(value, torch.Tensor) and value.dtype in _TRAINABLE:
                    state[key] = value.float()
        try:
            yield
        finally:
            exchange(self.masters, self.parameters)

    def _current_versions(self) -> list[int]:
        return [parameter._version for parameter in self.parameters]
