"""The runs. The small ones have the rate that `--tune` finds best for dense training."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Literal

import torch
from torch import nn, optim

from bench import language
from bench.suite import data, models, pretrained
from bench.suite.lion import Lion


@dataclass(frozen=True)
class Run:
    model: Callable[[], nn.Module]
    data: Callable[[], data.Split]
    optimizer: Callable[..., torch.optim.Optimizer]  # From the parameters and the rate.
    rate: float
    workers: int
    batch: int  # For each worker.
    steps: int
    schedule: Literal["cosine", "linear", "constant"] = "cosine"
    clip: float | None = None
    skewed: bool = False  # Four in five of a worker's rows have its own few labels.
    paces: tuple[float, ...] = ()  # For each worker, if they differ in speed.

    def steps_of(self, rank: int) -> int:
        return round(self.steps * self.paces[rank]) if self.paces else self.steps

    def rate_at(self, step: int) -> float:
        done = step / self.steps
        falling = {"cosine": (1 + math.cos(math.pi * done)) / 2, "linear": 1 - done, "constant": 1}
        return self.rate * min(1, (step + 1) / (self.steps / 20)) * falling[self.schedule]


SGD = partial(optim.SGD, momentum=0.9)
NESTEROV = partial(SGD, nesterov=True, weight_decay=5e-4)
ADAMW = partial(optim.AdamW, betas=(0.9, 0.99), fused=True)
ADAM = partial(optim.Adam, fused=True)
MUON = partial(optim.Muon, adjust_lr_fn="match_rms_adamw")

NORMED_CNN = partial(models.cnn, 16, 32, 64, norm=True)
SMALL_CNN = partial(models.cnn, 8, 16, 64)
CLASSIFIER = partial(models.mlp, 784, 128, 64, 10)
WIDE_CLASSIFIER = partial(models.mlp, 784, 768, 512, 10)
REGRESSOR = partial(models.mlp, data.FEATURES, 128, 128, 4)
AUTOENCODER = partial(models.mlp, 196, 128, 16, 128, 196)
DENOISER = partial(models.mlp, 197, 256, 256, 196)
LSTM = partial(models.Recurrent, nn.LSTM, 96)
GRU = partial(models.Recurrent, nn.GRU, 96)

# gradwire's defaults may be chosen by these.
TUNING = {
    "gpt-adamw": Run(models.gpt, data.code, ADAMW, 0.016, 4, 4, 1200),
    "gpt-adamw-16": Run(models.gpt, data.code, ADAMW, 0.016, 16, 2, 600, clip=1),
    "gpt-muon": Run(models.gpt_of_matrices, data.code, MUON, 0.032, 4, 4, 600, "linear"),
    "normed-cnn-sgd": Run(NORMED_CNN, data.images, NESTEROV, 0.128, 4, 32, 1000),
    "tiny-cnn-sgd": Run(partial(models.cnn, 4, 8), data.images, SGD, 0.064, 8, 16, 400, "constant"),
    "lstm-rmsprop": Run(LSTM, data.letters, optim.RMSprop, 0.016, 2, 16, 1500, "linear", clip=1),
    "words-adagrad": Run(
        models.next_word, data.words, optim.Adagrad, 0.256, 8, 32, 800, "constant"
    ),
    "regression-adam": Run(REGRESSOR, data.measurements, ADAM, 0.064, 2, 512, 1500),
    "autoencoder-lion": Run(AUTOENCODER, data.pixels, Lion, 0.0005, 4, 32, 2000),
    "mlp-sgd-32": Run(CLASSIFIER, data.images, SGD, 0.128, 32, 8, 600),
    "mlp-sgd-skewed": Run(CLASSIFIER, data.images, NESTEROV, 0.128, 8, 16, 1200, skewed=True),
    "cnn-adamw-skewed": Run(SMALL_CNN, data.images, ADAMW, 0.016, 8, 16, 600, skewed=True),
    "regression-sgd": Run(REGRESSOR, data.measurements, SGD, 1.024, 4, 16, 4000, clip=1),
    "wide-cnn-sgd": Run(partial(models.cnn, 16, 32, 512), data.images, SGD, 0.128, 4, 32, 800),
    "wide-mlp-adamw": Run(WIDE_CLASSIFIER, data.images, ADAMW, 0.004, 4, 32, 800),
}

# And are never to be chosen by these.
HELD_OUT = {
    "gpt-lion": Run(models.gpt, data.code, Lion, 0.004, 8, 2, 800, "linear", clip=1),
    "gpt-sgd": Run(models.gpt, data.code, SGD, 1.024, 4, 4, 800, clip=1),
    "gru-adamw": Run(GRU, data.letters, ADAMW, 0.016, 4, 8, 800, clip=1),
    "normed-cnn-adamw": Run(NORMED_CNN, data.images, ADAMW, 0.016, 2, 64, 600, "linear"),
    "cnn-sgd-skewed": Run(SMALL_CNN, data.images, SGD, 0.128, 4, 32, 800, "linear", skewed=True),
    "cnn-rmsprop-24": Run(SMALL_CNN, data.images, optim.RMSprop, 0.008, 24, 4, 500),
    "autoencoder-sgd": Run(AUTOENCODER, data.pixels, SGD, 2.048, 2, 256, 1500, "linear"),
    "wide-words-adamw": Run(
        partial(models.next_word, 256), data.words, ADAMW, 0.016, 4, 64, 600, clip=1
    ),
    "mlp-adam-skewed": Run(CLASSIFIER, data.images, ADAM, 0.004, 4, 32, 1200, skewed=True),
    "diffusion-adamw": Run(DENOISER, data.noisy_pixels, ADAMW, 0.0005, 4, 32, 3000, "constant"),
    "words-adam": Run(models.next_word, data.words, ADAM, 0.032, 16, 16, 600, "linear"),
}


def language_model() -> nn.Module:
    return models.InBfloat16(language.new_model(torch.initial_seed()))


def distilgpt2(lora: bool) -> Callable[[], nn.Module]:
    return lambda: models.InBfloat16(pretrained.Pretrained(lora))


LARGE = {
    "language-10m": Run(language_model, data.tokens, ADAMW, 0.002, 2, 8, 1000),
    "cnn-8m": Run(
        partial(models.cnn, 16, 32, 3072, 1024 + 128), data.images, SGD, 0.128, 4, 32, 1000
    ),
    "fine-tuning": Run(
        distilgpt2(lora=False), pretrained.code, ADAMW, 0.00025, 2, 2, 128, "linear"
    ),
    "lora": Run(distilgpt2(lora=True), pretrained.code, ADAMW, 0.004, 2, 2, 128, "linear"),
}

PACES = (1, 1, 0.5, 0.25)
UNEVEN = {
    f"{name}-uneven": replace(TUNING[name], paces=PACES)
    for name in ("gpt-adamw", "wide-mlp-adamw", "wide-cnn-sgd", "autoencoder-lion")
} | {"language-10m-uneven": replace(LARGE["language-10m"], workers=4, batch=6, paces=PACES)}

GROUPS = {"tuning": TUNING, "held-out": HELD_OUT, "large": LARGE, "uneven": UNEVEN}
RUNS = TUNING | HELD_OUT | LARGE | UNEVEN
