"""Real shards that run out of disk space, inodes, descriptors or threads."""

import contextlib
import json
import os
import resource
import socket
import subprocess
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

import gradwire
from support import SHORT_SECONDS, cli, get, job_status, join, train, wait_until
from test_security import as_dealer
from tools.processes import PROGRAM, reaped, servers, spawn


class Disk:
    """A small file system. Processes see it at `path` if they run under `prefix`."""

    def __init__(self, path, holder):
        self.path = path
        self.prefix = ["nsenter", "--mount", "--target", str(holder.pid)]
        self.ballast = Path(f"/proc/{holder.pid}/root{path}/ballast")
        self.ballast.mkdir()

    def fill(self, what="blocks"):
        with contextlib.suppress(OSError):
            for number in range(1000):
                with (self.ballast / str(number)).open("ab", buffering=0) as file:
                    while what == "blocks":
                        file.write(bytes(1 << 20))

    def free(self):
        for path in self.ballast.iterdir():
            path.unlink()


@pytest.fixture
def disk(tmp_path):
    if os.geteuid() != 0:
        pytest.skip("needs root, for namespaces")
    # A mount namespace keeps it private, and takes it away with its last process.
    (path := tmp_path / "disk").mkdir()
    script = 'mount -t tmpfs -o size=64m,nr_inodes=200 tmpfs "$0" && echo up && exec sleep 600'
    command = ["unshare", "--mount", "sh", "-c", script, path]
    with reaped([spawn(command, stdout=subprocess.PIPE)]) as (holder,):
        assert holder.stdout.readline() == "up\n"
        yield Disk(path, holder)


def shard_status(shard):
    return json.loads(get(shard.http, "/status"))


def await_hold(shard, disk=None, what="blocks"):
    """Goes on filling `disk`, since the shard frees some of it by itself."""

    def is_held():
        if disk:
            disk.fill(what)
        return shard_status(shard)["shortage"]

    return wait_until(is_held)


def test_a_full_disk_holds_the_job_and_costs_nothing(start, disk):
    (shard,) = start(name="disk/fleet", prefix=disk.prefix)
    options = {"density": 1, "timeout": SHORT_SECONDS, "lease": SHORT_SECONDS}
    with ThreadPoolExecutor(1) as pool:
        run = pool.submit(train, [shard], 2, 20, lambda step: step == 5 and disk.fill(), **options)
        try:
            assert "the disk is full" in await_hold(shard)
            assert "the disk is full" in shard.log()
            assert "\ngradwire_out_of_room 1\n" in get(shard.http, "/metrics")
            status, output = cli("status", "--servers", shard.address)
            assert (status, " held " in output, "the disk is full" in output) == (0, True, True)
            time.sleep(SHORT_SECONDS + 1)  # Past the timeout and the lease.
        finally:
            disk.free()
        assert run.result() == train(start(), 2, 20, density=1)
    assert job_status(shard)["evictions"] == 0
    assert "\ngradwire_out_of_room 0\n" in get(shard.http, "/metrics")


def test_a_worker_that_gives_up_names_the_full_disk(start, disk):
    shards = start(name="disk/fleet", prefix=disk.prefix)
    options = {"density": 1, "round_timeout": SHORT_SECONDS}
    try:
        with pytest.raises(gradwire.UnavailableError, match=r"room to write: .*the disk is full"):
            train(shards, 1, 10**6, lambda step: step == 1 and disk.fill(), **options)
    finally:
        disk.free()


@pytest.mark.parametrize(
    ("what", "durability"), [("inodes", "journal"), ("blocks", "checkpoints"), ("size", "journal")]
)
def test_other_shortages_hold_it_too(start, disk, what, durability):
    flags = ["--durability", durability, "--checkpoint-interval", 0.001]
    (shard,) = start(name="disk/fleet", prefix=disk.prefix, flags=flags)

    def limit_sizes(size):
        resource.prlimit(shard.process.pid, resource.RLIMIT_FSIZE, (size, resource.RLIM_INFINITY))

    with ThreadPoolExecutor(1) as pool:
        holds = []

        def hold_and_release():
            try:
                return await_hold(shard, None if what == "size" else disk, what)
            finally:
                disk.free()
                limit_sizes(resource.RLIM_INFINITY)

        def strike(step):
            if step == 3:
                limit_sizes(4000) if what == "size" else disk.fill(what)
                holds.append(pool.submit(hold_and_release))
            if step == 29:
                holds[0].result()

        disturbed = train([shard], 2, 30, strike)
        assert ("ulimit -f" if what == "size" else "the disk is full") in holds[0].result()
    assert disturbed == train(start(), 2, 30)
    assert job_status(shard)["reseeds"] == 0


def test_a_shard_starts_and_stops_on_a_full_disk(start, disk):
    disk.fill()
    (shard,) = start(name="disk/fleet", prefix=disk.prefix)

    def restart(step):
        if step == 3:
            shard.kill()
            disk.fill()
            shard.start()
            await_hold(shard)
            assert (job_status(shard)["state"], job_status(shard)["round"]) == ("held", 3)
            status, output = cli("delete", "--servers", shard.address, "--job", "none")
            assert (status, "has no job" in output) == (1, True)
            assert shard.stop() == 1
            assert "stopped without a last checkpoint: the disk is full" in shard.log()
            shard.start()
            await_hold(shard)
            disk.free()

    await_hold(shard)
    disk.free()
    assert train([shard], 2, 6, restart) == train(start(), 2, 6)


def test_deleting_a_job_makes_room(start, disk):
    (shard,) = start(name="disk/fleet", prefix=disk.prefix)
    train([shard], 1, 1, job="old", width=50_000)
    shard.stop()
    shard.start()
    with ThreadPoolExecutor(1) as pool:
        run = pool.submit(train, [shard], 2, 30, lambda step: step == 5 and disk.fill(), density=1)
        try:
            await_hold(shard)
            assert cli("delete", "--servers", shard.address, "--job", "old")[0] == 0
            disturbed = run.result(60)
        finally:
            disk.free()
    assert job_status(shard, "old") is None
    assert disturbed == train(start(), 2, 30, density=1)


def test_a_job_that_never_fitted_can_be_deleted(start, disk):
    (disk.ballast / "most").write_bytes(bytes(52 << 20))
    (shard,) = start(name="disk/fleet", prefix=disk.prefix)
    with pytest.raises(gradwire.UnavailableError, match="round_timeout"):
        train([shard], 1, 1, job="big", width=150_000, round_timeout=SHORT_SECONDS)
    assert job_status(shard, "big")["state"] == "held"
    assert cli("delete", "--servers", shard.address, "--job", "big")[0] == 0
    assert train([shard], 2, 5) == train(start(), 2, 5)


def test_export_and_reshard_name_a_full_disk_and_can_be_run_again(start, disk):
    (shard,) = start()
    train([shard], 1, 2, width=5000)

    def run(*arguments):
        process = spawn([*disk.prefix, PROGRAM, *arguments], stderr=subprocess.PIPE)
        return process.communicate(timeout=60)[1], process.returncode

    export = ["export", disk.path / "model", "--servers", shard.address, "--job", "j"]
    reshard = ["reshard", "--from", shard.data_dir, "--to", disk.path / "a", disk.path / "b"]
    (disk.ballast / "gap").write_bytes(bytes(300_000))
    disk.fill()
    (disk.ballast / "gap").unlink()
    message, status = run(*export)
    assert (status, "No space left" in message) == (1, True)
    assert os.listdir(disk.ballast.parent) == ["ballast"]
    shard.stop()
    message, status = run(*reshard)
    assert (status, "the disk is full" in message) == (1, True)
    disk.free()
    assert run(*reshard)[1] == 0


@pytest.fixture
def crowd():
    """Closes what it is given, at the end. There is room for many sockets meanwhile."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    if hard < 4096:
        pytest.skip("needs a hard limit of 4,096 open files")
    resource.setrlimit(resource.RLIMIT_NOFILE, (hard, hard))
    with contextlib.ExitStack() as stack:
        yield stack
    resource.setrlimit(resource.RLIMIT_NOFILE, (soft, hard))


def test_the_soft_limit_on_files_does_not_count(start, crowd):
    (shard,) = start(prefix=["prlimit", "--nofile=1024:4096"])
    for _ in range(1100):
        crowd.enter_context(as_dealer(shard))
    train([shard], 2, 3)
    assert shard_status(shard)["connections_turned_away"] == 0


def test_the_shard_that_rank_0_hosts_raises_it_too(crowd):
    hard = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    resource.setrlimit(resource.RLIMIT_NOFILE, (1024, hard))
    with join([], job=None)[0]:
        assert resource.getrlimit(resource.RLIMIT_NOFILE) == (hard, hard)


def test_connections_at_the_hard_limit_starve_nothing(start, crowd):
    (shard,) = start(prefix=["prlimit", "--nofile=256"], flags=["--checkpoint-interval", 0.001])
    host, port = shard.http.split(":")

    def throng(step):
        if step == 2:
            while shard_status(shard)["connections_turned_away"] < 20:
                crowd.enter_context(as_dealer(shard))
            status, output = cli("status", "--servers", servers([shard]))
            assert (status, "connections away" in output) == (0, True)
            with pytest.raises(gradwire.UnavailableError, match="limit on open files"):
                join([shard], job="late", timeout=SHORT_SECONDS)
            for _ in range(300):
                idle = crowd.enter_context(socket.socket())
                idle.setblocking(False)
                idle.connect_ex((host, int(port)))
        if step == 20:
            crowd.close()

    assert train([shard], 2, 21, throng) == train([shard], 2, 21, job="calm")
    assert "ulimit -Hn" in shard.log()
    assert "Every job is held" not in shard.log()
    assert job_status(shard)["checkpoints"] > 2


def test_too_few_threads_are_named_or_done_without(start):
    # Each thread's stack takes this much address space.
    def allowing(threads):
        return ["prlimit", f"--stack={16 << 30}", f"--as={(threads * 16 + 8) << 30}"]

    with pytest.raises(ChildProcessError, match="only 5 of 14 threads can be started"):
        start(name="few", prefix=allowing(5))
    (shard,) = start(name="enough", prefix=allowing(24), threads=64)
    assert train([shard], 2, 5) == train(start(name="calm"), 2, 5)
    assert "of 64 threads" in shard.log()
