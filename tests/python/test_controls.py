"""What an operator can do to a running job."""

import copy
import re
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import gradwire
from support import (
    SHORT_SECONDS,
    adamw,
    admin,
    attach,
    cli,
    digest,
    export,
    fit,
    job_status,
    join,
    new_model,
    on_ranks,
    train,
    wait_until,
)
from tools.processes import new_token, servers


def command(name, shards, *arguments):
    status, output = admin(name, shards, *arguments)
    assert status == 0, output
    return output


def refusal(name, shards, *arguments):
    status, output = admin(name, shards, *arguments)
    assert status == 1, output
    return output


def adam_worker(shards, rank, state=None, **options):
    model = new_model(width=8000)  # Several blocks on each shard.
    model.register_buffer("count", torch.zeros(1))
    optimizer = attach(shards, adamw(model.parameters()), model, rank, 2, **options)
    if state:
        optimizer.load_state_dict(state)
    return optimizer, model


def run_past_a_checkpoint(shards):
    """Returns the states and weights of round 4, and the weights of round 8."""

    def work(rank):
        optimizer, model = adam_worker(shards, rank)
        with optimizer:
            fit(optimizer, model, 8, rate=1e-3)
            model.count.fill_(5)
            assert optimizer.checkpoint()
            state, kept = copy.deepcopy(optimizer.state_dict()), copy.deepcopy(model.state_dict())
            fit(optimizer, model, 16, rate=1e-3)
        del kept["count"]
        return state, digest(kept), digest(model)

    states, (kept, _), (last, _) = zip(*on_ranks(2, work), strict=True)
    return states, kept, last


def resume(shards, states, **options):
    """Returns the weights that the job had, and those of round 8."""

    def work(rank):
        optimizer, model = adam_worker(shards, rank, if_exists="resume", **options)
        with optimizer:
            found = digest(model), optimizer.round, model.count.item()
            together.wait()
            optimizer.load_state_dict(states[rank])
            fit(optimizer, model, 16, rate=1e-3)
        return found, digest(model)

    together = threading.Barrier(2, timeout=120)
    return on_ranks(2, work)[0]


def test_a_pause_outlasts_a_restart_and_the_timeouts_and_changes_no_bit(start):
    shards = start(2)

    def pause(step):
        if step == 5:
            command("pause", shards)

    with ThreadPoolExecutor(1) as pool:
        run = pool.submit(train, shards, 2, 20, pause, round_timeout=SHORT_SECONDS)
        wait_until(lambda: all((job_status(each) or {}).get("held_bytes") for each in shards[1:]))
        wait_until(lambda: job_status(shards[1])["state"] == "paused")
        shards[0].kill()
        shards[0].start()
        assert " paused " in command("status", shards)
        wait_until(lambda: job_status(shards[0])["checkpoint_age_seconds"] > SHORT_SECONDS + 1)
        assert [job_status(shard)["round"] for shard in shards] == [5, 5]
        assert [each["steps_per_second"] for each in job_status(shards[0])["workers"]] == [0, 0]
        command("resume", shards)
        assert run.result() == train(shards, 2, 20, job="undisturbed")


def test_a_removed_worker_stops_and_the_others_go_on(start):
    shards = start(2)
    workers = on_ranks(2, lambda rank: join(shards, new_model(), rank, 2))
    on_ranks(2, lambda rank: fit(*workers[rank], 3))
    table = command("status", shards)
    assert re.search(r"RANK +STATE +STEPS/S +LAST HEARD +BEHIND", table)
    assert "removed rank 1" in command("remove", shards, "--rank", "01")
    assert "with a rank 7" in refusal("remove", shards, "--rank", "7")
    with workers[0][0]:
        fit(*workers[0], 6)
        with pytest.raises(gradwire.FencedError, match="removed"):
            fit(*workers[1], 6)


def test_a_rollback_gives_the_bits_of_its_round(start):
    shards = start(2)
    states, kept, last = run_past_a_checkpoint(shards)
    assert "has checkpoints at rounds [4]" in command("status", shards)
    assert "only at [4]" in refusal("rollback", shards, "--round", "3")
    command("rollback", shards, "--round", "4")
    shards[1].kill()
    shards[1].start()
    assert resume(shards, states) == ((kept, 4, 5), last)


def test_a_rollback_stops_the_running_workers(start, tmp_path):
    shards = start(2)
    optimizer, model = join(shards)
    fit(optimizer, model, 4)
    kept = digest(model)
    assert "kept round 4" in command("checkpoint", shards)
    fit(optimizer, model, 8)
    command("rollback", shards, "--round", "4")
    with pytest.raises(gradwire.FencedError, match="rewound"):
        fit(optimizer, model, 9)
    round_, weights = export(shards, tmp_path / "model.safetensors")
    assert (round_, digest(weights)) == (4, kept)


def test_a_restore_gives_the_bits_of_the_backup(start, tmp_path):
    shards, new = start(2), start(2, "new")
    states, kept, last = run_past_a_checkpoint(shards)
    command("backup", shards, tmp_path / "backup", "--round", "4")
    assert "cannot be created" in refusal("backup", shards, shards[0].log_path / "backup")
    assert job_status(shards[0])["pinned_rounds"] == [4]
    assert "exists" in refusal("backup", shards, tmp_path / "backup")
    assert "exists" in refusal("restore", shards, tmp_path / "backup")
    assert "at round 4" in command("restore", new, tmp_path / "backup")
    new[0].kill()
    new[0].start()
    assert resume(new, states) == ((kept, 4, 5), last)

    command("delete", shards)
    command("restore", shards, tmp_path / "backup")
    assert resume(shards, states) == ((kept, 4, 5), last)


def test_a_backup_moves_to_another_number_of_shards(start, tmp_path):
    shards, three = start(2), start(3, "three")
    states, kept, _ = run_past_a_checkpoint(shards)
    command("backup", shards, f"{tmp_path}/two/", "--round", "4")
    for others in (three, start(1, "one")):
        assert "gradwire reshard" in refusal("restore", others, tmp_path / "two")
    assert "nothing" in refusal("restore", three, tmp_path / "nothing")
    sources, targets = tmp_path.glob("two/*"), (tmp_path / f"more/{i}" for i in range(3))
    assert cli("reshard", "--from", *sources, "--to", *targets)[0] == 0
    command("restore", three, tmp_path / "more")
    assert resume(three, states)[0] == (kept, 4, 5)


def test_backups_of_a_running_job_have_one_round_and_change_no_bit(start, tmp_path):
    shards, new = start(3), start(3, "new")
    digests, enough = {}, threading.Event()

    def work():
        optimizer, model = join(shards)
        with optimizer:
            while not enough.is_set():
                fit(optimizer, model, optimizer.steps + 1)
                digests[optimizer.round] = digest(model)
        return optimizer.steps, digest(model)

    with ThreadPoolExecutor(1) as pool:
        run = pool.submit(work)
        try:
            wait_until(lambda: digests)
            for number in range(3):
                command("backup", shards, tmp_path / str(number))
        finally:
            enough.set()
    steps, last = run.result()
    assert last == train(shards, 1, steps, job="undisturbed")
    for number in range(3):
        command("restore", new, tmp_path / str(number))
        round_, weights = export(new, tmp_path / "model.safetensors")
        assert digest(weights) == digests[round_]
        command("delete", new)


@pytest.mark.parametrize("name", ["checkpoint", "backup", "rollback"])
def test_a_job_whose_weights_only_workers_have_is_refused(start, tmp_path, name):
    shards = start()
    arguments = {"checkpoint": [], "backup": [tmp_path / "backup"], "rollback": ["--round", "1"]}
    assert "has no job" in refusal(name, shards, *arguments[name])
    train(shards, 1, 2, recipe="gradient")
    assert "saved states" in refusal(name, shards, *arguments[name])
    assert not list(tmp_path.glob("backup*"))


class TestWorkerTokens:
    @pytest.fixture
    def shards(self, start, tmp_path):
        self.secret = {"GRADWIRE_TOKEN": new_token()}
        return start(2, env=self.secret)

    def token(self, rank):
        return new_token("--job", "j", "--rank", str(rank), env=self.secret)

    def run(self, shards, *arguments, env=None):
        return cli(*arguments, "--servers", servers(shards), "--job", "j", env=env or self.secret)

    def test_they_train_and_resume_but_do_nothing_else(self, shards, tmp_path):
        tokens = [self.token(0), self.token(1)]

        def work(rank, state=None):
            options = {"token": tokens[rank], "if_exists": "resume" if state else "join"}
            optimizer, model = adam_worker(shards, rank, state, **options)
            with optimizer:
                fit(optimizer, model, 4)
                optimizer.checkpoint()
                state = copy.deepcopy(optimizer.state_dict())
                fit(optimizer, model, 8)
            return state, digest(model)

        first = on_ranks(2, work)
        assert on_ranks(2, lambda rank: work(rank, first[rank][0]))[0][1] == first[0][1]
        for options, message in [
            ({"rank": 1, "if_exists": "resume"}, "may not speak for rank 1"),
            ({"rank": 0, "if_exists": "replace"}, "may not replace a job"),
            ({"rank": 0, "job": "other"}, "does not open"),
        ]:
            with pytest.raises(gradwire.DeniedError, match=message):
                adam_worker(shards, token=tokens[0], **options)
        holder = {"GRADWIRE_TOKEN": tokens[0]}
        for arguments in [
            ["delete"],
            ["pause"],
            ["remove", "--rank", "1"],
            ["checkpoint"],
            ["backup", tmp_path / "backup", "--round", "2"],
        ]:
            status, output = self.run(shards, *arguments, env=holder)
            assert (status, "may not" in output) == (1, True), output
        assert job_status(shards[0])["round"] == 4

    def test_one_cannot_roll_back_those_who_train(self, shards):
        optimizer, model = join(shards, token=self.token(0))
        with optimizer:
            fit(optimizer, model, 2)
            optimizer.checkpoint()
            holder = {"GRADWIRE_TOKEN": self.token(1)}
            assert "may not rewind" in self.run(shards, "rollback", "--round", "2", env=holder)[1]
            fit(optimizer, model, 4)

    def test_a_revocation_lasts_until_a_new_one_is_made(self, shards, start, tmp_path):
        old = self.token(0)
        optimizer, model = join(shards, token=old)
        fit(optimizer, model, 2)
        assert self.run(shards, "remove", "--rank", "0")[0] == 0
        with pytest.raises(gradwire.DeniedError, match="revoked"):
            fit(optimizer, model, 3)
        assert self.run(shards, "backup", tmp_path / "backup")[0] == 0
        new = start(2, "new", env=self.secret)
        assert self.run(new, "restore", tmp_path / "backup")[0] == 0
        for fleet in (shards, new):
            for shard in fleet:
                shard.kill()
                shard.start()
            with pytest.raises(gradwire.DeniedError, match="revoked"):
                join(fleet, token=old)
            optimizer, model = join(fleet, token=self.token(0))
            with optimizer:
                fit(optimizer, model, 4)
