"""Train one model over an ordinary network, with both directions compressed."""

from gradwire._core import VERSION as __version__  # noqa: N811
from gradwire.collectives import AllReduce, Gossip, RelaySum, pack, unpack
from gradwire.ddp import HookState, ddp_hook
from gradwire.decentralized import DecentralizedOptimizer
from gradwire.errors import (
    DeniedError,
    Error,
    FencedError,
    InvalidArgumentError,
    LimitError,
    MismatchError,
    NotFiniteError,
    UnavailableError,
)
from gradwire.federation import Federation
from gradwire.optimizer import Optimizer
from gradwire.options import Options
from gradwire.peers import PeerGroup
from gradwire.quantization import dequantize, quantization_report, quantize
from gradwire.sampler import Sampler
from gradwire.topology import Topology

__all__ = [
    "AllReduce",
    "DecentralizedOptimizer",
    "DeniedError",
    "Error",
    "Federation",
    "FencedError",
    "Gossip",
    "HookState",
    "InvalidArgumentError",
    "LimitError",
    "MismatchError",
    "NotFiniteError",
    "Optimizer",
    "Options",
    "PeerGroup",
    "RelaySum",
    "Sampler",
    "Topology",
    "UnavailableError",
    "__version__",
    "ddp_hook",
    "dequantize",
    "pack",
    "quantization_report",
    "quantize",
    "unpack",
]
