"""The keywords of the classes that need no server. The C++ library checks their values."""

import os
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any, TypedDict

from gradwire._hints import hint_for

if TYPE_CHECKING:
    from gradwire.peers import PeerGroup


class PeerOptions(TypedDict, total=False):
    """docs/reference/collectives.md explains each of these, and those below.

    None means the default.
    """

    peers: str | Sequence[str] | None
    rank: int | None
    world_size: int | None
    listen: str | None
    token: str | None
    token_file: str | os.PathLike[str] | None
    insecure: bool | None
    timeout: float | None
    round_timeout: float | None
    http: str | None


class OperationOptions(PeerOptions, total=False):
    group: "PeerGroup | None"
    tag: int | None


class AllReduceOptions(OperationOptions, total=False):
    threshold: float | None
    coding: str | None


class GossipOptions(OperationOptions, total=False):
    gossip_matrix: Sequence[Sequence[float]] | None
    network_root_node: int | None
    message_drop_prob: float | None
    round_deadline: float | None
    seed: int | None


class RelayOptions(GossipOptions, total=False):
    normalization_mode: str | None
    overlap: bool | None


class DecentralizedOptions(RelayOptions, total=False):
    comm_op: str | None
    density: float | None
    quantize_level: int | None
    is_biased: bool | None
    consensus_stepsize: float | None
    consensus_strength: float | None
    relaysum_model_update_ref_state: bool | None
    share_buffers: bool | None
    share_frozen: bool | None


def check_names(options: Mapping[str, object], kind: type) -> None:
    known = kind.__annotations__
    for name in options:
        if name not in known:
            raise TypeError(f"there is no option {name!r} here. {hint_for(name, known)}")


def fill(native: object, options: Mapping[str, Any]) -> None:
    """Sets those of the options that `native` has."""
    for name, value in options.items():
        if value is None or not hasattr(native, name):
            continue
        try:
            setattr(native, name, value)
        except TypeError:
            shown = type(value).__name__ if name == "token" else repr(value)[:200]
            raise TypeError(
                f"{name} cannot be {shown}. See docs/reference/collectives.md"
            ) from None
