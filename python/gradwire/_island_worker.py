"""An island's workers as one, with the calls of a single worker."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch.utils.dlpack import from_dlpack

from gradwire import _core
from gradwire._extras import Extras
from gradwire._island_replicas import IslandReplicas, SlicedReplicas
from gradwire._replicas import as_array
from gradwire.errors import MismatchError

Work = Callable[[_core.Worker], Any]

_SUMMED = (
    "bytes_pushed",
    "bytes_pulled",
    "dense_bytes_pushed",
    "dense_bytes_pulled",
    "resends",
)


class IslandWorker:
    """Every rank calls it alike, whether it has a worker or not, and gets the first rank's results.

    Alone, a rank may use the attributes, `stats`, `stance`, `next_step`, `report` and `abandon`.
    """

    def __init__(
        self, replicas: IslandReplicas, extras: Extras, connect: Callable[[], _core.Worker]
    ) -> None:
        self.island = replicas.island
        self.replicas = replicas
        self.closed = False
        self.own: _core.Worker | None = None
        self._extras = extras
        self._replacements = 0

        def join() -> Any:
            if not replicas.has_worker:
                return None
            self.own = w = connect()
            return w.rank, w.world_size, w.exact, w.shares_optimizer, w.hosts_shard

        try:
            facts = self.island.gather(join)[0]
            self.rank, self.world_size, self.exact, self.shares_optimizer, self.hosts_shard = facts
            self.call(lambda _: None)
            self._spread_all()
        except BaseException:
            self.abandon()
            raise

    def call(self, work: Work) -> Any:
        """Runs it on each worker, and then has those agree on how things stand."""

        def report() -> Any:
            if (worker := self.own) is None:
                return None
            result, step = work(worker), worker.next_step()
            following = step.takes_gradients, step.reads_weights, step.moves_weights
            return result, worker.stance(), worker.stats(), following, self._extras.replacements

        reports = [each for each in self.island.gather(report) if each is not None]
        results, stances, stats, following, replacements = zip(*reports, strict=True)
        self._stance = tuple(max(field) for field in zip(*stances, strict=True))
        if len(reports) > 1 and self.own is not None:
            self.own.align(*self._stance)
        self._stats = _merged(stats)
        self._next = _core.NextStep(*(any(field) for field in zip(*following, strict=True)))
        if len({each["round"] for each in stats}) > 1 or len(set(map(tuple, following))) > 1:
            self._look_again()
        if replacements[0] != self._replacements:
            self._replacements = replacements[0]
            self.replicas.spread(every=True)
            self._share_extras(whole=True)
        return results[0]

    def _look_again(self) -> None:
        """The first worker may have just taken up another's round, or its number of steps."""

        def look() -> Any:
            assert self.own is not None
            return self.own.stats(), self.own.next_step().moves_weights

        stats, moves = self.island.lead(look)
        self._stats.update(round=stats["round"], steps=stats["steps"])
        self._next = _core.NextStep(self._next.takes_gradients, self._next.reads_weights, moves)

    def stats(self) -> dict[str, float]:
        return dict(self._stats)

    def stance(self) -> tuple[Any, ...]:
        return self._stance

    def next_step(self) -> _core.NextStep:
        return self._next

    def report(self, name: str, value: float) -> None:
        if self.own is not None:
            self.own.report(name, value)

    def begin_step(
        self,
        arrays: Sequence[Any],
        group_of: Sequence[int],
        groups: Sequence[Sequence[float]],
        scale: float | None,
    ) -> _core.StepOrder:
        def begin(worker: _core.Worker) -> Any:
            order = worker.begin_step(arrays, group_of, groups, scale)
            return (
                order.source.value,
                order.learning_rates,
                order.decay_scale,
                order.weights_written,
            )

        if self._next.reads_weights:
            self.replicas.collect()
        with self._mending():
            if self._next.moves_weights:
                self._prepare()
            source, rates, decay_scale, written = self.call(begin)
        if written:
            self.replicas.spread()
        return _core.StepOrder(_core.StepSource(source), rates, decay_scale, written)

    def end_local_step(self, untrained: Sequence[int]) -> None:
        moves = self._next.moves_weights
        self.replicas.collect()
        self.call(lambda worker: worker.end_local_step(untrained))
        if moves:
            self.replicas.spread()

    def means(self, count: int) -> list[Any]:
        means: list[Any] = [] if self.own is None else self.own.means(count)
        rates = self.island.lead(lambda: [each and each[1] for each in means])
        means = means or [
            None if rate is None else (torch.empty_like(replica).view(-1), rate)
            for rate, replica in zip(rates, self.replicas.tensors, strict=True)
        ]
        self.island.broadcast([each[0] for each in means if each is not None])
        return means

    def average_gradients(self, array: Any) -> None:
        flat = from_dlpack(array)
        first = self.island.index == 0
        self.call(lambda worker: worker.average_gradients(as_array(flat)) if first else None)
        self.island.broadcast([flat])

    def pooling(self) -> _core.Pooling:
        return _core.Pooling(self.call(lambda worker: worker.pooling().value))

    def pool_moments(self, rows: Sequence[int], means: Any, additions: Any) -> bool:
        both = [from_dlpack(means), from_dlpack(additions)]
        changed = self.call(lambda worker: worker.pool_moments(rows, *map(as_array, both)))
        if changed:
            self.island.broadcast(both)
        return bool(changed)

    def set_momentum(self, position: int, array: Any) -> None:
        self.call(lambda worker: worker.set_momentum(position, array))

    def notes(self) -> bytes:
        return bytes.fromhex(self.call(lambda worker: worker.notes().hex()))

    def set_note(self, note: str) -> None:
        self.call(lambda worker: worker.set_note(note))

    def sync(self) -> None:
        self.move_weights(_core.Worker.sync)

    def flush(self) -> None:
        self.move_weights(_core.Worker.flush)

    def checkpoint(self) -> bool:
        return bool(self.move_weights(_core.Worker.checkpoint))

    def close(self, finished: bool) -> None:
        """After an exception, the other ranks may be anywhere."""
        try:
            if finished and not self.closed:
                self.move_weights(lambda worker: worker.close(True))
        finally:
            self.abandon()

    def abandon(self) -> None:
        self.closed = True
        if self.own is not None:
            self.own.abandon()

    def move_weights(self, work: Work, prepares: bool = True) -> Any:
        """For any call outside a step in which the workers may read and write them."""
        self.replicas.collect(every=True)
        with self._mending():
            if prepares:
                self._prepare()
            result = self.call(work)
        self._spread_all()
        return result

    def _prepare(self) -> None:
        if isinstance(self.replicas, SlicedReplicas):
            self.call(_core.Worker.prepare)

    @contextlib.contextmanager
    def _mending(self) -> Iterator[None]:
        """With this error, the workers may have put the job's weights back."""
        try:
            yield
        except MismatchError:
            self.replicas.spread()
            raise

    def _spread_all(self) -> None:
        self.replicas.spread(every=True)
        self._share_extras(whole=False)

    def _share_extras(self, whole: bool) -> None:
        first = self.island.index == 0
        extras = self.island.share(self._extras.read(whole) if first else None)
        if not first:
            self._extras.write(extras, whole)


def _merged(stats: Sequence[dict[str, float]]) -> dict[str, float]:
    merged = {**stats[0], **{key: sum(each[key] for each in stats) for key in _SUMMED}}
    real = merged["bytes_pushed"] + merged["bytes_pulled"]
    dense = merged["dense_bytes_pushed"] + merged["dense_bytes_pulled"]
    merged["compression_ratio"] = dense / real if real else 0
    merged["residual_norm"] = sum(each["residual_norm"] ** 2 for each in stats) ** 0.5
    return merged


Worker = _core.Worker | IslandWorker
