"""Notices a DDP wrapper that would send the model's dense gradients behind gradwire's back."""

import gc
import weakref

import torch
from torch.nn.parallel import DistributedDataParallel

from gradwire._member import Member
from gradwire.errors import InvalidArgumentError


def refusal() -> InvalidArgumentError:
    return InvalidArgumentError(
        "the model is wrapped in DistributedDataParallel, which would send dense gradients "
        "besides. Remove the wrapper, or use gradwire.ddp_hook and a plain optimizer"
    )


def refuse_wrapped(model: torch.nn.Module) -> None:
    if any(isinstance(module, DistributedDataParallel) for module in model.modules()):
        raise refusal()


class DdpGuard:
    """A module does not know its wrappers, so they are looked for among all objects."""

    def __init__(self, member: Member, parameters: list[torch.Tensor], is_sized: bool) -> None:
        """`is_sized` says that the trainer has given the world size."""
        self._member = weakref.ref(member)
        self._may_be_early = not (
            is_sized or member.world_size > 1 or torch.distributed.is_initialized()
        )
        self._unchecked = {id(parameter) for parameter in parameters}

    def look_once(self) -> None:
        """Call it at each step. A wrapper that it finds fails at its next forward pass."""
        ours, self._unchecked = self._unchecked, set()
        if not (ours and torch.distributed.is_initialized()):
            return
        if self._may_be_early and (size := torch.distributed.get_world_size()) > 1:
            self._unchecked = ours
            raise InvalidArgumentError(
                f"the process group has {size} ranks, but each would train alone, since it did not "
                "exist when the optimizer was created. Call init_process_group first, or for "
                "separate runs set world_size=1"
            )
        for each in gc.get_objects():
            wrapper = issubclass(type(each), DistributedDataParallel)
            if wrapper and any(id(parameter) in ours for parameter in each.parameters()):
                each.register_forward_pre_hook(self._refuse)

    def _refuse(self, *_: object) -> None:
        if (member := self._member()) is not None and not member.closed:
            raise refusal()
