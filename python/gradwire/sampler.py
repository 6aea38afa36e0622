"""Divides a data set among the workers of a job, however they differ, come and go."""

import functools
import itertools
import random
import warnings
from collections.abc import Iterator, Sized

import torch

from gradwire._dealer import ENDLESS
from gradwire.errors import InvalidArgumentError
from gradwire.optimizer import Optimizer


class Sampler(torch.utils.data.Sampler[list[int]]):
    """A `DataLoader`'s `batch_sampler`. One pass over it is this rank's share of all the epochs.

    Each sample goes to one worker in each epoch. Its position is part of the optimizer's state.
    All workers must give the same data set, `epochs`, `shuffle` and `seed`.

    Args:
        dataset: Only its length is used.
        optimizer: Its steps tell which batches have been trained on.
        batch_size: For each rank of this worker.
        epochs: With None, it never ends.
        batches_per_step: For gradient accumulation.
    """

    def __init__(
        self,
        dataset: Sized,
        optimizer: Optimizer,
        batch_size: int,
        epochs: int | None = None,
        *,
        batches_per_step: int = 1,
        shuffle: bool = True,
        seed: int = 0,
    ) -> None:
        if not isinstance(optimizer, Optimizer):
            raise TypeError(
                f"the sampler needs gradwire's optimizer, not {type(optimizer).__name__}"
            )
        counts = {
            "the data set's length": len(dataset),
            "batch_size": batch_size,
            "epochs": 1 if epochs is None else epochs,
            "batches_per_step": batches_per_step,
        }
        for name, count in counts.items():
            if not isinstance(count, int) or count < 1:
                raise InvalidArgumentError(
                    f"{name} is {count!r}, but must be a whole number from 1"
                )
        self._optimizer = optimizer
        self._feed = optimizer._feed
        self._length = len(dataset)
        self._end = ENDLESS if epochs is None else min(epochs * self._length, ENDLESS)
        self._seed = seed if shuffle else None
        self._order = functools.lru_cache(maxsize=2)(self._shuffled)
        island = optimizer._island
        self._index, self._ranks = (island.index, island.size) if island else (0, 1)
        self._count = batch_size * self._ranks
        self._feed.attach(self._count, batches_per_step)

    @property
    def epoch(self) -> float:
        """How many epochs all workers together have trained. It is the same on each of them."""
        return self._feed.dealer.finished / self._length

    def __iter__(self) -> Iterator[list[int]]:
        optimizer = self._optimizer
        first_step = optimizer.steps
        founder = (optimizer.rank, optimizer.world_size) if first_step == 0 else None
        self._feed.dealer.start(self._end, founder)
        while positions := self._draw():
            if positions[0] == 0 and first_step > 0:
                warnings.warn(
                    f"the job is at step {first_step}, but the sampler starts from its first "
                    "epoch. Load the optimizer's saved state to go on where it was",
                    stacklevel=2,
                )
            # Every rank of an island needs a sample, so the very last batch may repeat some.
            filled = list(
                itertools.islice(itertools.cycle(positions), max(len(positions), self._ranks))
            )
            yield [self._sample_at(each) for each in filled[self._index :: self._ranks]]

    def _draw(self) -> list[int]:
        """A worker that joins has no samples until it has asked in a round."""
        while (positions := self._feed.dealer.draw(self._count)) is None:
            if not self._feed.idle(self._optimizer._pass_step):
                raise InvalidArgumentError("the sampler cannot be used within a step's closure")
        return positions

    def _shuffled(self, epoch: int) -> torch.Tensor:
        seed = random.Random(f"{self._seed} {epoch}").getrandbits(63)
        return torch.randperm(self._length, generator=torch.Generator().manual_seed(seed))

    def _sample_at(self, position: int) -> int:
        epoch, offset = divmod(position, self._length)
        return offset if self._seed is None else int(self._order(epoch)[offset])
