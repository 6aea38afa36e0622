"""Trains a small GPT on the bytes of Python's standard library, in the style of nanoGPT.

torchrun --nproc-per-node 2 examples/gpt.py

It is a DDP script but for the three lines that are marked. It even keeps its wrapper, which
gradwire passes through.
"""

import argparse
import math
import os
import sysconfig
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

import gradwire  # Added.

CONTEXT = 64


class Gpt(nn.Module):
    def __init__(self, width: int = 128, depth: int = 3) -> None:
        super().__init__()
        self.tokens = nn.Embedding(256, width)
        self.positions = nn.Embedding(CONTEXT, width)
        self.blocks = nn.ModuleList(
            nn.TransformerEncoderLayer(width, 4, 4 * width, 0, batch_first=True, norm_first=True)
            for _ in range(depth)
        )
        self.norm = nn.LayerNorm(width)
        self.head = nn.Linear(width, 256, bias=False)
        self.head.weight = self.tokens.weight
        for table in (self.tokens, self.positions):
            nn.init.normal_(table.weight, std=0.02)

    def forward(self, rows: torch.Tensor) -> torch.Tensor:
        x = self.tokens(rows[:, :-1]) + self.positions.weight
        mask = nn.Transformer.generate_square_subsequent_mask(CONTEXT, rows.device)
        for block in self.blocks:
            x = block(x, mask, is_causal=True)
        logits = self.head(self.norm(x))
        return nn.functional.cross_entropy(logits.flatten(0, 1).float(), rows[:, 1:].flatten())


def load() -> tuple[torch.Tensor, torch.Tensor]:
    """Rows for training, and others for evaluation."""
    files = sorted(Path(sysconfig.get_path("stdlib")).glob("[a-z]*.py"))
    text = torch.frombuffer(bytearray(b"".join(map(Path.read_bytes, files))), dtype=torch.uint8)
    rows = text.long().unfold(0, CONTEXT + 1, CONTEXT + 1)
    held_out = torch.arange(len(rows)) % 128 == 0
    return rows[~held_out], rows[held_out]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=600)
    parser.add_argument("--accumulate", type=int, default=2)
    parser.add_argument("--compile", action="store_true")
    args = parser.parse_args()

    on_gpu = torch.cuda.is_available()
    device = torch.device("cuda", int(os.environ["LOCAL_RANK"])) if on_gpu else torch.device("cpu")
    dist.init_process_group("nccl" if on_gpu else "gloo")
    torch.manual_seed(dist.get_rank())
    training, held_out = load()
    gpt = Gpt().to(device)
    if args.compile:
        gpt.compile()
    model = DistributedDataParallel(gpt)
    groups = [
        {"params": [p for p in gpt.parameters() if p.dim() > 1], "weight_decay": 0.1},
        {"params": [p for p in gpt.parameters() if p.dim() < 2], "weight_decay": 0},
    ]
    optimizer: torch.optim.Optimizer = torch.optim.AdamW(groups, betas=(0.9, 0.99))
    optimizer = gradwire.Optimizer(optimizer, model)  # Added.

    for step in range(args.steps):
        falling = (1 + math.cos(math.pi * step / args.steps)) / 2
        for group in optimizer.param_groups:
            group["lr"] = 4e-3 * min((step + 1) / 30, falling)
        for part in range(args.accumulate):
            model.require_backward_grad_sync = part == args.accumulate - 1
            with torch.autocast(device.type, torch.bfloat16):
                loss = model(training[torch.randint(len(training), [8])].to(device))
            (loss / args.accumulate).backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1)
        optimizer.step()
        optimizer.zero_grad()
    optimizer.close()  # Added.

    if dist.get_rank() == 0:
        with torch.no_grad():
            print(f"held-out loss {gpt.eval()(held_out.to(device)):.4f}")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
