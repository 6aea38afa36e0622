"""What gradwire needs to know of a trainer's optimizer, which may be anyone's."""

import inspect
from typing import Any

import torch
from torch.nn.parameter import is_lazy

from gradwire import _core
from gradwire._combined import Combined

# How libraries say whether weight decay bypasses the gradient.
_DECOUPLING_FLAGS = (
    "decoupled_weight_decay",
    "decoupled_decay",
    "decouple",
    "weight_decouple",
    "adam_w_mode",
)
_COUPLED = (torch.optim.Adadelta, torch.optim.Adagrad, torch.optim.Adamax, torch.optim.RMSprop)


def is_plain_sgd(optimizer: torch.optim.Optimizer) -> bool:
    """Whether its step is just the one that the shards can take in its place."""
    kind = type(optimizer)
    if not isinstance(optimizer, torch.optim.SGD) or any(
        inspect.unwrap(getattr(kind, name)) is not inspect.unwrap(getattr(torch.optim.SGD, name))
        for name in ("step", "_init_group")
    ):
        return False
    # A scheduler wraps step() only to see that it is called.
    own = vars(optimizer).get("step")
    if own and not (hasattr(own, "_wrapped_by_lr_sched") and own.__wrapped__ is kind.step):
        return False
    return not any(
        (group["dampening"] and group["momentum"]) or group["differentiable"]
        for group in optimizer.param_groups
    )


def decays_apart(optimizer: torch.optim.Optimizer, group: dict[str, Any]) -> bool:
    """Whether weight decay shrinks the weights directly, as it does in most newer optimizers."""
    if isinstance(optimizer, Combined):
        optimizer = optimizer.owner_of(group)
    for flag in _DECOUPLING_FLAGS:
        if (value := group.get(flag, getattr(optimizer, flag, None))) is not None:
            return bool(value)
    return not isinstance(optimizer, _COUPLED)


def _elements_of(optimizer: torch.optim.Optimizer) -> int:
    parameters = (each for group in optimizer.param_groups for each in group["params"])
    return sum(p.numel() for p in parameters if p.requires_grad and not is_lazy(p))


def describe(optimizer: torch.optim.Optimizer, options: _core.Options) -> None:
    """Goes by the names of the hyperparameters, which optimizers outside torch share."""
    several = optimizer.optimizers if isinstance(optimizer, Combined) else [optimizer]
    group = max(several, key=_elements_of).param_groups[0]
    betas = group.get("betas")
    momentum = betas[0] if betas else group.get("momentum") or group.get("beta1") or 0
    if "max_momentum" in group:  # A scheduler cycles it.
        momentum = (group["base_momentum"] + group["max_momentum"]) / 2
    options.describe_optimizer(
        sgd=is_plain_sgd(optimizer),
        adaptive=betas is not None or "eps" in group,
        momentum=float(momentum),
        has_modes=all(callable(getattr(optimizer, name, None)) for name in ("train", "eval")),
        elements=_elements_of(optimizer),
        normalizes_momentum="ns_steps" in group or (betas is not None and "eps" not in group),
    )
