"""Works out from a model's wrappers whether this process is a worker, or one rank of an island."""

from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

from gradwire import _core
from gradwire._island import Island
from gradwire._replicas import is_sliced
from gradwire.errors import InvalidArgumentError


class Placement(NamedTuple):
    model: torch.nn.Module  # Without the wrappers of an island, which would change its names.
    island: Island | None = None
    sliced: bool = False  # Under FSDP.
    replaced: DistributedDataParallel | None = None  # Each of its ranks is a worker.


def place(model: torch.nn.Module, options: _core.Options) -> Placement:
    """For an island, it completes `options`. All ranks of the default group may have to call it."""
    _refuse_first_fsdp(model)
    inner = _uncompiled(model)
    ddp = inner if isinstance(inner, DistributedDataParallel) else None
    sliced = [each for each in inner.parameters() if is_sliced(each)]
    if ddp is None and not sliced:
        return Placement(model)
    if ddp is not None:
        inner = _uncompiled(ddp.module)
    group = _group_of(sliced) if ddp is None else ddp.process_group
    device = next(inner.parameters()).device
    island = Island(group, torch.device("cpu") if "gloo" in dist.get_backend(group) else device)
    if not _number(island, options, sliced=bool(sliced)):
        return Placement(inner, replaced=ddp)
    if options.weight is None and island.size > 1:
        options.weight = island.size
    return Placement(inner, island if sliced or island.size > 1 else None, bool(sliced))


def _uncompiled(model: torch.nn.Module) -> torch.nn.Module:
    return model._modules.get("_orig_mod") or model


def _refuse_first_fsdp(model: torch.nn.Module) -> None:
    if any(hasattr(each, "_fsdp_wrapped_module") for each in model.modules()):
        raise InvalidArgumentError(
            "the model is under FullyShardedDataParallel, which hides its parameters. Use FSDP2, "
            "torch.distributed.fsdp.fully_shard"
        )


def _group_of(sliced: list[Any]) -> Any:
    mesh = sliced[0].device_mesh
    if any(each.device_mesh != mesh for each in sliced):
        raise InvalidArgumentError("an island's parameters must all be on one device mesh")
    return (mesh if mesh.ndim == 1 else mesh._flatten()).get_group()


def _number(island: Island, options: _core.Options, sliced: bool) -> bool:
    """Gives an island its rank among the workers. False if its ranks are workers themselves."""
    if len(set(island.gather(lambda: options.rank))) > 1:
        if sliced:
            raise InvalidArgumentError(
                "the ranks of a model under FSDP are one worker, so give them all the same rank"
            )
        return False
    if options.rank is not None:
        if options.world_size is None:
            raise InvalidArgumentError("an island with a rank needs world_size too, in islands")
        return True
    rank, count = 0, 1
    if (site := _core.Launch.of_site()) is not None:
        if island.size < dist.get_world_size():
            raise InvalidArgumentError(
                f"a site is one worker, but the model is on {island.size} of this one's "
                f"{dist.get_world_size()} ranks. Wrap it on all of them"
            )
        rank, count = site.rank, site.world_size
    elif island.size < dist.get_world_size():
        leaders: list[Any] = [None] * dist.get_world_size()
        own = dist.get_global_rank(island.group, 0)
        dist.all_gather_object(leaders, own)
        rank, count = sorted(set(leaders)).index(own), len(set(leaders))
    elif not sliced and options.world_size != 1:
        return False
    options.rank, options.world_size = rank, options.world_size or count
    return True
