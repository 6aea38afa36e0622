"""Fine-tunes distilgpt2 on Python's standard library, through Hugging Face's Trainer.

torchrun --nproc-per-node 2 examples/huggingface_trainer.py
"""

import argparse
import sysconfig
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, TrainingArguments

from gradwire.huggingface import Trainer

MODEL = "distilbert/distilgpt2"
Rows = list[dict[str, torch.Tensor]]


def load(model: str, tokens_per_row: int = 64) -> tuple[Rows, Rows]:
    """Rows for training, and from other files for evaluation: the start of each module."""
    tokenizer = AutoTokenizer.from_pretrained(model)
    files = sorted(Path(sysconfig.get_path("stdlib")).glob("*.py"))

    def rows(paths: list[Path]) -> Rows:
        texts = [" ".join(path.read_text("utf-8").split()) for path in paths]
        starts = tokenizer(texts, truncation=True, max_length=8 * tokens_per_row)["input_ids"]
        pieces = [piece for ids in starts for piece in torch.tensor(ids).split(tokens_per_row)]
        return [{"input_ids": p, "labels": p} for p in pieces if len(p) == tokens_per_row]

    return rows([path for path in files if path not in files[::20]]), rows(files[::20])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=100)
    parser.add_argument("--output", default="distilgpt2-stdlib")
    args = parser.parse_args()

    training, held_out = load(MODEL)
    arguments = TrainingArguments(
        args.output,
        max_steps=args.steps,
        per_device_train_batch_size=2,
        logging_steps=10,
        use_cpu=not torch.cuda.is_available(),
    )
    model = AutoModelForCausalLM.from_pretrained(MODEL)
    trainer = Trainer(model, arguments, train_dataset=training, eval_dataset=held_out)
    trainer.train()
    trainer.evaluate()


if __name__ == "__main__":
    main()
