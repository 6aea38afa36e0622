"""Has Lightning's callbacks that average weights read the job's, so that all ranks' agree."""

from collections.abc import Iterator
from typing import Any

import lightning.pytorch as pl
from lightning.pytorch.callbacks import StochasticWeightAveraging, WeightAveraging

from gradwire._framework import FrameworkJob


class Viewing(pl.Callback):
    """One goes before such a callback, to show the job's weights, and one after it."""

    def __init__(self, job: FrameworkJob, averaging: pl.Callback, shows: bool) -> None:
        self._job = job
        self._each_step = isinstance(averaging, WeightAveraging)
        self._shows = shows

    def on_train_batch_end(self, trainer: pl.Trainer, *_: Any) -> None:
        if self._each_step and not trainer.fit_loop._should_accumulate():
            self._job.view(self._shows)

    def on_train_epoch_end(self, *_: Any) -> None:
        if self._each_step:
            self._job.view(self._shows)

    def on_train_epoch_start(self, *_: Any) -> None:
        if not self._each_step:
            self._job.view(self._shows)


def with_viewing(callbacks: list[pl.Callback], job: FrameworkJob) -> Iterator[pl.Callback]:
    for each in callbacks:
        if isinstance(each, WeightAveraging | StochasticWeightAveraging):
            yield from (Viewing(job, each, shows=True), each, Viewing(job, each, shows=False))
        else:
            yield each
