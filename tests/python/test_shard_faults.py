"""Real shards that are killed, lose their disks, or find them damaged."""

import itertools
import os
import random
import shutil
import struct
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from support import cli, digest, fit, get, job_status, join, train, wait_until
from tools import network
from tools.processes import ShardProcess, new_token, reaped, spawn

needs_root = pytest.mark.skipif(os.geteuid() != 0, reason="needs root, for namespaces")


def test_fifty_kills_change_no_bit(start):
    """With this interval and model, a shard is writing a checkpoint much of the time."""
    token = new_token()
    shards = start(2, flags=["--checkpoint-interval", 0.02], env={"GRADWIRE_TOKEN": token})
    options = {"width": 20_000, "density": 0.002, "token": token}
    steps, chance, progress, kills = 120, random.Random(0), [0], [0]

    def keep_pace(step):
        progress[0] = step
        wait_until(lambda: kills[0] >= min(50, step // 2 - 2))

    with ThreadPoolExecutor(1) as pool:
        run = pool.submit(train, shards, 3, steps, keep_pace, **options)
        while kills[0] < 50:
            wait_until(lambda: progress[0] >= 2 * kills[0] or run.done())
            assert not run.done(), run.result()
            time.sleep(chance.uniform(0, 0.05))
            shard = chance.choice(shards)
            shard.kill()
            # One in five is killed again while it may still be recovering.
            if chance.random() < 0.2:
                shard.launch()
                time.sleep(chance.uniform(0, 0.08))
                shard.kill()
            shard.start()
            kills[0] += 1
        disturbed = run.result()
    assert [job_status(shard)["reseeds"] for shard in shards] == [0, 0]
    logs = "".join(shard.log_path.read_text() for shard in shards)
    assert "discarding a checkpoint that was cut short" in logs
    assert disturbed == train(shards, 3, steps, job="calm", **options)


@pytest.mark.parametrize("recipe", ["dgc", "dgc-paper"])
@pytest.mark.parametrize("loss", ["disk", "unjournaled rounds", "old copy"])
def test_a_shard_that_lost_state_is_reseeded_and_says_so(start, tmp_path, loss, recipe):
    shards = start(2, flags=["--durability", "checkpoints"] if loss == "unjournaled rounds" else [])
    victim = shards[1]

    def strike(step):
        if step == 3 and loss == "old copy":
            victim.kill()
            shutil.copytree(victim.data_dir, tmp_path / "old")
            victim.start()
        if step == 10:
            victim.kill()
            if loss != "unjournaled rounds":
                shutil.rmtree(victim.data_dir)
            if loss == "old copy":
                shutil.copytree(tmp_path / "old", victim.data_dir)
            victim.start()

    final = train(shards, 2, 30, strike, recipe=recipe)
    assert "re-seeded from a worker at round 10" in victim.log()
    assert 'gradwire_reseeds_total{training_job="j"} 1' in get(victim.http, "/metrics")
    optimizer, model = join(shards, if_exists="resume", recipe=recipe)
    optimizer.close()
    assert digest(model) == final


def test_an_edit_outlives_the_loss_of_the_shard(start):
    (shard,) = start()
    optimizer, model = join([shard])
    shard.kill()
    shutil.rmtree(shard.data_dir)
    shard.start()
    model[0].weight.detach().zero_()
    with optimizer:
        optimizer.step()
    assert not model[0].weight.any()
    optimizer, later = join([shard], if_exists="resume")
    optimizer.close()
    assert digest(later) == digest(model)


def serve(data_dir):
    return cli("serve", "--listen", "127.0.0.1:0", "--data-dir", data_dir)


def test_a_directory_that_is_taken_or_foreign_is_left_alone(start, tmp_path):
    (shard,) = start()
    assert "another process is using it" in serve(shard.data_dir)[1]
    train([shard], 1, 2)
    (tmp_path / "home").mkdir()
    (tmp_path / "home/thesis.txt").touch()
    assert "Choose an empty directory" in serve(tmp_path / "home")[1]
    assert os.listdir(tmp_path / "home") == ["thesis.txt"]


def flip(path):
    data = bytearray(path.read_bytes())
    data[len(data) // 2] ^= 0x10
    path.write_bytes(data)


def halve(path):
    os.truncate(path, path.stat().st_size // 2)


def contents_of(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def test_a_damaged_file_is_an_error_or_is_harmless(start, tmp_path):
    (shard,) = start()
    optimizer, model = join([shard])
    with optimizer:
        fit(optimizer, model, 5)
        assert shard.stop() == 0  # So that the store has tables and blobs, as well as a log.
        shard.start()
        fit(optimizer, model, 10)
    shard.kill()
    whole = tmp_path / "whole"
    shard.data_dir.rename(whole)
    files = [path.relative_to(whole) for path in whole.rglob("*") if path.is_file()]
    files = [name for name in files if (whole / name).stat().st_size > 0]
    refused = set()
    for name, damage in itertools.product(files, [flip, halve, Path.unlink]):
        shutil.rmtree(shard.data_dir, ignore_errors=True)
        shutil.copytree(whole, shard.data_dir)
        damage(shard.data_dir / name)
        evidence = contents_of(shard.data_dir)
        try:
            shard.start()
        except ChildProcessError:
            assert shard.process.returncode == 1, shard.log()
            assert "gradwire: --data-dir" in shard.log()
            assert contents_of(shard.data_dir) == evidence, (name, damage)
            refused.add((name.suffix or name.name, damage))
            continue
        optimizer, restored = join([shard], if_exists="resume")
        optimizer.close()
        shard.kill()
        assert (optimizer.round, digest(restored)) == (10, digest(model)), (name, damage)
    assert refused >= set(itertools.product([".log", "GRADWIRE"], [flip, halve, Path.unlink]))


def test_a_torn_end_of_the_log_costs_nothing(start):
    (shard,) = start()
    tails = {3: struct.pack("<IHB", 1, 800, 1) + b"\1" * 400 + bytes(400), 6: bytes(40_000) + b"?"}

    def cut_power(step):
        if step in tails:
            shard.kill()
            with max(shard.data_dir.glob("rocksdb/*.log")).open("ab") as log:
                log.write(tails[step])
            shard.start()
            assert "dropping the torn end of RocksDB's log" in shard.log()

    assert train([shard], 2, 9, cut_power) == train([shard], 2, 9, job="calm")
    assert job_status(shard)["reseeds"] == 0


@needs_root
def test_a_shard_is_found_at_a_new_address_under_its_name(start, tmp_path):
    secret = {"GRADWIRE_TOKEN": new_token()}
    hosts_file = tmp_path / "hosts"
    with network.hosts(3) as (old, new, home), reaped([]) as workers:
        hosts_file.write_text(f"{old.address} shard.test\n")
        shard = ShardProcess(tmp_path, env=secret, host=old.address, prefix=old.prefix)
        port = shard.address.split(":")[1]
        script = 'mount --bind "$0" /etc/hosts && exec "$@"'
        program = [sys.executable, Path(__file__).with_name("worker_process.py"), 300]
        command = [*home.prefix, "sh", "-c", script, hosts_file, *program]
        env = {**secret, "PYTHONPATH": os.pathsep.join(sys.path)}
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
        workers.append(spawn([*command, f'{{"servers": "shard.test:{port}"}}'], env, **pipes))
        try:
            print(file=workers[0].stdin, flush=True)
            assert "20\n" in workers[0].stdout
            # The old host vanishes without closing its connections.
            network.ip(f"-n {old.namespace} link set eth0 down")
            shard.kill()
            hosts_file.write_text(f"{new.address} shard.test\n")
            shard.prefix, shard.address = new.prefix, f"{new.address}:{port}"
            shard.http = f"{new.address}:0"
            shard.start()
            final = workers[0].stdout.read().split()[-1]
        finally:
            shard.kill()
    assert final == train(start(), 1, 300)
