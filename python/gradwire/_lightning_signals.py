"""SIGTERM and Slurm's requeue signal under Lightning, put off until all ranks are at one step."""

from typing import Any

import lightning.pytorch as pl
from lightning.pytorch.utilities.exceptions import SIGTERMException

from gradwire._framework import FrameworkJob
from gradwire._preemption import Vote

_ON_SIGTERM = "_sigterm_notifier_fn"
_ON_REQUEUE = "_slurm_sigusr_handler_fn"


class Signals(pl.Callback):
    """For one `fit`. It must be the last callback, so that its checkpoint has the others' work.

    Lightning's own handlers save a checkpoint, or start a broadcast, wherever a rank happens to be.
    """

    def __init__(self, trainer: pl.Trainer, job: FrameworkJob) -> None:
        self._connector = trainer._signal_connector
        self._job = job
        self._vote = Vote(job.world_size, trainer.strategy.root_device)
        self._requeue = getattr(self._connector, _ON_REQUEUE)
        self._requeue_signal = 0
        self._terminated = self._has_requeued = False
        vars(self._connector).update({_ON_SIGTERM: self._on_sigterm, _ON_REQUEUE: self._on_requeue})

    def release(self) -> None:
        for name in (_ON_SIGTERM, _ON_REQUEUE):
            vars(self._connector).pop(name, None)

    def on_train_batch_end(self, trainer: pl.Trainer, module: pl.LightningModule, *_: Any) -> None:
        if module.automatic_optimization and trainer.fit_loop._should_accumulate():
            return  # No checkpoint holds gradients.
        terminated, requeued = self._vote.exchange([self._terminated, self._requeue_signal != 0])
        if requeued and not self._has_requeued:
            self._has_requeued = True
            self._requeue(self._requeue_signal, None)
        if terminated:
            self._vote.finish()
            self._connector.received_sigterm = True  # Lightning then raises at its next chance.

    def before_closing(self) -> None:
        """Raises on all ranks if a SIGTERM came too late for the last step's vote."""
        self._vote.finish()
        if any(self._job.gather(self._terminated)):
            self._connector.received_sigterm = True
            raise SIGTERMException

    def _on_sigterm(self, *_: Any) -> None:
        self._terminated = True

    def _on_requeue(self, number: int, *_: Any) -> None:
        self._requeue_signal = number
