"""Workers that differ in speed and size, and the sampler that feeds them."""

import copy
import itertools
import random
import threading
from collections import Counter

import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader

import gradwire
from gradwire._dealer import Dealer
from support import adamw, attach, digest, fit, loss_of, new_model, on_ranks

PACES = [1, 1, 0.5, 0.25]
EXACT = {"density": 1, "local_steps": 4, "overlap": False}


def paced(shards, paces, until=32, **options):
    def work(rank):
        model = new_model()
        inner = adamw(model.parameters())
        seen = []
        with attach(shards, inner, model, rank, len(paces), pace=paces[rank], **options) as joined:
            fit(joined, model, until, seen.append)
        return digest(model), seen

    digests, seen = zip(*on_ranks(len(paces), work), strict=True)
    assert len(set(digests)) == 1
    return digests[0], seen


def test_fixed_paces_repeat_and_count_the_jobs_steps(start):
    shards = start(2)
    first, seen = paced(shards, PACES)
    assert list(seen) == [list(range(0, 32, stride)) for stride in (1, 1, 2, 4)]
    assert paced(shards, PACES, job="again")[0] == first


@pytest.mark.parametrize(
    ("paces", "weights", "slopes", "fall"),
    [
        ([1, 0.25], [1, 1], [1, 6], 4 * (4 * 4 + 1 * 6) / (4 * 4 + 1 * 1)),
        ([1, 1], [3, 1], [1, 5], 4 * (3 * 1 + 1 * 5) / 4),
        ([1, 0.5], [1, 2], [1, 4], 4 * (4 * 4 + 4 * 8) / (4 * 4 + 4 * 2)),
        ([0.25, 0.25], [1, 1], [1, 3], 2),  # With no fast worker, nothing is scaled up.
    ],
)
def test_a_push_weighs_as_its_work(start, paces, weights, slopes, fall):
    shards = start()

    def work(rank):
        model = nn.ParameterList([torch.zeros(1)])
        inner = torch.optim.SGD(model.parameters(), lr=1)
        own = {"pace": paces[rank], "weight": weights[rank], **EXACT}
        with attach(shards, inner, model, rank, 2, **own) as optimizer:
            while optimizer.steps < 4:
                model[0].grad = torch.tensor([float(slopes[rank])])
                optimizer.step()
        return -model[0].item()

    assert on_ranks(2, work) == pytest.approx([fall] * 2)


@pytest.mark.parametrize("plan", ["near", "far"])
def test_unequal_workers_resume_with_the_same_bits(start, plan):
    shards, states = start(), {}

    def work(rank, resumes):
        model = new_model()
        options = {"pace": PACES[rank + 1], "if_exists": "resume" if resumes else "join"}
        inner = adamw(model.parameters())
        with attach(shards, inner, model, rank, 3, plan=plan, **options) as optimizer:
            if resumes:
                optimizer.load_state_dict(states[rank])
            else:
                fit(optimizer, model, 20)
                assert optimizer.checkpoint()
                states[rank] = optimizer.state_dict()
            fit(optimizer, model, 48)
        return digest(model)

    assert on_ranks(3, lambda rank: work(rank, False)) == on_ranks(3, lambda rank: work(rank, True))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"pace": 0}, "pace is 0"),
        ({"pace": 1.5}, "from 1/4 to 1"),
        ({"pace": 0.25, "local_steps": 2}, "raise those on all workers"),
        ({"pace": "auto", "recipe": "gradient"}, 'unless the recipe is "delta"'),
        ({"weight": 0}, "weight is 0"),
    ],
    ids=str,
)
def test_an_impossible_pace_or_weight_is_refused(options, message):
    model = new_model()
    with pytest.raises(gradwire.InvalidArgumentError, match=message):
        gradwire.Optimizer(adamw(model.parameters()), model, **options)


@pytest.mark.parametrize("seed", range(40))
def test_each_position_is_trained_on_once_as_workers_come_and_go(seed):
    chance, end, trained = random.Random(seed), 3000, Counter()

    class Player:
        def __init__(self, founder=None):
            self.dealer = Dealer()
            self.dealer.start(end, founder)
            self.size, self.steps = chance.randint(1, 9), chance.randint(1, 4)
            self.ahead, self.queue = chance.randint(1, 12), []

        def play_round(self, last_notes):
            for _ in range(self.steps):
                while len(self.queue) < self.ahead and (batch := self.dealer.draw(self.size)):
                    self.queue.append(batch)
                if self.queue:
                    trained.update(self.queue.pop(0))
                    self.dealer.spend(1)
            self.dealer.hear(last_notes)
            return self.dealer.note(self.size * self.steps)

    players, notes = [Player((rank, 3)) for rank in range(3)], ""
    for number in range(end):
        # The first stays, since a hand needs someone who has seen it.
        if number > 0 and len(players) > 1 and chance.random() < 0.1:
            players.pop(chance.randrange(1, len(players)))
        if number > 0 and chance.random() < 0.1:
            players.append(Player())
        notes = "".join([each.play_round(notes) for each in players])
        if players[0].dealer.finished == end:
            break
    assert trained == Counter(range(end))


def consume(optimizer, model, length, seen, before_step=None, ahead=0, **options):
    """`ahead` stands for a DataLoader's workers, which draw batches early."""
    sampler = gradwire.Sampler(range(length), optimizer, 4, 2, **options)
    batches, queue = iter(DataLoader(range(length), batch_sampler=sampler)), []
    while queue := queue + list(itertools.islice(batches, ahead + 1 - len(queue))):
        if before_step and before_step():
            return None
        batch = queue.pop(0).tolist()
        seen += batch
        optimizer.zero_grad()
        loss_of(model, batch[0], 0).backward()
        optimizer.step()
    return sampler.epoch


@pytest.mark.parametrize("world_sizes", [(2, 3, 3), (2, 2, 3), (1, 2)])
def test_founders_that_count_each_other_differently_lose_no_position(world_sizes):
    dealers, seen = [Dealer() for _ in world_sizes], []
    for rank, dealer in enumerate(dealers):
        dealer.start(100, (rank, world_sizes[rank]))
    for _ in range(60):
        seen.append([position for each in dealers for position in each.draw(2) or []])
        for dealer in dealers:
            dealer.spend(1)
        notes = "".join(dealer.note(2) for dealer in dealers)
        for dealer in dealers:
            dealer.hear(notes)
    assert sorted(position for batch in seen[1:] for position in batch) == list(range(100))


def test_the_sampler_feeds_unequal_workers_and_resumes_where_it_was(start):
    shards, states, kept = start(2), {}, {}

    def work(rank, resumes):
        model, seen = new_model(), []
        options = {"pace": PACES[rank + 1], "if_exists": "resume" if resumes else "join"}

        def save():
            if optimizer.steps == 44 and not resumes:
                assert optimizer.checkpoint()
                states[rank], kept[rank] = copy.deepcopy(optimizer.state_dict()), list(seen)

        with attach(shards, adamw(model.parameters()), model, rank, 3, **options) as optimizer:
            if resumes:
                optimizer.load_state_dict(states[rank])
                seen += kept[rank]
            assert 1.5 < consume(optimizer, model, 500, seen, save, ahead=3) <= 2
        return seen

    whole = on_ranks(3, lambda rank: work(rank, False))
    assert Counter(itertools.chain(*whole)) == Counter(2 * list(range(500)))
    assert len(whole[0]) > 1.5 * len(whole[1]) > 2.25 * len(whole[2])
    assert on_ranks(3, lambda rank: work(rank, True)) == whole


@pytest.mark.parametrize("options", [{}, {"plan": "far"}, {"density": 1}], ids=str)
def test_the_sampler_serves_a_worker_that_joins_and_one_that_leaves(start, options):
    shards, begun, joined = start(), threading.Event(), threading.Event()

    def work(rank):
        model, seen = new_model(), []
        if rank == 2:
            begun.wait()

        def before_step():
            if rank == 0 and optimizer.steps >= 16:
                begun.set()
            if rank == 2:
                joined.set()
            while rank == 0 and optimizer.steps >= 48 and not joined.is_set():
                optimizer._feed.idle(optimizer._pass_step)  # Or the data might run out first.
            return rank == 1 and optimizer.steps >= 8

        inner = adamw(model.parameters())
        with attach(shards, inner, model, rank, max(2, rank + 1), **options) as optimizer:
            consume(optimizer, model, 600, seen, before_step)
        return seen

    seen = on_ranks(3, work)
    assert all(seen)
    assert Counter(itertools.chain(*seen)) == Counter(2 * list(range(600)))


def test_the_sampler_refuses_rounds_that_close_early():
    model = new_model()
    with (
        gradwire.Optimizer(adamw(model.parameters()), model, quorum=1) as optimizer,
        pytest.raises(gradwire.InvalidArgumentError, match="every worker in every round"),
    ):
        gradwire.Sampler(range(10), optimizer, 2)
