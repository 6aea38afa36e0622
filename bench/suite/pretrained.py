"""distilgpt2, to be fine-tuned on Python's standard library in full or by LoRA."""

from functools import cache
from typing import Any

import torch
from torch import nn

from bench import transformer
from bench.suite.data import Split, held_apart, next_tokens

NAME = "distilbert/distilgpt2"
CONTEXT = 64
LORA_RANK = 8


@cache
def code() -> Split:
    import transformers  # It is slow to import, and most runs do without it.

    text = "".join(path.read_text() for path in sorted(transformer.LIBRARY.glob("[a-z]*.py")))
    tokenizer = transformers.AutoTokenizer.from_pretrained(NAME)
    ids = torch.tensor(tokenizer(" ".join(text.split()), verbose=False).input_ids)
    return held_apart(128, *next_tokens(ids.unfold(0, CONTEXT + 1, CONTEXT + 1)))


class Adapted(nn.Module):
    def __init__(self, base: Any) -> None:
        super().__init__()
        self.base = base
        inputs, outputs = base.weight.shape
        self.down = nn.Linear(inputs, LORA_RANK, bias=False)
        self.up = nn.Linear(LORA_RANK, outputs, bias=False)
        nn.init.zeros_(self.up.weight)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        result: torch.Tensor = self.base(x) + self.up(self.down(x))
        return result


class Pretrained(nn.Module):
    def __init__(self, lora: bool) -> None:
        import transformers

        super().__init__()
        no_dropout = {"resid_pdrop": 0, "embd_pdrop": 0, "attn_pdrop": 0}
        self.model = transformers.AutoModelForCausalLM.from_pretrained(NAME, **no_dropout)
        if lora:
            self.model.requires_grad_(False)
            blocks: Any = self.model.get_submodule("transformer.h")
            for block in blocks:
                block.attn.c_attn = Adapted(block.attn.c_attn)
                block.mlp.c_fc = Adapted(block.mlp.c_fc)

    def forward(self, tokens: torch.Tensor) -> torch.Tensor:
        logits: torch.Tensor = self.model(tokens, use_cache=False).logits
        return logits.transpose(1, 2)
