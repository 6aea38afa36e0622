"""Workers that die, pause, come late, stop early and restart."""

import copy
import json
import os
import signal
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch

import gradwire
from support import (
    SHORT_SECONDS,
    adamw,
    attach,
    digest,
    fit,
    job_status,
    join,
    new_model,
    on_ranks,
    train,
    wait_until,
)
from tools.processes import reaped, servers, spawn


@pytest.fixture
def launch():
    """Starts a worker process for each rank. They connect together, once all have loaded torch."""
    with reaped([]) as started:

        def launch_ranks(shards, ranks, until, **options):
            program = [sys.executable, Path(__file__).with_name("worker_process.py"), until]
            processes = [
                spawn(
                    [*program, json.dumps({"servers": servers(shards), "rank": rank, **options})],
                    {"PYTHONPATH": os.pathsep.join(sys.path)},
                    stdin=subprocess.PIPE,
                    stdout=subprocess.PIPE,
                )
                for rank in ranks
            ]
            started.extend(processes)
            assert [process.stdout.readline() for process in processes] == ["ready\n"] * len(ranks)
            for process in processes:
                print(file=process.stdin, flush=True)
            return processes

        yield launch_ranks


def shard_digest(shards, **options):
    optimizer, model = join(shards, if_exists="resume", **options)
    optimizer.close()
    return digest(model)


def test_a_paused_worker_is_left_behind_and_catches_up(start, launch):
    shards = start(2)
    options = {"world_size": 2, "lease": SHORT_SECONDS}
    optimizer, model = join(shards, **options)
    (sleeper,) = launch(shards, [1], 60, **options)
    with optimizer:
        fit(optimizer, model, 5)
        sleeper.send_signal(signal.SIGSTOP)
        fit(optimizer, model, 30)
        assert job_status(shards[0])["members"] == [0]
        sleeper.send_signal(signal.SIGCONT)
        wait_until(lambda: all(job_status(shard)["members"] == [0, 1] for shard in shards))
        fit(optimizer, model, 60)
    assert sleeper.stdout.read().split()[-1] == digest(model)


def test_a_late_joiner_starts_from_the_current_round(start):
    shards = start(2)
    first, model = join(shards)
    fit(first, model, 10)
    second, late = join(shards, rank=1, world_size=2)
    assert (second.round, digest(late)) == (10, digest(model))
    fit(first, model, 15)  # It is not waited for until it pushes.
    fit(second, late, 11)
    assert (second.round, second.stats()["pushes_handed_back"]) == (15, 2)
    on_ranks(2, lambda rank: fit((first, second)[rank], (model, late)[rank], 25))
    first.close()
    second.close()
    assert digest(late) == digest(model)


def test_uneven_data_and_a_long_evaluation(start):
    shards = start(2)

    def work(rank):
        optimizer, model = join(shards, rank=rank, world_size=2, lease=SHORT_SECONDS)
        with optimizer:
            fit(optimizer, model, 50)
            time.sleep(2 * SHORT_SECONDS if rank == 0 else 0)
            fit(optimizer, model, 100)
            at_100 = digest(model)
            fit(optimizer, model, (100, 103)[rank])
        return at_100, digest(model)

    (short, short_end), (long, long_end) = on_ranks(2, work)
    assert short == short_end == long
    assert job_status(shards[0])["evictions"] == 0
    assert long_end == shard_digest(shards)


def test_killing_everything_and_resuming_gives_the_same_bits(start, launch, tmp_path):
    shards = start(2)
    options = {"lease": 4}
    workers = launch(shards, [0, 1], 10_000, world_size=2, checkpoints=str(tmp_path), **options)
    assert all("25\n" in worker.stdout for worker in workers)
    for process in [*workers, *shards]:
        process.kill()
    for shard in shards:
        shard.start()
    saved = 20

    def work(rank):
        optimizer, model = join(shards, new_model(9), rank, 2, **options)
        with optimizer:
            optimizer.load_state_dict(
                torch.load(tmp_path / f"{saved}-{rank}.pt", weights_only=True)
            )
            assert optimizer.round == saved
            fit(optimizer, model, saved + 15)
        return digest(model)

    assert on_ranks(2, work) == [train(shards, 2, saved + 15, job="calm", **options)] * 2
    assert f"to round {saved}" in shards[1].log()


def test_a_rewind_fences_the_old_workers_and_needs_no_pin(start):
    shards = start(2)
    old, old_model = join(shards)
    fit(old, old_model, 5)
    state, at_5 = old.state_dict(), digest(old_model)
    fit(old, old_model, 9)
    new, model = join(shards, if_exists="resume")
    with new:
        new.load_state_dict(state)
        assert (new.round, digest(model)) == (5, at_5)
        with pytest.raises(gradwire.FencedError, match="rewound"), old:
            fit(old, old_model, 10)
        fit(new, model, 8)


@pytest.mark.parametrize(("saved_at", "saved_by"), [(6, 1), (3, 1), (6, 0)])
def test_one_restarted_worker_gets_only_its_own_current_residual(start, saved_at, saved_by):
    shards = start(2)
    workers = on_ranks(2, lambda rank: join(shards, rank=rank, world_size=2))
    on_ranks(2, lambda rank: fit(*workers[rank], saved_at))
    state = workers[saved_by][0].state_dict()
    on_ranks(2, lambda rank: fit(*workers[rank], 6))
    workers[1][0].close()
    restarted, model = join(shards, rank=1, world_size=2)
    with workers[0][0], restarted, ThreadPoolExecutor(1) as pool:
        # Rank 0 trains on, which tells rank 1 that this is no restart of them all.
        loading = pool.submit(restarted.load_state_dict, state)
        while not loading.done():
            fit(*workers[0], workers[0][0].round + 1)
        loading.result()
        residual = restarted.state_dict()["gradwire"]["tensors"]["0.weight"]["residual"]
        own = state["gradwire"]["tensors"]["0.weight"]["residual"]
        assert torch.equal(
            residual, own if (saved_at, saved_by) == (6, 1) else torch.zeros_like(own)
        )
        restarted.sync()
        assert digest(model) == digest(workers[0][1])


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_an_old_model_loaded_after_its_state_does_not_set_the_job_back(start, dtype):
    shards = start()

    def enter(rank):
        model = new_model().to(dtype)
        model.register_forward_pre_hook(lambda _, inputs: inputs[0].to(dtype))
        return attach(shards, adamw(model.parameters()), model, rank, 2), model

    workers = on_ranks(2, enter)
    on_ranks(2, lambda rank: fit(*workers[rank], 2))
    state, old_model = (copy.deepcopy(each.state_dict()) for each in workers[1])
    on_ranks(2, lambda rank: fit(*workers[rank], 6))
    workers[1][0].close()
    restarted, model = enter(1)
    with workers[0][0], ThreadPoolExecutor(1) as pool:
        loading = pool.submit(restarted.load_state_dict, state)
        while not loading.done():
            fit(*workers[0], workers[0][0].steps + 2)
        loading.result()
        joined = digest(model)
        model.load_state_dict(old_model)
        fit(restarted, model, restarted.steps + 1, rate=0)
        assert digest(model) == joined
        restarted.abandon()


def test_the_time_that_a_rank_waits_is_counted_and_logged(start, capfd):
    shards = start()

    def work(rank):
        def hold_up(step):
            if rank == 1 and step == 3:
                wait_until(lambda: job_status(shards[0])["workers"][1]["lag_seconds"] > 0.5)

        optimizer, model = join(shards, rank=rank, world_size=2)
        with optimizer:
            fit(optimizer, model, 5, hold_up)
        return optimizer.stats()

    waiter, laggard = on_ranks(2, work)
    assert 0 < laggard["waiting_share"] < 1
    assert 0 < waiter["waiting_share"] < 1
    reported = job_status(shards[0])["workers"][0]["report"]["wait_seconds"]
    assert reported == waiter["exchange_seconds"] > 0
    assert f"waited {waiter['waiting_share']:.0%} of that" in capfd.readouterr().err


def test_a_finished_job_is_refused_resumed_or_replaced(start):
    shards = start(2)
    first = train(shards, 2, 5)
    with pytest.raises(gradwire.MismatchError, match=r'has finished.*"resume".*"replace"'):
        join(shards)
    assert train(shards, 2, 5, if_exists="resume") == first

    def work(rank):
        time.sleep(0.5 if rank == 0 else 0)  # Rank 1 must not join the old job meanwhile.
        optimizer, model = join(shards, new_model(rank, 8), rank, 2, if_exists="replace")
        optimizer.close()
        return optimizer.round, digest(model)

    assert on_ranks(2, work) == [(0, digest(new_model(0, 8)))] * 2
