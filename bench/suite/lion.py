"""Lion (Chen et al., 2023), which PyTorch lacks."""

from collections.abc import Iterable
from typing import Any

import torch


class Lion(torch.optim.Optimizer):
    def __init__(self, parameters: Iterable[torch.Tensor], lr: float) -> None:
        super().__init__(parameters, {"lr": lr, "betas": (0.9, 0.99)})

    @torch.no_grad()
    def step(self, closure: Any = None) -> Any:
        for group in self.param_groups:
            fast, slow = group["betas"]
            for each in group["params"]:
                if not self.state[each]:
                    self.state[each]["momentum"] = torch.zeros_like(each)
                momentum = self.state[each]["momentum"]
                each.sub_(each.grad.lerp(momentum, fast).sign_(), alpha=group["lr"])
                momentum.lerp_(each.grad, 1 - slow)
