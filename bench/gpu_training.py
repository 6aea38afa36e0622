"""GPT-2 small on one GPU: its speed against training alone, and its loss against DDP's."""

import math
import tempfile
import threading
import time
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import tokenizers
import torch
import transformers
from torch import nn

import gradwire
from bench.report import Table
from tools.processes import fleet, servers

WORKERS = 2
PEAK_RATE = 6e-4
WARMUP_SHARE = 0.1
_seeding = threading.Lock()


@dataclass(frozen=True)
class Scale:
    device: str = "cuda"
    layers: int = 12
    width: int = 768
    context: int = 1024
    vocabulary: int = 50_304  # GPT-2's, rounded up to what the GPU multiplies fastest.
    files: int | None = None
    timed_passes: int = 48
    steps: int = 600


REHEARSAL = Scale("cpu", 1, 64, 16, 512, files=40, timed_passes=8, steps=8)


def corpus(scale: Scale) -> tuple[torch.Tensor, torch.Tensor]:
    """PyTorch's own Python files as rows of tokens: to train on, and every 20th file held out."""
    paths = sorted(Path(torch.__file__).parent.rglob("*.py"))[: scale.files]
    texts = [path.read_text(errors="replace") for path in paths]
    tokenizer = tokenizers.ByteLevelBPETokenizer()
    tokenizer.train_from_iterator(texts, scale.vocabulary, show_progress=False)
    files = [torch.tensor(each.ids, dtype=torch.long) for each in tokenizer.encode_batch(texts)]

    def rows(held_out: bool) -> torch.Tensor:
        tokens = torch.cat([each for i, each in enumerate(files) if (i % 20 == 0) == held_out])
        whole = tokens.unfold(0, scale.context, scale.context)
        order = torch.randperm(len(whole), generator=torch.Generator().manual_seed(0))
        return whole[order].to(scale.device)

    return rows(held_out=False), rows(held_out=True)


class Trainer:
    """The usual loop: bfloat16 autocast, clipping, and fused AdamW."""

    def __init__(self, scale: Scale, seed: int = 0, **job: Any) -> None:
        config = transformers.GPT2Config.from_dict(
            {
                "vocab_size": scale.vocabulary,
                "n_positions": scale.context,
                "n_embd": scale.width,
                "n_layer": scale.layers,
                "n_head": scale.width // 64,
                "activation_function": "gelu_pytorch_tanh",  # The same, in one kernel.
                **dict.fromkeys(("resid_pdrop", "embd_pdrop", "attn_pdrop"), 0.0),
                **dict.fromkeys(("bos_token_id", "eos_token_id")),
            }
        )
        with _seeding, torch.device(scale.device):
            torch.manual_seed(seed)
            self.model: nn.Module = transformers.GPT2LMHeadModel(config)
        self.model.train()
        self.optimizer: torch.optim.Optimizer = torch.optim.AdamW(
            self.model.parameters(), PEAK_RATE, (0.9, 0.95), weight_decay=0.1, fused=True
        )
        if job:
            self.optimizer = gradwire.Optimizer(self.optimizer, self.model, **job)

    def loss(self, rows: torch.Tensor) -> torch.Tensor:
        with torch.autocast(rows.device.type, torch.bfloat16):
            logits = self.model(rows, use_cache=False).logits
            targets = nn.functional.pad(rows[:, 1:], (0, 1), value=-100)
            return nn.functional.cross_entropy(logits.flatten(0, 1), targets.flatten())

    def step(self, batches: Sequence[torch.Tensor], rate: float) -> None:
        self.optimizer.param_groups[0]["lr"] = rate
        for rows in batches:
            torch.autograd.backward(self.loss(rows) / len(batches))
        norm = nn.utils.clip_grad_norm_(self.model.parameters(), 1.0)
        if isinstance(self.optimizer, gradwire.Optimizer) and self.optimizer.world_size == 1:
            norm.isfinite().item()  # With more ranks gradwire waits here, so that must count.
        self.optimizer.step()
        self.optimizer.zero_grad()

    def score(self, rows: torch.Tensor) -> float:
        self.model.eval()
        with torch.no_grad():
            loss = torch.stack([self.loss(each) for each in rows[:128].split(16)]).mean().item()
        self.model.train()
        return loss

    def close(self) -> None:
        if isinstance(self.optimizer, gradwire.Optimizer):
            self.optimizer.close()


def batch(rows: torch.Tensor, number: int, size: int) -> torch.Tensor:
    return rows[torch.arange(number * size, (number + 1) * size, device=rows.device) % len(rows)]


@contextmanager
def shard(options: dict[str, Any]) -> Iterator[dict[str, Any]]:
    """The options of a job on a new one, with its journal and its default number of threads."""
    with tempfile.TemporaryDirectory() as folder, fleet(Path(folder), 1, threads=None) as shards:
        yield {"servers": servers(shards), "job": "gpt2", **options}


def step_seconds(trainer: Trainer, rows: torch.Tensor, passes: int, steps: int) -> float:
    """The mean of `steps`, since only some of them exchange."""
    for step in range(-min(steps, 8), steps):
        if step == 0:
            torch.get_device_module(rows.device).synchronize()
            start = time.perf_counter()
        trainer.step([batch(rows, step * passes + i, 16) for i in range(passes)], PEAK_RATE / 10)
    torch.get_device_module(rows.device).synchronize()
    return (time.perf_counter() - start) / steps


def speed(scale: Scale, rows: torch.Tensor, options: dict[str, Any]) -> None:
    table = Table("gpu-speed", "Tokens in a step", "Alone, ms", "gradwire, ms", "Share, %")
    with shard(options) as job:
        trainers = Trainer(scale), Trainer(scale, rank=0, world_size=1, **job)
        for passes in (1, 4):
            steps = max(scale.timed_passes // passes, 2)
            alone, ours = (step_seconds(each, rows, passes, steps) for each in trainers)
            table.add(passes * 16 * scale.context, alone * 1e3, ours * 1e3, 100 * alone / ours)
        trainers[1].close()


def losses(
    scale: Scale, data: tuple[torch.Tensor, torch.Tensor], ranks: Sequence[int], **job: Any
) -> list[float]:
    """Held out, after each quarter of a run in which one trainer has the batches of `ranks`."""
    trainer, scores = Trainer(scale, **job), []
    for step in range(scale.steps):
        done = (step + 1) / scale.steps
        rate = PEAK_RATE * min(done / WARMUP_SHARE, 0.55 + 0.45 * math.cos(math.pi * done))
        trainer.step([batch(data[0], step * WORKERS + rank, 8) for rank in ranks], rate)
        if (step + 1) % (scale.steps // 4) == 0:
            scores.append(trainer.score(data[1]))
    trainer.close()
    return scores


def shared_losses(
    scale: Scale, data: tuple[torch.Tensor, torch.Tensor], options: dict[str, Any]
) -> list[float]:
    with shard(options) as job, ThreadPoolExecutor(WORKERS) as pool:
        runs = [
            pool.submit(losses, scale, data, [rank], rank=rank, world_size=WORKERS, **job)
            for rank in range(WORKERS)
        ]
        first, *_ = (run.result() for run in runs)
    return first


def loss(scale: Scale, data: tuple[torch.Tensor, torch.Tensor], options: dict[str, Any]) -> None:
    dense, ours = losses(scale, data, range(WORKERS)), shared_losses(scale, data, options)
    table = Table("gpu-loss", "Step", "Dense, held-out loss", "gradwire", "Difference, %")
    for quarter, (theirs, own) in enumerate(zip(dense, ours, strict=True), 1):
        table.add(
            quarter * (scale.steps // 4), f"{theirs:.3f}", f"{own:.3f}", 100 * (own / theirs - 1)
        )


def main(parts: Sequence[str], options: dict[str, Any], rehearse: bool) -> None:
    scale = REHEARSAL if rehearse else Scale()
    data = corpus(scale)
    if "speed" in parts:
        speed(scale, data[0], options)
    if "loss" in parts:
        loss(scale, data, options)
