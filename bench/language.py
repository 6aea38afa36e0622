"""A language model of 10 million parameters that learns an English dictionary."""

import gzip
from collections.abc import Iterator
from pathlib import Path

import torch
from torch import nn

from bench.report import FOLDER
from bench.transformer import Transformer

DICTIONARY = Path("/usr/share/dictd/gcide.dict.dz")  # The GNU one, from Debian's dict-gcide.
TOKENS = FOLDER / "gcide.pt"
VOCABULARY = 4096
CONTEXT = 64
ROWS_IN_BATCH = 8  # For each worker.
HELD_OUT_ROWS = 256
RATE = 1e-3
RATE_WARMUP_STEPS = 50


def prepare() -> None:
    """Saves the text as shuffled rows of tokens, unless that has been done."""
    if TOKENS.exists():
        return
    import tokenizers  # The ranks' start is timed.

    text = gzip.decompress(DICTIONARY.read_bytes()).decode(errors="replace")
    entries = [" ".join(each.split()) for each in text.split("\n\n")[::2]]
    tokenizer = tokenizers.ByteLevelBPETokenizer()
    tokenizer.train_from_iterator(entries, VOCABULARY, show_progress=False)
    tokens = torch.tensor([i for each in tokenizer.encode_batch(entries) for i in each.ids])
    rows = tokens.unfold(0, CONTEXT + 1, CONTEXT + 1)
    order = torch.randperm(len(rows), generator=torch.Generator().manual_seed(0))
    FOLDER.mkdir(parents=True, exist_ok=True)
    torch.save(rows[order].short(), TOKENS)


def new_model(seed: int) -> Transformer:
    torch.manual_seed(seed)
    return Transformer(VOCABULARY, CONTEXT, width=384, heads=6, depth=4)


def new_optimizer(model: nn.Module, rate: float) -> torch.optim.Optimizer:
    return torch.optim.AdamW(model.parameters(), rate, betas=(0.9, 0.99), fused=True)


def batches(workers: int) -> Iterator[torch.Tensor]:
    """Each is for all workers, and no row comes twice."""
    rows: torch.Tensor = torch.load(TOKENS)[HELD_OUT_ROWS:].long()
    return iter(torch.split(rows, workers * ROWS_IN_BATCH))


def loss_of(model: nn.Module, rows: torch.Tensor) -> torch.Tensor:
    with torch.autocast("cpu", torch.bfloat16):
        logits = model(rows[:, :-1]).transpose(1, 2)
    return nn.functional.cross_entropy(logits.flatten(0, 1).float(), rows[:, 1:].flatten())


@torch.no_grad()
def held_out_loss(model: nn.Module) -> float:
    rows = torch.load(TOKENS)[:HELD_OUT_ROWS].long()
    return float(torch.stack([loss_of(model, each) for each in rows.split(16)]).mean())
