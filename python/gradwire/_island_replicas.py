"""How an island's weights get to the ranks that have workers, and back."""

from collections.abc import Iterable, Sequence
from typing import Any

import torch
import torch.distributed as dist

from gradwire import _core
from gradwire._island import Island
from gradwire._replicas import Replicas, as_array, is_sliced, local, own_range
from gradwire.errors import InvalidArgumentError

Ranges = Sequence[Sequence[range]]  # By rank and position: the elements that it holds.


class IslandReplicas(Replicas):
    """Under DDP. The first rank has the one worker, and the others copy its replicas."""

    def __init__(
        self,
        island: Island,
        model: torch.nn.Module,
        stepped_here: bool,
        with_frozen: bool,
        options: _core.Options,
    ) -> None:
        self.island = island
        self.has_worker = island.index == 0
        self._model = model
        self._options = options
        reshard(model)
        super().__init__(model, stepped_here, with_frozen, options)

    def collect(self, every: bool = False) -> None:
        """Before the workers read the replicas. Frozen parameters count only with `every`."""

    def spread(self, every: bool = False) -> None:
        """After they have written to them."""
        self.island.broadcast([self.tensors[i] for i in self._chosen(every)])

    def _chosen(self, every: bool) -> list[int]:
        return [i for i, each in enumerate(self.parameters) if every or each.requires_grad]


class SlicedReplicas(IslandReplicas):
    """Under FSDP. Each rank has a worker for a part of the job's blocks.

    The ends of those blocks are not the ends of FSDP's slices, so the overlaps change hands.
    """

    def _allocate(self, place: torch.device) -> None:
        for name, parameter in zip(self.names, self.parameters, strict=True):
            _check_sliceable(name, parameter)
        self._narrow, self._remote = [], []
        self.masters = self.homes
        island = self.island
        self._options.set_part(0, 1, island.seed)
        specs = [(name, list(shape), False) for name, shape in self.shapes.items()]
        parts = self._options.divide(specs, island.size)
        self.has_worker = island.index < len(parts)
        self._options.set_part(min(island.index, len(parts) - 1), len(parts), island.seed)
        idle = [[[0, 0]] * len(specs)] * (island.size - len(parts))
        slices = island.gather(lambda: [(r.start, r.stop) for r in map(own_range, self.parameters)])
        self._parts = [[range(*ends) for ends in rank] for rank in parts + idle]
        self._slices = [[range(*ends) for ends in rank] for rank in slices]
        self._place = place
        self.tensors = [torch.empty(len(r), device=place) for r in self._parts[island.index]]
        self.collect(every=True)

    @property
    def shapes(self) -> dict[str, torch.Size]:
        return {name: each.shape for name, each in zip(self.names, self.parameters, strict=True)}

    def away(self) -> list[int]:
        return []

    def collect(self, every: bool = False) -> None:
        chosen = self._chosen(every)
        self._move({i: local(self.parameters[i]) for i in chosen}, self.tensors, inwards=True)

    def spread(self, every: bool = False) -> None:
        slices = {i: local(self.parameters[i]) for i in self._chosen(every)}
        self._move(slices, self.tensors, inwards=False)
        reshard(self._model)

    def arrays_of(self, tensors: dict[int, torch.Tensor], on_host: bool = False) -> list[Any]:
        parts = self.parts_of(tensors, torch.device("cpu") if on_host else self._place)
        return [as_array(each, None if on_host else self.device) for each in parts.values()]

    def parts_of(
        self, tensors: dict[int, torch.Tensor], device: torch.device
    ) -> dict[int, torch.Tensor]:
        """This rank's parts of tensors that are sliced like the parameters, or are whole."""
        own = self._slices[self.island.index]
        slices = {
            i: local(t) if is_sliced(t) else t.to_dense().flatten()[own[i].start : own[i].stop]
            for i, t in tensors.items()
        }
        parts = {i: torch.empty_like(self.tensors[i], device=device) for i in tensors}
        self._move(slices, parts, inwards=True)
        return parts

    def sliced_from(self, parts: dict[int, torch.Tensor]) -> dict[int, torch.Tensor]:
        """The other way round, as float32."""
        tensors = {i: torch.empty_like(self.parameters[i], dtype=torch.float32) for i in parts}
        self._move({i: local(each) for i, each in tensors.items()}, parts, inwards=False)
        return tensors

    def _move(
        self,
        slices: dict[int, torch.Tensor],
        parts: dict[int, torch.Tensor] | list[torch.Tensor],
        inwards: bool,
    ) -> None:
        """Copies from FSDP's slices to the workers' parts, or back."""
        island, own = self.island, self.island.index
        held, wanted = (self._slices, self._parts) if inwards else (self._parts, self._slices)
        transfers, arrivals = [], []
        for i, piece in slices.items():
            source, target = (piece, parts[i]) if inwards else (parts[i], piece)
            for sender, receiver, overlap in _routes(held, wanted, i, own):
                given, taken = (
                    _cut(source, held[own][i], overlap),
                    _cut(target, wanted[own][i], overlap),
                )
                if sender == receiver:
                    taken.copy_(given)
                    continue
                buffer = (given if sender == own else taken).to(island.device, torch.float32)
                call, peer = (dist.isend, receiver) if sender == own else (dist.irecv, sender)
                transfers.append(dist.P2POp(call, buffer, group=island.group, group_peer=peer))
                if receiver == own and buffer is not taken:
                    arrivals.append((taken, buffer))
        for work in dist.batch_isend_irecv(transfers) if transfers else ():
            work.wait()
        for taken, buffer in arrivals:
            taken.copy_(buffer)


def reshard(model: torch.nn.Module) -> None:
    """After a pass without a backward one, FSDP would go on with its old whole parameters."""
    for module in model.modules():
        if callable(call := getattr(module, "reshard", None)):
            call()


def _cut(values: torch.Tensor, have: range, want: range) -> torch.Tensor:
    return values[max(want.start - have.start, 0) : max(want.stop - have.start, 0)]


def _routes(held: Ranges, wanted: Ranges, i: int, own: int) -> Iterable[tuple[int, int, range]]:
    """Each sender, receiver and run of elements that concerns this rank.

    Ranks hold either the same elements or different ones. Of the same, a receiver takes its own, or
    else the lowest rank's.
    """
    senders = {ranges[i]: rank for rank, ranges in reversed(list(enumerate(held)))}
    for receiver, ranges in enumerate(wanted):
        want = ranges[i]
        for have in senders if receiver == own else [held[own][i]]:
            sender = receiver if held[receiver][i] == have else senders[have]
            overlap = range(max(have.start, want.start), min(have.stop, want.stop))
            if overlap and own in (sender, receiver):
                yield sender, receiver, overlap


def _check_sliceable(name: str, parameter: Any) -> None:
    cuts = [p for p in getattr(parameter, "placements", ()) if not p.is_replicate()]
    if len(cuts) > 1 or any(type(p).__name__ != "Shard" or p.dim != 0 for p in cuts):
        raise InvalidArgumentError(
            f"{name!r} is divided as {list(parameter.placements)}, but an island can only divide "
            "the first dimension, as FSDP does by default"
        )
    if parameter.dtype is not torch.float32 and (
        parameter.requires_grad or parameter.element_size() > 2
    ):
        raise InvalidArgumentError(
            f"{name!r} is {parameter.dtype}, but FSDP must keep it as float32. To compute in "
            "fewer bits, give fully_shard a MixedPrecisionPolicy"
        )
