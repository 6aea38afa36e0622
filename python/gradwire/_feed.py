"""Keeps a worker's dealer in step with its rounds."""

from collections.abc import Callable

from gradwire import _core
from gradwire._dealer import Dealer
from gradwire._island_worker import IslandWorker, Worker


class Feed:
    """It does nothing until a sampler has been attached, but for keeping a loaded state."""

    def __init__(self, worker: Worker) -> None:
        self.dealer = Dealer(worker.island.seed if isinstance(worker, IslandWorker) else None)
        self._idling = False
        self._worker = worker
        self._batch_size = self._batches_per_step = 0
        self._loaded = False

    def attach(self, batch_size: int, batches_per_step: int) -> None:
        self._worker.notes()  # Which refuses a job that cannot carry them.
        self._batch_size, self._batches_per_step = batch_size, batches_per_step

    def idle(self, pass_step: Callable[[], bool]) -> bool:
        """Passes a step that has no batch."""
        self._idling = True
        try:
            return pass_step()
        finally:
            self._idling = False

    def before_step(self) -> None:
        if not self._batch_size:
            return
        self.dealer.spend(0 if self._idling else self._batches_per_step)
        step = self._worker.next_step()
        if step.moves_weights or step.takes_gradients:
            self.before_push()

    def before_push(self) -> None:
        if not self._batch_size:
            return
        self.dealer.hear(self._worker.notes().decode())
        steps_due = self._worker.stance()[1]
        self._worker.set_note(
            self.dealer.note(steps_due * self._batches_per_step * self._batch_size)
        )

    def saved(self, own: _core.Worker) -> str:
        if not (self._batch_size or self._loaded):
            return ""
        return self.dealer.saved(
            own.notes().decode() if self._batch_size and not own.closed else ""
        )

    def load(self, saved: str, keeps_hand: bool) -> None:
        if saved:
            self._loaded = True
            self.dealer.load(saved, keeps_hand)
