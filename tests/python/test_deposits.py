"""What only workers hold: buffers, and the weights in the recipe "gradient"."""

import copy
import itertools
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import safetensors.torch
import torch
from torch import nn

import gradwire
from support import (
    SHORT_SECONDS,
    adamw,
    attach,
    cli,
    digest,
    fit,
    job_status,
    loss_of,
    new_model,
    new_sgd,
    on_ranks,
    wait_until,
)
from tools.processes import servers

RECIPES = ["dgc", "delta", "gradient"]


def normed(seed=0):
    model = new_model(seed)
    model.insert(1, nn.BatchNorm1d(64))
    # Drawing their weights would disturb the seed of a model that another thread is making.
    model.extend(nn.utils.skip_init(nn.Linear, 5, 5, bias=False) for _ in range(2))
    model[5].weight = model[4].weight
    nn.init.eye_(model[4].weight)
    model.register_buffer("features", torch.full([3], 0.1 + seed, dtype=torch.float64))
    model.register_buffer("mask", torch.tensor([0, -torch.inf]).bfloat16())
    model.register_buffer("seen", torch.tensor([True, False, seed == 0]))
    model.register_buffer("scratch", torch.tensor(seed), persistent=False)
    return model


def enter(shards, recipe, model, rank=0, world_size=1, **options):
    inner = new_sgd(model) if recipe == "dgc" else adamw(model.parameters())
    options = {"recipe": recipe, "density": 0.1, "warmup_steps": 0, **options}
    return attach(shards, inner, model, rank, world_size, **options)


def export(shards, folder, *flags, job="j"):
    path = folder / "model.safetensors"
    status, output = cli("export", "--servers", servers(shards), "--job", job, path, *flags)
    assert status == 0, output
    return safetensors.torch.load_file(path), output


def same_state(model, other):
    theirs = other.state_dict()
    return all(torch.equal(value, theirs[name]) for name, value in model.state_dict().items())


@pytest.mark.parametrize("recipe", RECIPES)
def test_batch_norm_is_averaged_and_exported(start, tmp_path, recipe):
    shards = start(2)
    models = [normed(rank) for rank in range(3)]

    def work(rank):
        model = models[rank]
        with enter(shards, recipe, model, rank, 3) as optimizer:
            assert same_state(model, normed(0))
            fit(optimizer, model, 10)
            model[1].num_batches_tracked += rank
            own = model[1].running_var.clone()
            optimizer.sync()
            synced = copy.deepcopy(model)
            fit(optimizer, model, 60)
        return own, synced

    own, synced = zip(*on_ranks(3, work), strict=True)
    assert not torch.equal(own[0], own[1])
    assert torch.equal(synced[2][1].running_var, torch.stack(own).double().mean(0).float())
    assert synced[2][1].num_batches_tracked == 10
    assert all(same_state(group[0], each) for group in (synced, models) for each in group)
    assert [model.scratch for model in models] == [0, 1, 2]
    assert torch.equal(models[2].features, normed(0).features)

    exported = normed(7)
    exported.load_state_dict(export(shards, tmp_path)[0], strict=True)
    assert same_state(exported, models[0])
    assert loss_of(exported.eval(), 999, 0) < loss_of(normed().eval(), 999, 0) / 2


def test_a_worker_that_trains_on_holds_up_no_sync(start):
    shards = start()

    def work(rank):
        model = normed(rank)
        with enter(shards, "dgc", model, rank, 2) as optimizer:
            fit(optimizer, model, 3)
            own = model[1].running_mean.clone()
            if rank == 0:
                optimizer.sync()
                assert torch.equal(model[1].running_mean, own)
            fit(optimizer, model, 5 + 5 * rank)

    on_ranks(2, work)


@pytest.mark.parametrize("recipe", ["dgc", "delta"])
def test_one_rank_syncs_while_the_other_waits_for_it(start, recipe):
    shards = start()
    barrier = threading.Barrier(2, timeout=120)

    def work(rank):
        model = normed(rank)
        with enter(shards, recipe, model, rank, 2, lease=SHORT_SECONDS) as optimizer:
            fit(optimizer, model, 3)
            own = model[1].running_mean.clone()
            if rank == 0:
                optimizer.sync()
            barrier.wait()
            if rank == 1:  # It was only late, and gets the same.
                optimizer.sync()
            return own, model[1].running_mean.clone()

    own, synced = zip(*on_ranks(2, work), strict=True)
    assert all(torch.equal(each, torch.stack(own).double().mean(0).float()) for each in synced)


def test_other_buffers_are_refused_unless_they_stay_local(start):
    shards = start()
    odd = normed()
    odd.features = torch.zeros(4, dtype=torch.float64)
    with enter(shards, "dgc", normed()), pytest.raises(gradwire.MismatchError, match='"features"'):
        enter(shards, "dgc", odd, 1, 2)
    with enter(shards, "dgc", normed(), job="local", share_buffers=False):
        enter(shards, "dgc", odd, 1, 2, job="local", share_buffers=False).close()


@pytest.mark.parametrize("recipe", RECIPES)
def test_an_export_during_training_is_fresh(start, tmp_path, recipe):
    shards = start(2)
    model = normed()
    seen = {}
    done = threading.Event()

    def work():
        with enter(shards, recipe, model, lease=4) as optimizer:
            for until in itertools.takewhile(lambda _: not done.is_set(), itertools.count(2, 2)):
                fit(optimizer, model, until, lambda step: seen.update({step: digest(model)}))

    with ThreadPoolExecutor(1) as pool:
        running = pool.submit(work)
        try:
            wait_until(lambda: len(seen) > 10)
            tensors, output = export(shards, tmp_path)
        finally:
            done.set()
        running.result()
    assert "warning" not in output
    assert tensors["1.num_batches_tracked"] >= 10
    exported = normed()
    exported.load_state_dict(tensors, strict=True)
    assert recipe == "delta" or digest(exported) in seen.values()


@pytest.mark.parametrize("recipe", ["delta", "gradient"])
def test_an_export_after_the_workers_died_is_not_stale_unasked(start, tmp_path, recipe):
    shards = start(2)
    model = normed()
    optimizer = enter(shards, recipe, model)
    fit(optimizer, model, 4)
    optimizer.checkpoint()
    assert export(shards, tmp_path)[0]["1.num_batches_tracked"] == 4
    fit(optimizer, model, 8)
    optimizer.abandon()
    status, output = cli("export", "--servers", servers(shards), "--job", "j", tmp_path / "none")
    assert (status, "--allow-stale" in output, (tmp_path / "none").exists()) == (1, True, False)
    assert export(shards, tmp_path, "--allow-stale")[0]["1.num_batches_tracked"] == 4


def test_an_export_need_not_wait_for_a_rank_that_is_busy(start, tmp_path):
    shards = start()
    models = [new_model(), new_model()]
    pair = [enter(shards, "gradient", models[rank], rank, 2, lease=4) for rank in (0, 1)]
    with pair[0], pair[1], ThreadPoolExecutor(1) as pool:
        waiting = pool.submit(fit, pair[1], models[1], 4)
        fit(pair[0], models[0], 3)
        wait_until(
            lambda: (job := job_status(shards[0]))["waiting_for"] == [0] and job["round"] == 3
        )
        assert digest(export(shards, tmp_path)[0]) == digest(models[0])
        fit(pair[0], models[0], 4)
        waiting.result()


def test_an_export_is_imported_resharded_and_deleted_whole(start, tmp_path):
    shards = start(2)
    model = normed()
    with enter(shards, "delta", model) as optimizer:
        fit(optimizer, model, 6)
    export(shards, tmp_path)
    named = ("--servers", servers(shards), "--job", "copy")
    assert cli("import", *named, tmp_path / "model.safetensors")[0] == 0
    with pytest.raises(gradwire.MismatchError, match="Load the file into the model"):
        enter(shards, "gradient", normed(1), job="copy")
    enter(shards, "delta", imported := normed(1), job="copy").close()
    assert same_state(imported, model)
    assert cli("delete", *named)[0] == 0
    enter(shards, "delta", fresh := normed(2), job="copy").close()
    assert same_state(fresh, normed(2))

    assert [shard.stop() for shard in shards] == [0, 0]
    sources = [shard.data_dir for shard in shards]
    targets = [tmp_path / f"more/shard{n}" for n in range(3)]
    assert cli("reshard", "--job", "j", "--from", *sources, "--to", *targets)[0] == 0
    moved = normed(3)
    moved.load_state_dict(export(start(3, name="more"), tmp_path)[0], strict=True)
    assert same_state(moved, model)


def test_a_finished_gradient_job_keeps_its_weights_and_moments(start):
    shards = start(2)
    expected = new_model()
    with enter(shards, "gradient", expected, job="whole", density=1) as optimizer:
        fit(optimizer, expected, 10)
    for seed, until in ((0, 5), (1, 10)):
        model = new_model(seed)
        with enter(shards, "gradient", model, density=1, if_exists="resume") as optimizer:
            fit(optimizer, model, until)
        for shard in shards:
            shard.kill()
            shard.start()
    assert digest(model) == digest(expected)


def test_equal_first_weights_are_not_downloaded(start):
    shards = start(2)
    with (
        enter(shards, "gradient", new_model(0), 0, 3),
        enter(shards, "gradient", new_model(0), 1, 3) as same,
        enter(shards, "gradient", new_model(1), 2, 3) as other,
    ):
        assert same.stats()["dense_bytes_pulled"] == 0 < other.stats()["dense_bytes_pulled"]


@pytest.mark.parametrize("with_old_state", [False, True])
@pytest.mark.parametrize(
    ("recipe", "options"),
    [("delta", {}), ("gradient", {}), ("gradient", {"codec": "powersgd", "density": None})],
)
def test_one_worker_restarts(start, recipe, options, with_old_state):
    shards = start(2)
    rejoined = threading.Event()
    end = []

    def work(rank):
        model = new_model(rank)
        optimizer = enter(shards, recipe, model, rank, 2, lease=4, **options)
        fit(optimizer, model, 4)
        saved = copy.deepcopy(model.state_dict()), optimizer.state_dict()
        fit(optimizer, model, 10)
        if rank == 1:
            optimizer.abandon()
            model = new_model(5)
            optimizer = enter(shards, recipe, model, 1, 2, lease=4, **options)
            if with_old_state:
                model.load_state_dict(saved[0])
                optimizer.load_state_dict(saved[1])
            fit(optimizer, model, optimizer.steps + 4)
            end.append(optimizer.steps + 20)
            rejoined.set()
        while not rejoined.is_set():
            fit(optimizer, model, optimizer.steps + 1)
        with optimizer:
            fit(optimizer, model, end[0])
        return digest(model)

    assert len(set(on_ranks(2, work))) == 1


@pytest.mark.parametrize("victim", [0, 1])
@pytest.mark.parametrize("recipe", RECIPES)
def test_workers_stay_equal_and_in_step_when_a_shard_loses_its_state(start, recipe, victim):
    shards = start(2, flags=["--durability", "checkpoints"])
    all_answered = threading.Barrier(3, timeout=120)

    def work(rank):
        model = new_model(rank)
        with enter(shards, recipe, model, rank, 3, lease=10) as optimizer:
            for step in range(30):
                if step == 5:
                    all_answered.wait()
                if (rank, step) == (0, 5):
                    shards[victim].kill()
                    shards[victim].start()
                optimizer.zero_grad()
                loss_of(model, step, rank).backward()
                optimizer.step()
            assert optimizer.steps == 30
        return digest(model)

    assert len(set(on_ranks(3, work))) == 1
    assert job_status(shards[victim])["reseeds"] == 1


@pytest.mark.parametrize(
    ("recipe", "options"),
    [
        ("delta", {}),
        ("delta", {"overlap": True}),
        ("delta", {"outer_optimizer": "adam", "outer_lr": 0.01}),
        ("gradient", {}),
    ],
)
def test_a_rerun_from_a_checkpoint_has_the_same_bits_though_shards_die(start, recipe, options):
    shards = start(2, flags=["--checkpoint-interval", 0.05])
    saved = {}

    def work(rank):
        model = normed(rank)
        resumed = rank in saved
        with enter(shards, recipe, model, rank, 2, if_exists="resume", **options) as optimizer:
            if resumed:
                optimizer.load_state_dict(saved[rank])
            else:
                fit(optimizer, model, 7)  # Between two exchanges.
                assert optimizer.checkpoint()
                saved[rank] = optimizer.state_dict()
            assert optimizer.steps == 7
            for until, shard in ((12, shards[0]), (17, shards[1])):
                fit(optimizer, model, until)
                if resumed and rank == 0:
                    shard.kill()
                    shard.start()
            fit(optimizer, model, 25)
        return model

    first, second = on_ranks(2, work), on_ranks(2, work)
    assert all(same_state(first[0], model) for model in first + second)
