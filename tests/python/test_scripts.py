"""Trainers as people write them: several optimizers, Accelerate, peft, compiling and sites."""

import itertools
from unittest import mock

import pytest
import torch
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from torch import nn

import gradwire
from forked_ranks import agreed, difference, forked_ranks
from support import adamw, assert_close, attach, digest, job_status, loss_of, new_model, on_ranks
from tools.ports import free_ports
from tools.processes import new_token, servers


@pytest.fixture(scope="module")
def ranks():
    with forked_ranks("script_runs") as run:
        yield run


@pytest.fixture
def sites(start):
    job = {"GRADWIRE_SERVERS": servers(start()), "GRADWIRE_JOB": "j"}
    with free_ports(2) as ports:
        yield [
            {**job, "GRADWIRE_SITE": f"{site + 1}/2", "MASTER_PORT": str(port)}
            for site, port in enumerate(ports)
        ]


def muon_and_adamw(model):
    matrices = [each for each in model.parameters() if each.dim() == 2]
    others = [each for each in model.parameters() if each.dim() != 2]
    return [torch.optim.Muon(matrices, lr=0.02), adamw(others)]


def test_a_list_of_optimizers_steps_as_they_would_on_the_mean_gradient(start):
    shards, expected = start(), new_model()
    plain = muon_and_adamw(expected)
    for step in range(4):
        expected.zero_grad()
        ((loss_of(expected, step, 0) + loss_of(expected, step, 1)) / 2).backward()
        for each in plain:
            each.step()

    def work(rank):
        model = new_model()
        with attach(shards, muon_and_adamw(model), model, rank, 2, density=1) as optimizer:
            for step in range(4):
                optimizer.zero_grad()
                loss_of(model, step, rank).backward()
                optimizer.step()
        assert_close(model, expected, 2e-3)  # Muon works in bfloat16.

    on_ranks(2, work)


def test_a_list_of_optimizers_resumes_with_the_same_bits(start):
    shards = start()

    def run(state=None):
        model = new_model()
        inner = muon_and_adamw(model)
        with attach(shards, inner, model, if_exists="resume") as optimizer:
            if state:
                optimizer.load_state_dict(state)
            while (step := optimizer.steps) < 9:
                if step == 5 and not state:
                    optimizer.checkpoint()
                    state = optimizer.state_dict()
                inner[0].param_groups[0]["lr"] = 0.02 / (1 + step)
                optimizer.zero_grad()
                loss_of(model, step, 0).backward()
                optimizer.step()
        return digest(model), state

    whole, state = run()
    assert run(state)[0] == whole


def test_a_gan_needs_only_one_jobs_name_and_token(start, monkeypatch):
    secret = {"GRADWIRE_TOKEN": new_token()}
    shards = start(env=secret)
    monkeypatch.setenv("GRADWIRE_TOKEN", new_token("--job", "gan", env=secret))
    monkeypatch.setenv("GRADWIRE_SERVERS", servers(shards))
    monkeypatch.setenv("GRADWIRE_JOB", "gan")

    def work(rank):
        maker, critic = new_model(rank), nn.Linear(5, 1)
        place = {"rank": rank, "world_size": 2, "timeout": 60}
        with (
            gradwire.Optimizer(adamw(maker.parameters()), maker, **place) as making,
            gradwire.Optimizer(adamw(critic.parameters()), critic, **place) as judging,
        ):
            for step in range(12):
                fake = maker(torch.randn(8, 20))
                judging.zero_grad()
                (critic(fake.detach()) - critic(torch.randn(8, 5))).mean().backward()
                judging.step()
                if step % 2 == 0:
                    making.zero_grad()
                    (-critic(fake)).mean().backward()
                    making.step()
        return digest(maker), digest(critic)

    assert len(set(on_ranks(2, work))) == 1
    assert [job_status(shards[0], name)["round"] for name in ("gan", "gan#2")] == [3, 6]


@pytest.mark.parametrize("kind", [torch.optim.SparseAdam, torch.optim.SGD, torch.optim.Adagrad])
@pytest.mark.filterwarnings("ignore:Sparse invariant")
def test_sparse_gradients_stay_sparse(kind):
    model = nn.Embedding(1000, 8, sparse=True)
    before = model.weight.detach().clone()
    with (
        gradwire.Optimizer(kind(model.parameters(), lr=0.1), model) as optimizer,
        mock.patch.object(torch.Tensor, "to_dense", autospec=True) as to_dense,
    ):
        for step in range(4):
            optimizer.zero_grad()
            model(torch.tensor([step, 7])).sum().backward()
            optimizer.step()
            assert model.weight.grad.is_sparse
    to_dense.assert_not_called()
    assert (model.weight != before).any(1).nonzero().flatten().tolist() == [0, 1, 2, 3, 7]


@pytest.mark.parametrize("order", ["before", "after"])
def test_accelerate_prepares_before_or_after(ranks, order):
    expected = agreed(ranks("accelerated", order=None))
    results = ranks("accelerated", order=order, density=1)
    assert [each["steps"] for each in results] == [8, 8]
    assert difference(agreed(results), expected) < 5e-3  # The model computes in bfloat16.
    agreed(ranks("accelerated", order=order))


def test_accelerate_makes_a_site_an_island(ranks, sites):
    expected = agreed(ranks("accelerated", 4, order=None))
    results = ranks("accelerated", 4, order="after", sites=sites, density=1)
    assert difference(agreed(results), expected) < 5e-3


def test_lora_trains_across_a_compiled_and_a_sliced_site(ranks, sites):
    weights = agreed(ranks("with_lora", 4, sites=sites))
    assert all(each.abs().max() > 0 for name, each in weights.items() if "lora_B" in name)


def test_trainer_divides_the_data_among_sites_resumes_and_logs(ranks, sites, tmp_path):
    results = ranks("trainer_at_a_site", 4, sites=sites, folder=tmp_path)
    assert sorted(itertools.chain(*(each["seen"] for each in results))) == list(range(32))
    events = EventAccumulator(str(next(tmp_path.glob("0/runs/*")))).Reload()
    assert events.Scalars("train/compression_ratio")[-1].value > 1
    assert 0 <= events.Scalars("train/waiting_share")[-1].value <= 1
    resumed = ranks("trainer_at_a_site", 4, sites=sites, folder=tmp_path, resume="checkpoint-2")
    assert difference(agreed(resumed), agreed(results)) == 0


def test_trainers_steps_do_not_use_the_process_group(ranks):
    few, more = (ranks("collectives_of_trainer", steps=each)[0]["calls"] for each in (2, 8))
    assert few == more > 0
