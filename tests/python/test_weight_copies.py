"""Optimizers that step from a copy of the weights in their state."""

import copy

import pytest
import torch

from schemes import Scheme
from support import adamw, attach, digest, loss_of, new_model, on_ranks


class DualAveraging(torch.optim.Optimizer):
    """Sets the weights to where they began, less the scaled sum of all gradients."""

    def __init__(self, parameters):
        super().__init__(parameters, {"lr": 0.03, "eps": 1e-8})

    @torch.no_grad()
    def step(self):
        (group,) = self.param_groups
        for p in group["params"]:
            state = self.state[p]
            if not state:
                state.update(origin=p.clone(), total=p * 0, squares=p * 0)
            state["total"] += p.grad
            state["squares"] += p.grad**2
            move = group["lr"] * state["total"] / (state["squares"].sqrt() + group["eps"])
            p.copy_(state["origin"] - move)


class Lookahead(torch.optim.Optimizer):
    """Keeps its copies in the optimizer that it wraps, and lays its state out in its own way."""

    def __init__(self, parameters):
        self.fast = adamw(parameters)
        super().__init__(self.fast.param_groups, self.fast.defaults)

    @torch.no_grad()
    def step(self):
        self.fast.step()
        for p, state in self.fast.state.items():
            if state["step"] % 5 == 0:
                p.copy_(state.setdefault("slow", p.clone()).lerp_(p, 0.5))

    def state_dict(self):
        return {"fast": self.fast.state_dict()}

    def load_state_dict(self, state):
        self.fast.load_state_dict(state["fast"])
        self.param_groups = self.fast.param_groups


class Anchored(torch.optim.AdamW):
    def step(self):
        super().step()
        for p, state in self.state.items():
            state.setdefault("anchor", p.detach().clone())


def fit(optimizer, model, steps, ranks=None):
    for step in steps:
        optimizer.zero_grad()
        each = ranks or [optimizer.rank]
        (sum(loss_of(model, step, rank) for rank in each) / len(each)).backward()
        optimizer.step()


@pytest.mark.parametrize("make", [DualAveraging, Lookahead])
def test_it_trains_as_in_one_process(start, make):
    expected = new_model()
    fit(make(expected.parameters()), expected, range(200), range(4))
    model = Scheme("delta", start).run(lambda *a: fit(*a, range(200)), world_size=4, make=make)
    assert loss_of(model, 999, 0) < 1.3 * loss_of(expected, 999, 0)


@pytest.mark.parametrize("recipe", ["delta", "gradient"])
@pytest.mark.parametrize("make", [DualAveraging, Lookahead])
def test_it_resumes_with_the_same_bits(start, make, recipe):
    shards = start()
    saved = {}

    def work(rank, resume):
        model = new_model()
        options = {"recipe": recipe, "if_exists": "resume"}
        with attach(shards, make(model.parameters()), model, rank, 2, **options) as optimizer:
            if resume:
                optimizer.load_state_dict(saved[rank])
            else:
                fit(optimizer, model, range(61))
                optimizer.checkpoint()
                saved[rank] = optimizer.state_dict()
            fit(optimizer, model, range(61, 80))
        return digest(model)

    assert on_ranks(2, lambda rank: work(rank, False)) == on_ranks(2, lambda rank: work(rank, True))


def test_a_point_of_reference_stays(start):
    def work(optimizer, model):
        fit(optimizer, model, range(1))
        before = copy.deepcopy([state["anchor"] for state in optimizer.state.values()])
        fit(optimizer, model, range(1, 10))
        assert all(map(torch.equal, before, (s["anchor"] for s in optimizer.state.values())))

    Scheme("delta", start).run(work, make=Anchored)
