"""A model's parameters as the float32 arrays that the worker library reads and writes."""

from typing import Any

import torch
from torch.utils.dlpack import to_dlpack

from gradwire.errors import InvalidArgumentError

_TRAINABLE = (torch.float32, torch.float16, torch.bfloat16)


def _is_plain(tensor: torch.Tensor) -> bool:
    return (
        tensor.dtype is torch.float32
        and tensor.is_cpu
        and not tensor.is_sparse
        and tensor.is_contiguous()
    )


def plain(tensor: torch.Tensor) -> torch.Tensor:
    """The tensor as contiguous float32 on the CPU: a view if it already is, else a copy."""
    return tensor.detach().to_dense().to("cpu", torch.float32).contiguous()


def as_array(tensor: torch.Tensor) -> Any:
    return to_dlpack(tensor if _is_plain(tensor) else plain(tensor))


class Replicas:
    """Keeps each parameter equal to its replica, which is usually the parameter's own memory."""

    def __init__(self, model: torch.nn.Module) -> None:
        self.names: list[str] = []
        self.parameters: list[torch.Tensor] = []
        for name, parameter in model.named_parameters():
            if torch.nn.parameter.is_lazy(parameter) or parameter.is_meta:
                raise InvalidArgumentError(
                    f"{name!r} has no values yet. Materialize the model, or run a lazy one once, "
                    "before creating the optimizer"
                )
            if parameter.dtype not in _TRAINABLE:
                raise InvalidArgumentError(
                    f"{name!r} is {parameter.dtype}, but gradwire trains in float32. "
                    "Convert the model to that or a narrower float"
                )
            self.names.append(name)
            self.parameters.append(parameter)
        self.tensors = [plain(parameter) for parameter in self.parameters]
        self._addresses = [parameter.data_ptr() for parameter in self.parameters]
        self._copies = [
            (parameter, replica)
            for parameter, replica in zip(self.parameters, self.tensors, strict=True)
            if parameter.data_ptr() != replica.data_ptr()
        ]
        self._versions: list[int] = []

    def moved(self) -> list[str]:
        """The parameters that now live in other memory."""
        places = zip(self.names, self.parameters, self._addresses, strict=True)
        return [name for name, parameter, address in places if parameter.data_ptr() != address]

    def collect_writes(self) -> bool:
        """Whether the trainer has written to the parameters since `publish`."""
        if moved := self.moved():
            raise InvalidArgumentError(
                f"{moved[0]!r} has moved to other memory. Move and convert the model before "
                "creating the optimizer"
            )
        if self._versions == self._current_versions():
            return False
        for parameter, replica in self._copies:
            if not torch.equal(parameter, replica.to(parameter)):
                replica.copy_(parameter.detach())
        return True

    def publish(self) -> None:
        """Shows the model, and autograd, that the replicas have changed."""
        for parameter, replica in self._copies:
            parameter.detach().copy_(replica)
        torch.autograd.graph.increment_version(self.parameters)
        self._versions = self._current_versions()

    def _current_versions(self) -> list[int]:
        return [parameter._version for parameter in self.parameters]
