"""The shard process as an operator sees it."""

import json
import re
import signal
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

import gradwire
from support import cli, digest, fit, join, on_ranks, train, wait_until
from tools.processes import PROGRAM, ROOT, reaped, servers, spawn

ODD_NAME = '../a "b" {c}\\ <é> %s'


def test_version():
    assert cli("--version") == (0, f"gradwire {gradwire.__version__}\n")


def test_several_jobs_survive_sigterm(start):
    shards = start(2)
    jobs = {ODD_NAME: 5, "..": 9}
    digests = on_ranks(2, lambda i: train(shards, 2, list(jobs.values())[i], job=list(jobs)[i]))
    for shard in shards:
        assert shard.stop() == 0
        shard.start()
    status, output = cli("status", "--servers", servers(shards))
    assert status == 0
    assert re.search(rf"1 of 2 .* finished +5 .* {re.escape(ODD_NAME)}\n", output)
    listed = json.loads(cli("status", "--json", env={"GRADWIRE_SERVERS": servers(shards)})[1])
    assert [{job["name"]: job["round"] for job in shard["jobs"]} for shard in listed] == [jobs] * 2
    for name, expected in zip(jobs, digests, strict=True):
        optimizer, model = join(shards, job=name, if_exists="resume")
        optimizer.close()
        assert digest(model) == expected


def test_status_waits_for_a_shard_that_starts_after_it(start):
    (shard,) = start()
    shard.kill()
    with ThreadPoolExecutor() as pool:
        asked = pool.submit(cli, "status", "--json", "--servers", shard.address, "--timeout", 25)
        time.sleep(0.5)
        shard.start()
        status, output = asked.result()
    assert status == 0, output
    assert json.loads(output.splitlines()[-1])[0]["refused_messages"] == 0


@pytest.mark.parametrize(("interval", "finished"), [(0.2, False), (1000, True)])
def test_checkpoints_come_by_the_clock_and_at_the_end(start, interval, finished):
    flags = ["--durability", "checkpoints", "--checkpoint-interval", interval]
    (shard,) = start(flags=[*flags, "--log-level", "debug"])
    optimizer, model = join([shard])
    fit(optimizer, model, 5)
    if finished:
        optimizer.close()
    wait_until(lambda: "checkpointed at round 5" in shard.log())
    assert cli("status", "--servers", shard.address)[0] == 0  # It commits before it answers.
    shard.kill()
    shard.start()
    second, restored = join([shard], if_exists="resume")
    second.close()
    assert (second.round, digest(restored)) == (5, digest(model))


@pytest.mark.parametrize(
    "text",
    [
        "shard = 2\nshards = 3\ndurability = checkpoints\n",
        '# comment\r\n\r\n  Shard=2 \r\nSHARDS = "3"\r\ndurability = Checkpoints  \r\n',
        "\ufeffshard = 2\rshards = 3\rdurability = checkpoints\r",
        "[serve]\nshard = 2\nshards = 3 # three\ndurability = 'checkpoints'\nmax_memory = 1 GiB",
    ],
)
def test_flags_from_a_file_and_the_environment(tmp_path, text):
    (config := tmp_path / "shard.conf").write_bytes(text.encode())
    env = {"GRADWIRE_LISTEN": " tcp://LocalHost:0\r", "GRADWIRE_DATA_DIR": tmp_path / "data"}
    with reaped([spawn([PROGRAM, "serve", "--config", config], env, stderr=subprocess.PIPE)]) as (
        p,
    ):
        line = p.stderr.readline()
        address = re.search(r"shard 2 of 3 listening on (\S+)", line)
        assert address, line
        assert '"durability":"checkpoints"' in cli("status", "--json", "--servers", address[1])[1]


def test_an_unknown_key_in_the_file_is_refused(tmp_path):
    (config := tmp_path / "shard.conf").write_text("data-directory = /somewhere\n")
    status, output = cli("serve", "--listen", "127.0.0.1:0", "--config", config)
    assert status == 2
    assert "data-directory" in output


def test_ctrl_c_leaves_nothing_of_the_demo():
    with reaped(
        [spawn([sys.executable, "-m", "tools.demo"], cwd=ROOT, stdout=subprocess.PIPE)]
    ) as (demo,):
        assert any(re.match(r"step .* loss .* ratio", line) for line in demo.stdout)
        lists = Path(f"/proc/{demo.pid}/task").glob("*/children")
        children = [pid for path in lists for pid in path.read_text().split()]
        assert len(children) == 6
        demo.send_signal(signal.SIGINT)
        assert demo.wait(60) == 130
    assert not [pid for pid in children if Path(f"/proc/{pid}").exists()]
