"""The suite's data. Each function gives the rows for training and those that are held out."""

import gzip
import re
from collections import Counter
from functools import cache

import torch
from torch import nn

from bench import language, transformer
from examples.train import DATA, load

Rows = tuple[torch.Tensor, ...]
Split = tuple[Rows, Rows]

WORDS = 2048
FEATURES = 32


def dictionary(characters: int) -> str:
    with gzip.open(language.DICTIONARY, "rt", errors="replace") as file:
        return " ".join(file.read(characters).split())


def held_apart(count: int, *columns: torch.Tensor) -> Split:
    order = torch.randperm(len(columns[0]), generator=torch.Generator().manual_seed(0))
    return tuple(c[order[count:]] for c in columns), tuple(c[order[:count]] for c in columns)


def next_tokens(rows: torch.Tensor) -> Rows:
    return rows[:, :-1], rows[:, 1:]


@cache
def images() -> Split:
    return load(DATA, "train").tensors, load(DATA, "t10k").tensors


@cache
def pixels() -> Split:
    """Images of 14 by 14, as their own targets."""
    train, held_out = (nn.functional.avg_pool2d(each[0], 2).flatten(1) for each in images())
    return (train, train), (held_out, held_out)


@cache
def noisy_pixels() -> Split:
    """Such images with noise, and its level in a last column. The target is the noise."""
    generator = torch.Generator().manual_seed(0)

    def noisy(clean: torch.Tensor) -> Rows:
        noise = torch.randn(clean.shape, generator=generator)
        angle = torch.rand(len(clean), 1, generator=generator) * torch.pi / 2
        return torch.cat([angle.cos() * clean + angle.sin() * noise, angle], 1), noise

    train, held_out = (each[0] for each in pixels())
    return noisy(train.repeat(3, 1)), noisy(held_out)


@cache
def code() -> Split:
    held_out = transformer.windows(held_out=True)
    sample = held_out[torch.linspace(0, len(held_out) - 1, 2048).long()]
    return next_tokens(transformer.windows(held_out=False)), next_tokens(sample)


@cache
def letters() -> Split:
    codes = torch.tensor(list(dictionary(8_000_000).encode("ascii", "replace")))
    return held_apart(2048, *next_tokens(codes.unfold(0, 25, 25)))


@cache
def words() -> Split:
    """Three words, and the one that follows. All but the most common are word 0."""
    text = re.findall(r"[a-z]+", dictionary(8_000_000).lower())
    common = {word: i for i, (word, _) in enumerate(Counter(text).most_common(WORDS - 1), 1)}
    rows = torch.tensor([common.get(word, 0) for word in text]).unfold(0, 4, 1)
    return held_apart(16384, rows[:, :3], rows[:, 3])


@cache
def measurements() -> Split:
    """What a random network makes of features of unequal scale, with some noise."""
    generator = torch.Generator().manual_seed(0)
    x, first, second, noise = (
        torch.randn(shape, generator=generator)
        for shape in [(500_000, FEATURES), (FEATURES, 64), (64, 4), (500_000, 4)]
    )
    x *= torch.logspace(0, -1, FEATURES)
    return held_apart(16384, x, (x @ first / 2).tanh() @ second / 6 + 0.2 * noise)


@cache
def tokens() -> Split:
    language.prepare()
    rows = torch.load(language.TOKENS).long()
    return next_tokens(rows[language.HELD_OUT_ROWS :]), next_tokens(rows[: language.HELD_OUT_ROWS])
