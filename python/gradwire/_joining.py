"""Lets torch's `Join` carry ranks with fewer batches to the end of the others' loop."""

import weakref
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed.algorithms.join import Join, Joinable, JoinHook


class Announcer:
    """Tells the ranks that have run out of batches of each step, before it waits for them."""

    def __init__(self, optimizer: Joinable) -> None:
        self._optimizer = weakref.ref(optimizer)
        self.announced = False  # The present step.

    def announce(self) -> None:
        if not self.announced and (optimizer := self._optimizer()) is not None:
            Join.notify_join_context(optimizer)
        self.announced = True


class _Passing(JoinHook):
    def __init__(self, optimizer: Joinable, announcer: Announcer, pass_step: Callable[[], bool]):
        self._optimizer, self._announcer, self._pass_step = optimizer, announcer, pass_step

    def main_hook(self) -> None:
        self._announcer.announced = True  # By the rank whose step it is.
        self._pass_step()

    def post_hook(self, is_last_joiner: bool) -> None:
        Joinable.__init__(self._optimizer)  # Steps after the block need no process group.


class Joining(Joinable):
    _announcer: Announcer

    def _become_joinable(self) -> None:
        Joinable.__init__(self)
        self._announcer = Announcer(self)

    def _pass_step(self) -> bool:
        raise NotImplementedError

    def join_hook(self, **kwargs: Any) -> JoinHook:
        return _Passing(self, self._announcer, self._pass_step)

    @property
    def join_device(self) -> torch.device:
        on_gpu = "gloo" not in dist.get_backend()
        return torch.device("cuda", torch.cuda.current_device()) if on_gpu else torch.device("cpu")

    @property
    def join_process_group(self) -> Any:
        return dist.group.WORLD
