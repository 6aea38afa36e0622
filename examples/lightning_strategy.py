"""Trains a classifier on Fashion-MNIST with Lightning, in two processes.

python -m examples.lightning_strategy
"""

import argparse

import lightning.pytorch as pl
import torch
from torch import nn
from torch.utils.data import DataLoader

from examples.train import DATA, cnn, load
from gradwire.lightning import Strategy


class Classifier(pl.LightningModule):
    def __init__(self) -> None:
        super().__init__()
        self.net = cnn()

    def training_step(self, batch: list[torch.Tensor]) -> torch.Tensor:
        images, labels = batch
        return nn.functional.cross_entropy(self.net(images), labels)

    def validation_step(self, batch: list[torch.Tensor]) -> None:
        images, labels = batch
        scores = self.net(images)
        self.log("val_loss", nn.functional.cross_entropy(scores, labels), sync_dist=True)
        self.log("accuracy", (scores.argmax(1) == labels).float().mean(), sync_dist=True)

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.AdamW(self.parameters(), lr=0.001)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=1000)
    parser.add_argument("--output", default="fashion-mnist")
    args = parser.parse_args()

    pl.seed_everything(0)
    model = Classifier()
    trainer = pl.Trainer(
        strategy=Strategy(), devices=2, max_steps=args.steps, default_root_dir=args.output
    )
    trainer.fit(model, DataLoader(load(DATA, "train"), 32, shuffle=True))
    trainer.validate(model, DataLoader(load(DATA, "t10k"), 500))


if __name__ == "__main__":
    main()
