"""Pools the second moments of torch's adaptive optimizers with those of the other workers."""

from typing import Any

import torch
from torch import optim

from gradwire import _core
from gradwire._combined import Combined
from gradwire._island_worker import Worker
from gradwire._replicas import Replicas, as_array, is_sliced, local, own_range, plain, real

_KEYS = (
    ((optim.Adam, optim.AdamW, optim.NAdam, optim.RAdam, optim.SparseAdam), "exp_avg_sq"),
    (optim.RMSprop, "square_avg"),
    (optim.Adagrad, "sum"),
)


def _key_of(optimizer: optim.Optimizer, group: dict[str, Any]) -> str | None:
    """A centered RMSprop subtracts from its moment, which therefore must not shrink."""
    owner = optimizer.owner_of(group) if isinstance(optimizer, Combined) else optimizer
    keys = (key for kinds, key in _KEYS if isinstance(owner, kinds))
    return None if group.get("centered") else next(keys, None)


def _row_means(moment: torch.Tensor) -> torch.Tensor:
    values = real(moment)
    return values if values.dim() == 1 else values.mean(tuple(range(1, values.dim())))


def _change_rows(moment: torch.Tensor, changes: torch.Tensor) -> None:
    row, own = moment.numel() // len(moment), own_range(moment)
    scales, additions = changes[:, own.start // row : own.stop // row].to(moment.device)
    rows = local(moment).view(-1, row) if is_sliced(moment) else real(moment)
    rows.transpose(0, -1).mul_(scales).add_(additions)


def _change_elements(moment: torch.Tensor, changes: torch.Tensor) -> None:
    own = own_range(moment)
    values = local(moment) if is_sliced(moment) else real(moment)
    scales, additions = changes[:, own.start : own.start + values.numel()].to(moment.device)
    values.mul_(scales.view(values.shape)).add_(additions.view(values.shape))


def pool_moments(worker: Worker, optimizer: optim.Optimizer, replicas: Replicas) -> None:
    """For the end of a local step. Most of the time nothing is due."""
    groups = [(g, key) for g in optimizer.param_groups if (key := _key_of(optimizer, g))]
    if not groups or (pooling := worker.pooling()) is _core.Pooling.NONE:
        return
    by_row = pooling is _core.Pooling.BY_ROW
    rows, state = [0] * len(replicas.parameters), optimizer.state
    moments: dict[int, torch.Tensor] = {}
    for group, key in groups:
        for i in replicas.positions(group):
            parameter = replicas.parameters[i]
            if parameter.dim() == 0 or parameter.numel() == 0:
                continue
            moment = state.get(parameter, {}).get(key)
            if isinstance(moment, torch.Tensor) and moment.shape == parameter.shape:
                moments[i] = moment
                rows[i] = len(moment) if by_row else real(moment).numel()
    if not moments:
        return
    device = next(iter(moments.values())).device
    both = torch.zeros(2, sum(rows), device=device)
    means = both[0].split(rows)
    for i, moment in moments.items():
        means[i].copy_(plain(_row_means(moment) if by_row else moment, device).view(-1))
    both = both.cpu()
    if not worker.pool_moments(rows, as_array(both[0]), as_array(both[1])):
        return
    changes = both.to(device).split(rows, dim=1)
    for i, moment in moments.items():
        (_change_rows if by_row else _change_elements)(moment, changes[i])
