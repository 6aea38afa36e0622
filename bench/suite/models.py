"""The suite's own models."""

import itertools

import torch
from torch import nn

from bench import transformer
from bench.suite.data import WORDS


def gpt() -> nn.Module:
    return transformer.Transformer(width=64)


def gpt_of_matrices() -> nn.Module:
    """Muon takes nothing else."""
    model = gpt()
    for each in model.parameters():
        each.requires_grad_(each.dim() == 2)
    return model


def mlp(*widths: int) -> nn.Module:
    layers: list[nn.Module] = [nn.Flatten()]
    for inputs, outputs in itertools.pairwise(widths):
        layers += [nn.Linear(inputs, outputs), nn.SiLU()]
    return nn.Sequential(*layers[:-1])


def cnn(first: int, second: int, *hidden: int, norm: bool = False) -> nn.Module:
    layers: list[nn.Module] = []
    for inputs, outputs in [(1, first), (first, second)]:
        layers.append(nn.Conv2d(inputs, outputs, 3, stride=2, padding=1))
        layers += [nn.BatchNorm2d(outputs), nn.ReLU()] if norm else [nn.ReLU()]
    return nn.Sequential(*layers, mlp(second * 7 * 7, *hidden, 10))


class Recurrent(nn.Module):
    def __init__(self, cell: type[nn.LSTM | nn.GRU], width: int) -> None:
        super().__init__()
        self.tokens = nn.Embedding(transformer.VOCABULARY, 32)
        self.cell = cell(32, width, batch_first=True)
        self.head = nn.Linear(width, transformer.VOCABULARY)

    def forward(self, tokens: torch.Tensor) -> torch.Tensor:
        logits: torch.Tensor = self.head(self.cell(self.tokens(tokens))[0])
        return logits.transpose(1, 2)


def next_word(width: int = 48) -> nn.Module:
    embedding = nn.Embedding(WORDS, 32)
    nn.init.normal_(embedding.weight, std=0.1)
    return nn.Sequential(embedding, mlp(3 * 32, width, WORDS))


class InBfloat16(nn.Module):
    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, inputs: torch.Tensor) -> torch.Tensor:
        with torch.autocast("cpu", torch.bfloat16):
            outputs: torch.Tensor = self.model(inputs)
        return outputs.float()
