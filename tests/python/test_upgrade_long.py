"""The released version, built from git's history, beside this one."""

import json
import os
import subprocess
import sys

import pytest

import gradwire
from support import admin, cli, digest, fit, join, on, on_ranks
from tools import processes
from tools.processes import ROOT, output_of, reaped, servers, spawn

pytestmark = pytest.mark.long

RELEASE = "3a18869"
RANKS = 2


@pytest.fixture(scope="module")
def released():
    folder = ROOT / "build" / f"release-{RELEASE}"
    if not (folder / "CMakeLists.txt").exists():
        folder.mkdir(exist_ok=True)
        output_of("git", "archive", "--output", folder / "source.tar", RELEASE, cwd=ROOT)
        output_of("tar", "-xf", "source.tar", cwd=folder)
    choices = ["CMAKE_BUILD_TYPE=Release", "CMAKE_UNITY_BUILD=ON", "CMAKE_UNITY_BUILD_BATCH_SIZE=0"]
    choices += ["GRADWIRE_PYTHON=ON", "GRADWIRE_CUDA=OFF", f"Python_EXECUTABLE={sys.executable}"]
    output_of("cmake", "-B", "build", "-GNinja", *(f"-D{each}" for each in choices), cwd=folder)
    output_of("ninja", "-Cbuild", f"-j{os.cpu_count()}", "gradwire", "_core", cwd=folder)
    return folder


@pytest.fixture
def old_shards(released, start, monkeypatch):
    """Each runs this version from its next start."""
    with monkeypatch.context() as patch:
        patch.setattr(processes, "PROGRAM", released / "build/gradwire")
        return start(2)


def train_as_released(released, shards, at_step=None, **options):
    """Two workers of the release take 400 steps. Returns their digest."""

    def launch(rank):
        given = json.dumps(on(shards, rank=rank, world_size=RANKS, **options))
        command = [sys.executable, released / "tests/python/worker_process.py", 400, given]
        env = {"PYTHONPATH": f"{released / 'python'}:{released}"}
        return spawn(command, env, stdin=subprocess.PIPE, stdout=subprocess.PIPE, cwd=released)

    with reaped([launch(rank) for rank in range(RANKS)]) as workers:
        for worker in workers:
            print(file=worker.stdin, flush=True)
        for line in workers[0].stdout:
            (at_step or {}).get(line.strip(), lambda: None)()
        assert line == workers[1].stdout.readlines()[-1]
        assert [worker.wait() for worker in workers] == [0, 0]
    return line.strip()


@pytest.mark.parametrize("recipe", ["dgc", "delta", "gradient"])
def test_shards_are_upgraded_under_a_running_job(released, old_shards, recipe):
    def stop_the_first():
        assert old_shards[0].stop() == 0
        old_shards[0].start()

    def kill_the_second():
        old_shards[1].kill()
        old_shards[1].start()

    expected = train_as_released(released, old_shards, job="undisturbed", recipe=recipe)
    events = {"20": stop_the_first, "200": kill_the_second}
    assert train_as_released(released, old_shards, events, recipe=recipe) == expected

    def go_on(rank):
        optimizer, model = join(old_shards, None, rank, RANKS, recipe=recipe, if_exists="resume")
        with optimizer:
            assert (digest(model), optimizer.steps) == (expected, 400)
            fit(optimizer, model, 410)
        return digest(model)

    assert len(set(on_ranks(RANKS, go_on))) == 1


def test_released_shards_refuse_what_they_cannot_do(old_shards):
    later = [{"screening": "robust"}, {"pace": 1, "local_steps": 4}, {"plan": "near"}]
    for options in later:
        with pytest.raises(gradwire.MismatchError, match="Upgrade the shards first"):
            join(old_shards, job=str(options), **options)
    optimizer, model = join(old_shards)
    with optimizer:
        fit(optimizer, model, 4)
    for command in (["pause"], ["checkpoint"], ["remove", "--rank", "0"]):
        assert "Upgrade the shards first" in admin(command[0], old_shards, *command[1:])[1]
    for shard in old_shards:
        shard.stop()
        shard.start()
    for options in later:
        assert cli("delete", "--servers", servers(old_shards), "--job", str(options))[0] == 0
        optimizer, model = join(old_shards, job=str(options), **options)
        with optimizer:
            fit(optimizer, model, 4)
