"""Fine-tunes distilgpt2 on Python's standard library, with peft's LoRA and Accelerate.

torchrun --nproc-per-node 2 examples/lora.py

It is a DDP script but for the three lines that are marked.
"""

import argparse
import itertools
import sysconfig
from pathlib import Path

import peft
import torch
from accelerate import Accelerator
from torch.utils.data import DataLoader
from transformers import AutoModelForCausalLM, AutoTokenizer, get_linear_schedule_with_warmup

import gradwire  # Added.

MODEL = "distilbert/distilgpt2"


def load() -> list[torch.Tensor]:
    """Rows of 64 tokens, from the start of each module."""
    files = sorted(Path(sysconfig.get_path("stdlib")).glob("[a-z]*.py"))
    texts = [" ".join(path.read_text("utf-8").split()) for path in files]
    starts = AutoTokenizer.from_pretrained(MODEL)(texts, truncation=True, max_length=512)
    rows = (row for ids in starts["input_ids"] for row in torch.tensor(ids).split(64))
    return [row for row in rows if len(row) == 64]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=100)
    args = parser.parse_args()

    accelerator = Accelerator(cpu=not torch.cuda.is_available(), mixed_precision="bf16")
    torch.manual_seed(0)
    rows = load()
    held_out = torch.stack(rows[::32]).to(accelerator.device)
    del rows[::32]
    lora = peft.LoraConfig(r=8, target_modules=["c_attn", "c_fc"], fan_in_fan_out=True)
    model = peft.get_peft_model(AutoModelForCausalLM.from_pretrained(MODEL), lora)
    optimizer: torch.optim.Optimizer = torch.optim.AdamW(model.parameters(), 4e-3)
    schedule = get_linear_schedule_with_warmup(optimizer, 5, args.steps)  # type: ignore[no-untyped-call]
    loader: DataLoader[torch.Tensor] = DataLoader(rows, 2, shuffle=True)  # type: ignore[arg-type]
    model, optimizer, loader = accelerator.prepare(model, optimizer, loader)
    optimizer = gradwire.Optimizer(optimizer, model)  # Added.

    @torch.no_grad()
    def evaluate(when: str) -> None:
        model.eval()
        accelerator.print(f"{when} loss {model(held_out, labels=held_out).loss:.4f}")

    evaluate("first")
    model.train()
    epochs = itertools.chain.from_iterable(itertools.repeat(loader))
    for batch in itertools.islice(epochs, args.steps):
        accelerator.backward(model(batch, labels=batch).loss)
        optimizer.step()
        schedule.step()
        optimizer.zero_grad()
    optimizer.close()  # Added.
    evaluate("held-out")
    accelerator.end_training()


if __name__ == "__main__":
    main()
