"""A small language model over the bytes of Python's standard library."""

import zlib
from pathlib import Path

import torch
from torch import nn

VOCABULARY = 128  # Bytes above 127 are clamped.
CONTEXT = 48
LIBRARY = Path("/usr/lib/python3.11")  # Debian 12's.


class Block(nn.Module):
    def __init__(self, width: int, heads: int) -> None:
        super().__init__()
        self.heads = heads
        self.before_attention = nn.LayerNorm(width)
        self.qkv = nn.Linear(width, 3 * width)
        self.out = nn.Linear(width, width)
        self.mlp = nn.Sequential(
            nn.LayerNorm(width),
            nn.Linear(width, 4 * width),
            nn.GELU("tanh"),
            nn.Linear(4 * width, width),
        )

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        heads = self.qkv(self.before_attention(x)).unflatten(-1, (3, self.heads, -1))
        q, k, v = heads.permute(2, 0, 3, 1, 4)
        mixed = nn.functional.scaled_dot_product_attention(q, k, v, is_causal=True)
        x = x + self.out(mixed.transpose(1, 2).flatten(2))
        result: torch.Tensor = x + self.mlp(x)
        return result


class Transformer(nn.Module):
    def __init__(
        self,
        vocabulary: int = VOCABULARY,
        context: int = CONTEXT,
        width: int = 96,
        heads: int = 4,
        depth: int = 2,
    ) -> None:
        super().__init__()
        self.tokens = nn.Embedding(vocabulary, width)
        self.positions = nn.Embedding(context, width)
        blocks = [Block(width, heads) for _ in range(depth)]
        self.layers = nn.Sequential(*blocks, nn.LayerNorm(width), nn.Linear(width, vocabulary))

    def forward(self, tokens: torch.Tensor) -> torch.Tensor:
        logits: torch.Tensor = self.layers(self.tokens(tokens) + self.positions.weight)
        return logits.transpose(1, 2)  # As cross_entropy wants them.


def windows(held_out: bool) -> torch.Tensor:
    """Every run of CONTEXT + 1 bytes of the top-level modules. One file in ten is held out."""
    text = b"".join(
        path.read_bytes()
        for path in sorted(LIBRARY.glob("*.py"))
        if not path.is_symlink()
        and not path.name.startswith("_sysconfig")
        and (zlib.crc32(path.name.encode()) % 10 == 0) == held_out
    )
    codes = torch.frombuffer(bytearray(text), dtype=torch.uint8).clamp(max=VOCABULARY - 1)
    return codes.long().unfold(0, CONTEXT + 1, 1)
