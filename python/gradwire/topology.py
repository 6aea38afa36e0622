"""The graphs that ranks average over."""

import numbers
import os
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, TypeAlias

from gradwire import _core
from gradwire._keywords import fill
from gradwire.errors import InvalidArgumentError

# A name, the path of an edge list, or edges.
Graph: TypeAlias = str | os.PathLike[str] | Iterable[Sequence[int]]
Graphs: TypeAlias = Graph | Sequence[Graph]  # Several are stripes.


def _listed(value: Any) -> Any:
    return value.tolist() if hasattr(value, "tolist") else value


def _is_text(graph: object) -> bool:
    return isinstance(graph, str | os.PathLike)


def _is_edge(item: Any) -> bool:
    return not _is_text(item) and any(isinstance(end, numbers.Number) for end in item)


def _field(graph: Any) -> dict[str, object]:
    if not _is_text(graph):
        return {"edges": [tuple(_listed(edge)) for edge in graph]}
    named = isinstance(graph, str) and not ("." in graph or os.sep in graph)
    return {"name": graph} if named else {"file": os.path.expanduser(graph)}


def specs_of(topology: Graphs | None, options: Mapping[str, Any]) -> list[_core.TopologySpec]:
    """Takes `gossip_matrix` and `network_root_node` from the options."""
    fields: list[dict[str, object]] = []
    if _is_text(topology):
        fields = [_field(topology)]
    elif topology is not None:
        try:
            items = [each if _is_text(each) else list(_listed(each)) for each in _listed(topology)]
            fields = [_field(each) for each in ([items] if all(map(_is_edge, items)) else items)]
        except TypeError:
            raise TypeError(
                "topology must be a name, a path, a list of pairs of ranks, or a list of those"
            ) from None
    matrix = {"gossip_matrix": _listed(options.get("gossip_matrix"))}
    root = {"network_root_node": options.get("network_root_node")}
    if not fields and any(value is not None for value in (matrix | root).values()):
        fields = [{}]
    specs = [_core.TopologySpec() for _ in fields]
    for spec, field in zip(specs, fields, strict=True):
        fill(spec, field | matrix | root)
    return specs


class Topology:
    """What a `topology=` comes to for some number of ranks. It connects to nothing.

    Args:
        stripe: Which one to show, where there are several, as in "double-binary-trees".
    """

    def __init__(
        self,
        topology: Graphs | None,
        world_size: int,
        *,
        gossip_matrix: Sequence[Sequence[float]] | None = None,
        network_root_node: int | None = None,
        stripe: int = 0,
    ) -> None:
        options = {"gossip_matrix": gossip_matrix, "network_root_node": network_root_node}
        specs = specs_of(topology, options) or [_core.TopologySpec()]
        stripes = [each for spec in specs for each in _core.Topology.stripes(spec, world_size)]
        if not 0 <= stripe < len(stripes):
            raise InvalidArgumentError(f"stripe is {stripe}, but there are {len(stripes)}")
        self._native = stripes[stripe]
        self.stripes = len(stripes)
        self.neighbours: list[list[int]] = self._native.neighbours  # For each rank.
        self.is_tree: bool = self._native.is_tree

    @property
    def edges(self) -> list[tuple[int, int]]:
        return [(a, b) for a, others in enumerate(self.neighbours) for b in others if a < b]

    @property
    def spectral_gap(self) -> float:
        """From 0 to 1. Gossip needs about its reciprocal in rounds to spread a value."""
        return self._native.spectral_gap()

    def mixing_matrix(self, step: int = 0) -> list[list[float]]:
        """Row i has the weights that rank i gives. Only "exponential" depends on `step`."""
        return self._native.mixing_matrix(step)
