"""Signals reach each rank at a moment of its own. This has all ranks act on them at one step."""

from collections.abc import Sequence

import torch
import torch.distributed as dist


class Vote:
    """Tells all ranks, at the same call, which of some events has happened to any of them.

    The votes travel between two calls, so that no step waits for the network.
    """

    def __init__(self, world_size: int, device: torch.device) -> None:
        self._alone = world_size == 1
        self._device = device
        self._pending: tuple[dist.Work, torch.Tensor] | None = None

    def exchange(self, happened: Sequence[bool]) -> list[bool]:
        """Casts this rank's votes, and returns the outcome of the last call's."""
        if self._alone:
            return list(happened)
        outcome = self.finish() or [False] * len(happened)
        votes = torch.tensor(happened, dtype=torch.uint8, device=self._device)
        self._pending = dist.all_reduce(votes, dist.ReduceOp.MAX, async_op=True), votes
        return outcome

    def finish(self) -> list[bool]:
        """Waits for the outcome of the last call's votes. Empty if there are none."""
        if self._pending is None:
            return []
        (work, votes), self._pending = self._pending, None
        work.wait()
        return [bool(each) for each in votes.tolist()]
