"""Training starts before the shards have the first weights, and frozen ones may never travel."""

import pytest
import torch
from torch import nn

import gradwire
from proxy import Proxy
from support import adamw, admin, attach, cli, digest, export, fit, new_model, on_ranks, wait_until

WIDTH = 100_000  # The weights take 10 MB, and so 20 s at this rate.
RATE = 500_000
MODEL_BYTES = 4 * 26 * WIDTH
FROZEN = 8_000_000


def join(shards, model, rank=0, world_size=1, **options):
    trained = [each for each in model.parameters() if each.requires_grad]
    return attach(shards, adamw(trained), model, rank, world_size, plan="far", **options)


def test_a_start_before_the_upload_changes_no_bit_though_the_shard_is_killed(start, tmp_path):
    def run(shards, at_step_8):
        def work(rank):
            model = new_model(0, WIDTH)
            with join(shards, model, rank, 2) as optimizer:
                fit(optimizer, model, 8, rate=1e-4)
                if rank == 0:
                    at_step_8(optimizer.stats()["bytes_pushed"])
                fit(optimizer, model, 16, rate=1e-4)
            return digest(model)

        return on_ranks(2, work)

    def kill(pushed):
        assert pushed < MODEL_BYTES / 2
        shard.kill()
        shard.start()
        proxy.rate = 1e9

    (shard,) = start()
    with Proxy(shard.address, RATE) as proxy:
        early = run([proxy], kill)
    usual = run(start(name="near"), lambda _: None)
    assert {*early, *usual} == {digest(export([shard], tmp_path / "out")[1])}


def test_a_rank_with_other_weights_gets_rank_0s(start):
    (shard,) = start()
    with Proxy(shard.address, RATE) as proxy:
        first, second = new_model(0, WIDTH), new_model(1, WIDTH)
        with join([proxy], first, 0, 2) as optimizer:
            assert optimizer.stats()["bytes_pushed"] < MODEL_BYTES / 2
            proxy.rate = 1e9
            with join([shard], second, 1, 2):
                assert digest(second) == digest(new_model(0, WIDTH))


def test_a_job_whose_first_weights_are_gone_starts_anew(start, capfd):
    (shard,) = start()
    with (
        Proxy(shard.address, RATE) as proxy,
        pytest.raises(KeyError),
        join([proxy], new_model(0, WIDTH)),
    ):
        raise KeyError
    model = new_model(1, WIDTH)
    with join([shard], model) as optimizer:
        assert digest(model) == digest(new_model(1, WIDTH))
        fit(optimizer, model, 4, rate=1e-4)
    assert "starts anew" in capfd.readouterr().err


def test_a_wait_for_the_upload_shows_its_progress_and_its_end(start, capfd):
    said = []

    def has_said(text):
        said.append(capfd.readouterr().err)
        return text in "".join(said)

    def watch():
        wait_until(lambda: has_said("waiting for the model to reach the shards"))
        proxy.rate = 1e9
        wait_until(lambda: has_said("now has the model's weights"))

    (shard,) = start()
    with Proxy(shard.address, RATE / 2) as proxy, join([proxy], new_model(0, WIDTH)) as optimizer:
        on_ranks(2, lambda i: (optimizer.checkpoint, watch)[i]())


def with_base(value=1.0):
    model = new_model()
    model.base = nn.Parameter(torch.full([FROZEN], value), requires_grad=False)
    return model


def test_frozen_weights_stay_home_until_they_are_asked_for(start, tmp_path):
    shards = start(2)

    def work(rank):
        model = with_base()
        with join(shards, model, rank, 2) as optimizer:
            fit(optimizer, model, 8)
            assert optimizer.checkpoint()
        assert optimizer.stats()["bytes_pushed"] + optimizer.stats()["bytes_pulled"] < FROZEN / 20
        return model

    model, other = on_ranks(2, work)
    assert digest(model) == digest(other)
    assert "lacks 1 frozen" in admin("export", shards, tmp_path / "out")[1]
    trained = {name: each for name, each in model.state_dict().items() if name != "base"}
    assert digest(export(shards, tmp_path / "out")[1]) == digest(trained)

    for shard in shards:
        shard.stop()
    reshard = ["reshard", "--from", *(s.data_dir for s in shards), "--to", tmp_path / "new"]
    assert "share_frozen=True" in cli(*reshard)[1]
    for shard in shards:
        shard.start()
    join(shards, with_base(), if_exists="resume", share_frozen=True).close()
    assert digest(export(shards, tmp_path / "out")[1]) == digest(model)
    for shard in shards:
        shard.stop()
    assert cli(*reshard)[0] == 0


def test_a_rank_with_other_frozen_weights_gets_the_jobs(start):
    shards = start()
    model = with_base(2.0)
    with join(shards, with_base(), 0, 2), join(shards, model, 1, 2):
        assert digest(model) == digest(with_base())


def test_other_frozen_weights_are_refused_if_nobody_has_the_jobs(start):
    shards = start()
    model = with_base()
    with join(shards, model) as optimizer:
        fit(optimizer, model, 4)
    with pytest.raises(gradwire.Error, match="frozen parameters are not those of job"):
        join(shards, with_base(2.0), if_exists="resume", timeout=2)


def test_a_frozen_tensor_that_begins_to_train_reaches_the_shards(start, tmp_path):
    shards = start()
    model = with_base()
    with join(shards, model) as optimizer:
        fit(optimizer, model, 4)
        optimizer.add_param_group({"params": [model.base.requires_grad_()]})
        for _ in range(8):
            model.base.grad = torch.linspace(-1, 1, FROZEN)
            optimizer.step()
    assert ((model.base - 1) * torch.linspace(-1, 1, FROZEN)).sum() < 0
    assert digest(export(shards, tmp_path / "out")[1]) == digest(model)
