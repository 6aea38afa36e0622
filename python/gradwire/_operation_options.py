"""The keywords of the operations on a `PeerGroup`."""

from collections.abc import Sequence

from gradwire._keywords import PeerOptions
from gradwire.peers import PeerGroup


class OperationOptions(PeerOptions, total=False):
    group: PeerGroup | None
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
