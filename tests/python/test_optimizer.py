"""What a trainer can rely on, mostly with the embedded shard."""

import io
import os
import subprocess
import sys

import pytest
import torch
from torch import nn

import gradwire
from support import digest, fit, join, loss_of, new_model, new_sgd, on_ranks
from tools.processes import ROOT, spawn


def embedded(model, **options):
    return gradwire.Optimizer(new_sgd(model), model, **{"density": 0.05, **options})


def test_stats_count_both_directions():
    model = new_model(width=4000)
    size = 4 * sum(p.numel() for p in model.parameters())
    with gradwire.Optimizer(new_sgd(model), model, warmup_steps=0) as optimizer:
        fit(optimizer, model, 30)
    stats = optimizer.stats()
    assert (optimizer.rank, optimizer.world_size, stats["round"]) == (0, 1, 30)
    assert stats["dense_bytes_pushed"] == 31 * size  # The first weights too.
    assert stats["dense_bytes_pulled"] == 30 * size
    assert size < stats["bytes_pushed"] < 1.1 * size
    real = stats["bytes_pushed"] + stats["bytes_pulled"]
    assert stats["compression_ratio"] == pytest.approx(61 * size / real)
    assert stats["last_compression_ratio"] > 400


@pytest.mark.filterwarnings("error")
def test_a_closure_and_a_scheduler_on_the_wrapped_optimizer_work():
    model = nn.Linear(1, 1, bias=False)
    nn.init.zeros_(model.weight)
    sgd = torch.optim.SGD(model.parameters(), lr=1, maximize=True)
    schedule = torch.optim.lr_scheduler.ExponentialLR(sgd, 0.5)

    def closure():
        optimizer.zero_grad()
        model.weight.sum().backward()
        return "loss"

    with gradwire.Optimizer(sgd, model, density=1) as optimizer:
        for _ in range(3):
            assert optimizer.step(closure) == "loss"
            schedule.step()
            optimizer.load_state_dict(optimizer.state_dict())
    assert model.weight.item() == 1.75


def test_frozen_weights_stay_until_their_group_is_added():
    model = new_model()
    before = digest(model[0])
    with gradwire.Optimizer(new_sgd(model[2]), model, density=0.05) as optimizer:
        fit(optimizer, model, 5)
        assert digest(model[0]) == before
        optimizer.add_param_group({"params": model[0].parameters()})
        fit(optimizer, model, 10)
        assert digest(model[0]) != before


@pytest.mark.parametrize(
    "change", [{"dtype": torch.bfloat16}, {"memory_format": torch.channels_last}]
)
def test_other_layouts_and_widths_go_through_a_float32_replica(change):
    model = nn.Conv2d(3, 4, 2).to(**change)
    nn.init.ones_(model.weight)
    gradient = torch.arange(48.0).view(4, 3, 2, 2)
    with gradwire.Optimizer(torch.optim.SGD([model.weight], lr=2**-14), model, density=1) as o:
        for _ in range(64):  # Each step alone is too small for bfloat16.
            model.weight.grad = gradient.to(**change)
            o.step()
    assert torch.equal(model.weight.float(), 1 - gradient / 256)


def test_an_overflow_under_a_scaler_passes_the_round(start):
    shards = start()

    def work(rank):
        model = nn.Linear(1, 1, bias=False)
        nn.init.zeros_(model.weight)
        optimizer, _ = join(shards, model, rank, 2, density=1)
        scaler = torch.amp.GradScaler("cpu")
        with optimizer:
            scaler.scale(model.weight.sum() * (2 if rank == 0 else torch.inf)).backward()
            scaler.step(optimizer)
        return model.weight.item()

    assert on_ranks(2, work) == [pytest.approx(-0.1)] * 2


def test_a_state_survives_a_file_and_loading_it_changes_nothing():
    def run(round_trip):
        model = new_model()
        with embedded(model) as optimizer:
            fit(optimizer, model, 5)
            if round_trip:
                torch.save(optimizer.state_dict(), file := io.BytesIO())
                state = torch.load(io.BytesIO(file.getvalue()), weights_only=True)
                assert (state["gradwire"]["round"], state["gradwire"]["rank"]) == (5, 0)
                optimizer.load_state_dict(state)
            fit(optimizer, model, 10)
        return digest(model)

    assert run(round_trip=True) == run(round_trip=False)


def test_a_state_of_another_model_or_optimizer_is_refused():
    with embedded(new_model(width=8)) as other:
        state = other.state_dict()
    model = new_model()
    with embedded(model) as optimizer:
        with pytest.raises(gradwire.MismatchError, match=r'"0.bias" has shape \[8\] in the saved'):
            optimizer.load_state_dict(state)
        with pytest.raises(gradwire.MismatchError, match="not saved by gradwire"):
            optimizer.load_state_dict(new_sgd(model).state_dict())
        fit(optimizer, model, 1)


def test_forked_loaders_disturb_nothing(start):
    def run(shards, workers):
        optimizer, model = join(shards, lease=2)
        with optimizer:
            for _ in range(3):
                for step in torch.utils.data.DataLoader(range(4), num_workers=workers):
                    optimizer.zero_grad()
                    loss_of(model, int(step), 0).backward()
                    optimizer.step()
            if (child := os.fork()) == 0:
                try:
                    optimizer.step()
                except gradwire.InvalidArgumentError:
                    optimizer.close()
                    os._exit(7)
                os._exit(0)
            assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == 7
            optimizer.step()
        return digest(model)

    assert run(start(name="forked"), 2) == run(start(name="plain"), 0)


@pytest.mark.parametrize(
    "program",
    [
        [ROOT / "examples/train.py", "--epochs", 1],
        pytest.param(
            ["--no-python", ROOT / "build/release/examples/train", 1], marks=pytest.mark.long
        ),
    ],
    ids=["python", "libtorch"],
)
def test_the_examples_learn_under_torchrun_with_no_server(program):
    launcher = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node", 2]
    rendezvous = [
        "--rdzv-backend",
        "c10d",
        "--rdzv-endpoint",
        "127.0.0.1:0",
        "--local-addr",
        "127.0.0.1",
    ]
    process = spawn([*launcher, *rendezvous, *program], stdout=subprocess.PIPE)
    output = process.communicate(timeout=500)[0]
    assert process.returncode == 0
    assert float(output.split("test accuracy ")[1].split("%")[0]) > 80
