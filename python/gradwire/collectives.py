"""Sums and averages of plain arrays among ranks, with no server.

They take numpy arrays and anything with `__dlpack__`, and compute in float32. A result is float32,
with the shape of the last input, and is the same kind of array, or else numpy's.
"""

import functools
import math
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, Unpack

import torch

from gradwire import _core
from gradwire._arrays import Restore, readable, restorer, writable
from gradwire._keywords import check_names, fill
from gradwire._operation_options import AllReduceOptions, GossipOptions, RelayOptions
from gradwire.errors import InvalidArgumentError
from gradwire.peers import Operation, group_for
from gradwire.topology import Graphs, specs_of


def averaging_options(
    topology: Graphs | None, options: Mapping[str, Any]
) -> _core.AveragingOptions:
    native = _core.AveragingOptions()
    fill(native, {**options, "topology": specs_of(topology, options)})
    return native


class _OnVector(Operation):
    def __init__(self, size: int, options: Mapping[str, Any], kind: type) -> None:
        check_names(options, kind)
        self.size = size
        self.group = group_for(options)
        self._restore: Restore = torch.Tensor.detach

    @functools.cached_property
    def _results(self) -> _core.Results:
        return _core.Results(self.size)

    def _read(self, array: Any) -> Any:
        values = readable(array)
        if math.prod(values.shape) == self.size:  # Otherwise the call is refused.
            self._restore = restorer(array)
        return values


class AllReduce(_OnVector):
    """Sums `size` values over all ranks, each of which gets the same bits.

    What compression holds back stays in a residual, and joins later sums.

    Args:
        algorithm: "all-to-one", "ring" or "big-ring".
        density: The fraction kept, by default 0.01. At 1 the sum is exact.
        size_factor: A message has at most half this fraction of the entries.
        chief_rank: Who adds up, in "all-to-one".
    """

    _native: _core.AllReduce

    def __init__(
        self,
        algorithm: str,
        size: int,
        density: float | None = None,
        size_factor: float = 1.0,
        chief_rank: int = 0,
        **options: Unpack[AllReduceOptions],
    ) -> None:
        native = _core.AllReduceOptions()
        named = {"density": density, "size_factor": size_factor, "chief_rank": chief_rank}
        fill(native, {"algorithm": algorithm, **named, **options})
        super().__init__(size, options, AllReduceOptions)
        self._native = _core.AllReduce.open(self.group._native, size, native)

    def __call__(self, array: Any, *, out: Any = None) -> Any:
        """The sum. With `out`, which may be `array` itself, nothing is allocated for it."""
        values = self._read(array)
        total: Any = self._results.make() if out is None else writable(out)
        self._native.apply(values, total)
        return self._restore(total) if out is None else out

    def flush(self) -> Any:
        """The exact sum of all ranks' residuals, which it zeroes. Apply it as one more update."""
        total: Any = self._results.make()
        self._native.flush(total)
        return self._restore(total)

    def reset(self) -> None:
        """Drops this rank's residual."""
        self._native.reset()

    @property
    def density(self) -> float | None:
        """None with a threshold. A new one counts from the next call, and keeps the residual."""
        return self._native.density

    @density.setter
    def density(self, density: float) -> None:
        self._native.set_density(density)

    @property
    def residual(self) -> Any:
        """A copy of this rank's, for a checkpoint. Assign it to go on from there."""
        return self._restore(self._native.residual())

    @residual.setter
    def residual(self, array: Any) -> None:
        self._native.set_residual(self._read(array))


class Gossip(_OnVector):
    """Averages `size` values with this rank's neighbours, by the topology's mixing matrix."""

    _native: _core.Gossip

    def __init__(
        self, size: int, topology: Graphs | None = None, **options: Unpack[GossipOptions]
    ) -> None:
        native = averaging_options(topology, options)
        super().__init__(size, options, GossipOptions)
        self._native = _core.Gossip.open(self.group._native, size, native)

    def send(self, array: Any) -> None:
        """Sends a copy, without waiting for the neighbours'."""
        self._native.send(readable(array))

    def gossip_update(self, array: Any) -> None:
        """Adds, in place, how far the neighbourhood's mean is from what was sent."""
        self._native.update(writable(array))


class RelaySum(_OnVector):
    """Averages `size` values over all ranks of a tree, a round later for each further hop.

    Args:
        initial_state: Stands in for parcels that have not been heard of. By default, zeros.
    """

    _native: _core.RelaySum

    def __init__(
        self,
        size: int,
        topology: Graphs | None = None,
        initial_state: Any = None,
        **options: Unpack[RelayOptions],
    ) -> None:
        native = averaging_options(topology, options)
        super().__init__(size, options, RelayOptions)
        self._native = _core.RelaySum.open(self.group._native, size, native)
        if initial_state is not None:
            self.set_initial_state(initial_state)

    def set_initial_state(self, array: Any) -> None:
        self._native.set_initial_state(readable(array))

    def send(self, parcel: Any) -> None:
        self._native.send(self._read(parcel))

    def receive_average(self) -> Any:
        average: Any = self._results.make()
        self._native.receive_average(average)
        return self._restore(average)


def pack(arrays: Iterable[Any]) -> tuple[torch.Tensor, list[torch.Size]]:
    """A flat tensor with a copy of tensors or numpy arrays of one dtype, and their shapes."""
    tensors = [torch.as_tensor(array) for array in arrays]
    if len(dtypes := {str(tensor.dtype) for tensor in tensors}) > 1:
        raise InvalidArgumentError(f"a buffer has one dtype, but these are {sorted(dtypes)}")
    flat = [tensor.detach().reshape(-1) for tensor in tensors]
    return torch.cat(flat or [torch.empty(0)]), [tensor.shape for tensor in tensors]


def unpack(buffer: torch.Tensor, shapes: Sequence[Sequence[int]]) -> list[torch.Tensor]:
    """Views into a buffer that `pack` made."""
    sizes = [math.prod(shape) for shape in shapes]
    if sum(sizes) != buffer.numel():
        raise InvalidArgumentError(
            f"the shapes have {sum(sizes)} elements, but the buffer has {buffer.numel()}"
        )
    parts = buffer.view(-1).split(sizes) if sizes else ()
    return [part.view(tuple(shape)) for part, shape in zip(parts, shapes, strict=True)]
