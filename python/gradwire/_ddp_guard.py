"""Keeps a DDP wrapper from sending dense gradients between the workers."""

import gc

import torch
from torch.nn.parallel import DistributedDataParallel
from torch.utils.hooks import RemovableHandle

from gradwire.errors import InvalidArgumentError


def _keep_local(ddp: DistributedDataParallel, _: object) -> None:
    ddp.require_backward_grad_sync = ddp.require_forward_param_sync = False


class DdpGuard:
    """A module does not know its wrappers, so they are looked for among all objects."""

    def __init__(self, parameters: list[torch.Tensor], world_size: int, is_sized: bool) -> None:
        """`is_sized` says that the trainer has given the world size."""
        self._world_size = world_size
        self._may_be_early = not (is_sized or world_size > 1 or torch.distributed.is_initialized())
        self._unchecked = {id(parameter) for parameter in parameters}
        self._replaced: dict[DistributedDataParallel, RemovableHandle] = {}

    def replace(self, ddp: DistributedDataParallel) -> None:
        """Until `release`, it only passes calls on to its module."""
        if ddp.process_group.size() > self._world_size:
            raise InvalidArgumentError(
                f"the model is under DDP on {ddp.process_group.size()} ranks, and the job has "
                f"{self._world_size} workers. To make those ranks one worker, give "
                "gradwire.Optimizer the wrapper in place of its module"
            )
        if ddp not in self._replaced:
            self._replaced[ddp] = ddp.register_forward_pre_hook(_keep_local)

    def release(self) -> None:
        while self._replaced:
            ddp, hook = self._replaced.popitem()
            hook.remove()
            ddp.require_backward_grad_sync = ddp.require_forward_param_sync = True

    def look_once(self) -> None:
        """Call it at each step."""
        if self._unchecked and torch.distributed.is_initialized():
            self._look()
        self._unchecked = set()

    def _look(self) -> None:
        if self._may_be_early and (size := torch.distributed.get_world_size()) > 1:
            raise InvalidArgumentError(
                f"the process group has {size} ranks, but each would train alone, since it did not "
                "exist when the optimizer was created. Call init_process_group first, or for "
                "separate runs set world_size=1"
            )
        for each in gc.get_objects():
            wrapper = issubclass(type(each), DistributedDataParallel)
            if wrapper and any(id(parameter) in self._unchecked for parameter in each.parameters()):
                self.replace(each)
