"""A small language model over the bytes of Python's standard library."""

import zlib
from pathlib import Path

import torch
from torch import nn

VOCABULARY = 128  # Bytes above 127 are clamped.
CONTEXT = 48
WIDTH = 96
HEAD_WIDTH = 24
LIBRARY = Path("/usr/lib/python3.11")  # Debian 12's.


class Block(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.before_attention = nn.LayerNorm(WIDTH)
        self.qkv = nn.Linear(WIDTH, 3 * WIDTH)
        self.out = nn.Linear(WIDTH, WIDTH)
        self.mlp = nn.Sequential(
            nn.LayerNorm(WIDTH),
            nn.Linear(WIDTH, 4 * WIDTH),
            nn.GELU("tanh"),
            nn.Linear(4 * WIDTH, WIDTH),
        )

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        heads = self.qkv(self.before_attention(x)).unflatten(-1, (3, -1, HEAD_WIDTH))
        q, k, v = heads.permute(2, 0, 3, 1, 4)
        mixed = nn.functional.scaled_dot_product_attention(q, k, v, is_causal=True)
        x = x + self.out(mixed.transpose(1, 2).flatten(2))
        result: torch.Tensor = x + self.mlp(x)
        return result


class Transformer(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.tokens = nn.Embedding(VOCABULARY, WIDTH)
        self.positions = nn.Embedding(CONTEXT, WIDTH)
        self.layers = nn.Sequential(
            Block(), Block(), nn.LayerNorm(WIDTH), nn.Linear(WIDTH, VOCABULARY)
        )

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
