"""The codecs that have a speed target, as torch operations and as bitsandbytes has them.

Each torch form writes packed codes and their scales, in place where it can. It is timed on the
whole tensor and on pieces that stay in the cache, and the faster counts.
"""

import statistics
import time
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from bitsandbytes import functional as bnb

from gradwire import _core

Encoder = Callable[[torch.Tensor], Any]

ELEMENTS = 25_000_000
PIECE = 65536
_GATHERING_BITS = 0x0102040810204080  # Times eight bytes of 0 or 1, it has them in its top byte.


def signs(x: torch.Tensor) -> torch.Tensor:
    words = x.signbit().view(torch.int64).mul_(_GATHERING_BITS)
    return words.bitwise_right_shift_(56).to(torch.uint8)


def scaled_signs(x: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    return signs(x), x.abs().sum()


def qsgd(x: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    buckets = x.view(-1, 128)
    norms = torch.linalg.vector_norm(buckets, dim=1, keepdim=True)
    return torch.rand_like(buckets).addcmul_(buckets, 127 / norms).floor_().to(torch.int8), norms


def by_book(name: str, bucket: int) -> Encoder:
    """The nearest in a sorted book: by binary search, or for 4 bits by counting midpoints."""
    book = torch.tensor(_core.Quantizer.find(name).book).sort().values
    midpoints = (book[1:] + book[:-1]) / 2
    cuts = midpoints.tolist()

    def encode(x: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        buckets = x.view(-1, bucket)
        absmax = buckets.abs().amax(1, keepdim=True)
        y = buckets * absmax.reciprocal()
        if len(book) > 16:
            return torch.bucketize(y, midpoints, out_int32=True).to(torch.uint8), absmax
        counts, above = torch.zeros_like(y), torch.empty_like(y)
        for cut in cuts:
            counts += torch.gt(y, cut, out=above)
        codes = counts.to(torch.uint8).view(-1, 2)
        return codes[:, 1].add(codes[:, 0], alpha=16), absmax

    return encode


def rivals() -> dict[str, tuple[Encoder, Encoder | None]]:
    """For each codec, its torch form and bitsandbytes', if that has one."""
    four_bits = partial(bnb.quantize_4bit, blocksize=64)
    return {
        "signsgd": (signs, None),
        "sign": (scaled_signs, None),
        "qsgd": (qsgd, None),
        "blockwise8": (
            by_book("blockwise8", 4096),
            partial(bnb.quantize_blockwise, blocksize=4096),
        ),
        "float4": (by_book("float4", 64), partial(four_bits, quant_type="fp4")),
        "normfloat4": (by_book("normfloat4", 64), partial(four_bits, quant_type="nf4")),
    }


def median_seconds(work: Callable[[], object]) -> float:
    """After a first call, in which bitsandbytes may compile, up to 9 within about a second."""
    work()
    times: list[float] = []
    while len(times) < 9 and sum(times) < 1:
        start = time.perf_counter()
        work()
        times.append(time.perf_counter() - start)
    return statistics.median_low(times)


def best_seconds(encode: Encoder, x: torch.Tensor) -> float:
    pieces = x.split(PIECE)
    return min(
        median_seconds(lambda: encode(x)),
        median_seconds(lambda: [encode(piece) for piece in pieces]),
    )


def tensor() -> torch.Tensor:
    """Whole buckets only, which spares the torch forms a tail of 2,112 elements."""
    return torch.randn(ELEMENTS // 4096 * 4096).mul_(0.01)
