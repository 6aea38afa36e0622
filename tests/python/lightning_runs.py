"""What each rank does in test_lightning.py."""

import os
import signal

import lightning.pytorch as pl
import numpy as np
import schedulefree
import torch
from lightning.pytorch.callbacks import (
    EMAWeightAveraging,
    ModelCheckpoint,
    StochasticWeightAveraging,
)
from lightning.pytorch.loggers import Logger
from lightning.pytorch.plugins import MixedPrecision
from lightning.pytorch.plugins.environments import SLURMEnvironment
from lightning.pytorch.trainer.connectors import signal_connector
from lightning.pytorch.tuner import Tuner
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import gradwire
from forked_ranks import copy_of
from gradwire.lightning import Strategy


def rank():
    return int(os.environ.get("RANK", 0))


def loader(count, seed):
    x = torch.randn(count, 20, generator=torch.Generator().manual_seed(seed))
    return DataLoader(TensorDataset(x, x[:, :5].sin()), 8)


class Regression(pl.LightningModule):
    """`mishaps` says what goes wrong on rank 1, by step."""

    def __init__(
        self, seed=0, norm=False, optimizer="adamw", manual=None, mishaps=None, clamp=None
    ):
        super().__init__()
        torch.manual_seed(seed)
        middle = nn.BatchNorm1d(64) if norm else nn.Identity()
        self.net = nn.Sequential(nn.Linear(20, 64), middle, nn.Tanh(), nn.Linear(64, 5))
        self.kind, self.manual, self.clamp = optimizer, manual, clamp
        self.automatic_optimization = manual is None
        self.mishaps = (rank() == 1 and mishaps) or {}
        self.losses, self.rates, self.norms, self.validated, self.stepped = [], [], [], {}, {}

    def training_step(self, batch, _):
        loss = nn.functional.mse_loss(self.net(batch[0]), batch[1])
        self.losses.append(loss.item())
        mishap = self.mishaps.get(str(self.global_step))
        if mishap == "error":
            raise RuntimeError("a bad batch")
        if mishap in ("SIGTERM", "SIGUSR1"):
            signal.raise_signal(signal.Signals[mishap])
        if self.manual:
            optimizer = self.optimizers(use_pl_optimizer=self.manual != "raw")
            optimizer.zero_grad()
            self.manual_backward(loss)
            optimizer.step()
            self.lr_schedulers().step()
        return loss * torch.inf if mishap == "overflow" else loss

    def configure_gradient_clipping(self, *args, **kwargs):
        before = nn.utils.get_total_norm([p.grad for p in self.parameters() if p.grad is not None])
        super().configure_gradient_clipping(*args, **kwargs)
        after = nn.utils.get_total_norm([p.grad for p in self.parameters() if p.grad is not None])
        self.norms.append((before.item(), after.item()))

    def on_train_batch_start(self, *_):
        if self.kind == "schedule-free":
            self.optimizers().train()

    def on_train_batch_end(self, *_):
        if self.clamp:
            self.net[0].weight.data.clamp_(-self.clamp, self.clamp)
        self.rates.append(self.trainer.optimizers[0].param_groups[0]["lr"])
        self.stepped[self.global_step] = copy_of(self)

    def on_validation_start(self):
        if self.kind == "schedule-free" and self.trainer.state.fn == "fit":
            self.optimizers().eval()
        self.validated[self.global_step] = copy_of(self)

    def validation_step(self, batch, _):
        self.log("val_loss", nn.functional.mse_loss(self.net(batch[0]), batch[1]), sync_dist=True)

    def on_train_end(self):
        self.ended = copy_of(self)

    def configure_optimizers(self):
        if self.kind == "two":
            return [torch.optim.AdamW(layer.parameters()) for layer in self.net[::3]]
        if self.kind == "schedule-free":
            return schedulefree.AdamWScheduleFree(self.parameters(), lr=0.01, eps=1e-4)
        if self.kind == "sgd":
            optimizer = torch.optim.SGD(self.parameters(), lr=0.05, momentum=0.9)
        else:
            optimizer = torch.optim.AdamW(self.parameters(), lr=0.01, eps=1e-4)
        schedule = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.97)
        if self.kind == "numpy":
            schedule = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: np.cos(step / 20))
        return {"optimizer": optimizer, "lr_scheduler": {"scheduler": schedule, "interval": "step"}}


class Notebook(Logger):
    name = version = "notebook"

    def __init__(self):
        super().__init__()
        self.entries = []

    def log_metrics(self, metrics, step=None):
        self.entries.append(metrics)

    def log_hyperparams(self, params):
        pass


class SaveToOwnDisk(pl.Callback):
    """ModelCheckpoint would give every rank the same folder."""

    def __init__(self, folder):
        self.folder = folder.format(rank=rank())

    def on_train_epoch_end(self, trainer, _):
        trainer.save_checkpoint(f"{self.folder}/{trainer.global_step}.ckpt")


def under_slurm():
    """Gives this rank srun's variables. Returns the list that stands in for scontrol."""
    size = os.environ["WORLD_SIZE"]
    step = {"PROCID": rank(), "NODEID": rank(), "NTASKS": size, "STEP_NUM_TASKS": size}
    job = {"JOB_ID": 7, "NTASKS_PER_NODE": 1, "LOCALID": 0}
    os.environ.update({f"SLURM_{name}": str(value) for name, value in {**step, **job}.items()})
    assert SLURMEnvironment.detect()
    commands = []
    signal_connector.call = lambda command: commands.append(command) or 0
    return commands


def fit(
    options=None,
    stock=False,
    module=None,
    own_seed=False,
    scaler=False,
    checkpoints=None,
    own_disk=None,
    resume=None,
    runs=1,
    tune=False,
    slurm=False,
    weights_only=None,
    environment=None,
    averaging=None,
    **arguments,
):
    """An epoch has 5 batches on each of two ranks, so it ends between two exchanges."""
    os.environ.update(environment or {})
    commands = slurm and under_slurm()
    reported, broadcasts = [], []
    report, broadcast = gradwire.Optimizer.report, torch.distributed._broadcast_coalesced
    gradwire.Optimizer.report = lambda self, loss: (reported.append(loss), report(self, loss=loss))
    torch.distributed._broadcast_coalesced = lambda *a: (broadcasts.append(1), broadcast(*a))

    model = Regression(rank() if own_seed else 0, **(module or {}))
    callbacks = [ModelCheckpoint(**checkpoints)] if checkpoints else []
    if averaging:
        swa = averaging == "swa"
        averager = (
            StochasticWeightAveraging(0.01, 1, device=None)
            if swa
            else EMAWeightAveraging(decay=0.8)
        )
        callbacks.append(averager)
    plugins = [MixedPrecision("16-mixed", "cpu", torch.amp.GradScaler("cpu", 1024))] * scaler
    trainer = pl.Trainer(
        accelerator="cpu",
        devices=1,
        num_nodes=int(os.environ.get("WORLD_SIZE", 1)),
        strategy="ddp" if stock else Strategy(**(options or {})),
        callbacks=callbacks + ([SaveToOwnDisk(own_disk)] if own_disk else []),
        plugins=plugins,
        logger=Notebook(),
        log_every_n_steps=1,
        enable_checkpointing=bool(checkpoints),
        enable_progress_bar=False,
        enable_model_summary=False,
        **{"max_epochs": 3, **arguments},
    )
    if tune:
        Tuner(trainer).lr_find(model, loader(80, 0), num_training=12, update_attr=False)
        model.losses.clear()
    for _ in range(runs):
        path = resume and resume.format(rank=rank())
        try:
            trainer.fit(
                model, loader(80, 0), loader(16, 1), ckpt_path=path, weights_only=weights_only
            )
        except SystemExit:
            return {"stopped_at": trainer.global_step}
        trainer.fit_loop.max_epochs *= 2
    (scores,) = trainer.validate(model, loader(16, 1), verbose=False)
    return {
        "weights": copy_of(model),
        "average": averaging and [each.detach() for each in averager._average_model.parameters()],
        "parameters": [each.detach() for each in model.parameters()],
        "commands": commands,
        "logs": trainer.logger.entries,
        "reported": reported,
        "broadcasts": len(broadcasts),
        "scale": scaler and trainer.precision_plugin.scaler.get_scale(),
        **scores,
        **{
            name: getattr(model, name)
            for name in ("losses", "rates", "norms", "validated", "stepped", "ended")
        },
    }
