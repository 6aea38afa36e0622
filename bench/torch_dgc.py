"""DGC in torch operations: the peer of the compress step, on the CPU or a GPU."""

import math
from collections.abc import Sequence

import torch

DENSITY = 0.001
MOMENTUM = 0.9


class TorchDgc:
    """Momentum correction and selection for each tensor, with no encoding."""

    def __init__(self, parameters: Sequence[torch.Tensor], sampled: bool) -> None:
        self.parameters = parameters
        self.state = [(p.new_zeros(p.numel()), p.new_zeros(p.numel())) for p in parameters]
        self.sampled = sampled
        self.sent: list[tuple[torch.Tensor, torch.Tensor]] = []

    def select(self, magnitudes: torch.Tensor) -> torch.Tensor:
        k = math.ceil(DENSITY * len(magnitudes))
        stride = min(97, int(len(magnitudes) * DENSITY / 2))
        if not self.sampled or stride < 2:
            return magnitudes.topk(k, sorted=False).indices
        sample = magnitudes[::stride]
        threshold = sample.topk(math.ceil(DENSITY * len(sample)), sorted=False).values.min()
        found = (magnitudes >= threshold).nonzero().view(-1)
        return found if len(found) <= k else found[magnitudes[found].topk(k, sorted=False).indices]

    def step(self) -> None:
        self.sent = []
        for parameter, (u, v) in zip(self.parameters, self.state, strict=True):
            assert parameter.grad is not None
            torch.add(parameter.grad.view(-1), u, alpha=MOMENTUM, out=u)
            v.add_(u)
            indices = self.select(v.abs())
            self.sent.append((indices, v[indices]))
            v.index_fill_(0, indices, 0)
            u.index_fill_(0, indices, 0)
