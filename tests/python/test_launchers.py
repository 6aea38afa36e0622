"""However the ranks were started, they train one model. launch_test.cc has more variables."""

import sys

import pytest

import launcher_runs
from forked_ranks import agreed, copy_of, difference, forked_ranks
from schemes import SCHEMES
from support import new_model
from tools.processes import ROOT, reaped, spawn

MASTER = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": "{port}"}
SRUN = {"SLURM_PROCID": "{rank}", "SLURM_STEP_ID": "0", "SLURM_STEP_NUM_TASKS": "{world_size}"}
MPIRUN = {"OMPI_COMM_WORLD_RANK": "{rank}", "OMPI_COMM_WORLD_SIZE": "{world_size}"}
LAUNCHES = {
    "env": {"init_method": "env://", "variables": MASTER},
    "tcp": {"init_method": "tcp://127.0.0.1:{port}", "given": ["rank"]},
    "file": {"init_method": "file://{folder}/store", "given": ["world_size"]},
    "srun": {"variables": {**SRUN, "SLURM_STEP_NODELIST": "localhost", "MASTER_PORT": "{port}"}},
    "mpirun": {"variables": {**MPIRUN, **MASTER}},
}


@pytest.fixture(scope="module")
def run():
    with forked_ranks("launcher_runs") as runner:
        yield runner


@pytest.mark.parametrize("launch", LAUNCHES)
def test_ranks_without_torchruns_variables_train_together(run, launch):
    results = run("under", **LAUNCHES[launch])
    agreed(results)
    assert [each["places"] for each in results] == [[(0, 2)] * 2, [(1, 2)] * 2]
    assert [each["total"] for each in results] == [2, 2]


def test_hooks_meet_within_their_own_process_groups(run):
    results = run("hooks_in_pairs", ranks=4)
    assert difference(agreed(results[:2]), agreed(results[2:])) > 0


@pytest.mark.parametrize("scheme", SCHEMES)
def test_join_carries_a_rank_with_fewer_batches_to_the_next_collective(run, scheme):
    results = run("uneven", scheme=scheme, exact=False)
    assert difference(agreed(results), copy_of(new_model())) > 0
    assert [each["steps"] for each in results] == [14, 14]


@pytest.mark.parametrize("scheme", ["dgc", "gradient"])
def test_join_gives_ddps_weights_with_nothing_compressed(run, scheme):
    ours = agreed(run("uneven", scheme=scheme, exact=True))
    assert difference(ours, agreed(run("uneven", scheme=scheme, exact=True, ddp=True))) < 1e-5


def test_ranks_that_cannot_meet_all_stop(run):
    for each in run("under", variables=MPIRUN, raises=True):
        assert "no way to find each other. Set MASTER_ADDR" in each["error"]
    for each in run("federate", raises=True):
        assert "would train a job of its own" in each["error"]
    (parent,) = run("spawn_without_a_group", ranks=None, raises=True)
    assert "from mp.spawn, but nothing says of how many" in parent["error"]


@pytest.mark.long
@pytest.mark.parametrize(("victim", "kind"), [(0, "shard"), (1, "shard"), (1, "serverless")])
def test_two_torchrun_nodes_meet_again_after_a_restart(tmp_path, port, victim, kind):
    command = [sys.executable, "-m", "torch.distributed.run", "--nnodes=2", "--max-restarts=1"]
    command += ["--rdzv-backend=c10d", f"--rdzv-endpoint=127.0.0.1:{port}"]
    command += ["--local-addr=127.0.0.1", launcher_runs.__file__, tmp_path, victim, kind]
    with reaped([spawn(command, {"PYTHONPATH": ROOT}) for _ in range(2)]) as nodes:
        assert [node.wait(300) for node in nodes] == [0, 0]
    assert {each.name for each in tmp_path.iterdir()} == {"failed", "0 of 2", "1 of 2"}
