"""examples/train.py, as a pod that is evicted and replaced."""

import subprocess
import sys

import pytest

from small_data import write_small_data_set
from support import job_status, wait_until
from tools.processes import ROOT, reaped, spawn


@pytest.mark.long
def test_sigterm_leaves_the_job_unfinished_and_a_restart_ends_it_at_the_same_step(start, tmp_path):
    (shard,) = start()
    write_small_data_set(tmp_path / "data", images=512)
    command = [sys.executable, ROOT / "examples/train.py", "--data", tmp_path / "data"]
    command += ["--epochs", 40]
    env = {"GRADWIRE_SERVERS": shard.address, "GRADWIRE_JOB": "j"}
    with reaped([spawn(command, env, stdout=subprocess.DEVNULL)]) as (first,):
        wait_until(lambda: (job_status(shard) or {}).get("round", 0) > 20)
        first.terminate()
        assert first.wait(60) == 143
    assert job_status(shard)["state"] == "idle"
    with reaped([spawn(command, env, stdout=subprocess.DEVNULL)]) as (second,):
        assert second.wait(300) == 0
    assert job_status(shard)["state"] == "finished"
    assert job_status(shard)["round"] == 40 * 512 // 32
