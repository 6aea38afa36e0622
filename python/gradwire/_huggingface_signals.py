"""SIGTERM under Hugging Face's `Trainer`, where something handles it and the process lives on."""

import signal
import threading
from types import FrameType
from typing import Any

import transformers
from transformers.trainer_jit_checkpoint import JITCheckpointCallback

from gradwire._framework import FrameworkJob
from gradwire._preemption import Vote


class Signals(transformers.TrainerCallback):
    """Tells a run that was stopped by SIGTERM from one that has finished, or stopped early.

    It also takes over `enable_jit_checkpoint`, whose callback saves at a step of each rank's own.
    """

    def __init__(self, trainer: transformers.Trainer, job: FrameworkJob) -> None:
        self._job = job
        self._vote = Vote(job.world_size, trainer.args.device)
        self._saves = trainer.args.enable_jit_checkpoint
        self._received = False
        self._theirs: Any = None  # The handler that ours is in front of.
        if stock := trainer.pop_callback(JITCheckpointCallback):
            stock.on_train_end(None, None, None)  # Takes its handler away.

    def on_train_begin(self, *_: Any, **__: Any) -> None:
        """It is the last callback, so the others have installed their handlers."""
        self.release()
        self._received = False
        theirs = signal.getsignal(signal.SIGTERM)
        in_main = threading.current_thread() is threading.main_thread()
        if in_main and (callable(theirs) or self._saves):
            self._theirs = signal.signal(signal.SIGTERM, self._on_sigterm)

    def on_step_end(
        self, args: Any, state: Any, control: transformers.TrainerControl, **_: Any
    ) -> None:
        if self._saves and self._vote.exchange([self._received]) == [True]:
            control.should_save = control.should_training_stop = True

    def terminated(self) -> bool:
        """Whether any rank has had a SIGTERM in this run. All ranks ask at its end."""
        self._vote.finish()
        return any(self._job.gather(self._received))

    def release(self) -> None:
        if self._theirs is not None and signal.getsignal(signal.SIGTERM) == self._on_sigterm:
            signal.signal(signal.SIGTERM, self._theirs)
        self._theirs = None

    def _on_sigterm(self, number: int, frame: FrameType | None) -> None:
        self._received = True
        if callable(self._theirs) and not self._saves:
            self._theirs(number, frame)
