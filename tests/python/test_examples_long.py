"""The examples that start as DDP scripts, and those for several sites."""

import os
import re
import subprocess
import sys

import pytest

from test_host import hosted
from tools.ports import free_ports
from tools.processes import PROGRAM, ROOT, output_of, reaped, spawn

pytestmark = pytest.mark.long

TORCHRUN = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--nproc-per-node=2"]
LOCAL = {"GLOO_SOCKET_IFNAME": "lo"}

# These stand in for a cluster of one node.
SLURM = {"srun": 'exec "$@"', "scontrol": "echo 127.0.0.1"}


def losses(script, *flags):
    output = output_of(*TORCHRUN, "--local-addr=127.0.0.1", script, *flags, env=LOCAL)
    print(f"\n{script}: {output}")
    return [float(each) for each in re.findall(r"loss ([\d.]+)", output)]


def as_ddp(name, tmp_path):
    lines = (ROOT / "examples" / name).read_text().splitlines(keepends=True)
    kept = [line for line in lines if not line.endswith("# Added.\n")]
    assert len(lines) - len(kept) == 3
    (script := tmp_path / name).write_text("".join(kept))
    return script


def test_the_gpt_is_three_lines_from_ddp(tmp_path):
    (ours,), (theirs,) = losses(ROOT / "examples/gpt.py"), losses(as_ddp("gpt.py", tmp_path))
    assert ours < 1.05 * theirs


def test_the_gpt_compiles():
    assert losses(ROOT / "examples/gpt.py", "--compile", "--steps=60")[0] < 3.2


def test_lora_is_three_lines_from_ddp(tmp_path):
    (first, ours), (_, theirs) = map(
        losses, [ROOT / "examples/lora.py", as_ddp("lora.py", tmp_path)]
    )
    assert first - ours > 0.95 * (first - theirs) > 0


def test_a_site_under_torchrun_and_one_under_slurm(tmp_path, port):
    for name, body in SLURM.items():
        (tmp_path / name).write_text(f"#!/bin/sh\n{body}\n")
        (tmp_path / name).chmod(0o755)
    folders = [tmp_path, PROGRAM.parent, os.path.dirname(sys.executable), os.environ["PATH"]]
    script = ROOT / "examples/island.py"
    with hosted(tmp_path / "data", port) as (home, cluster), free_ports(1) as (meeting,):
        cluster |= {"PATH": ":".join(map(str, folders)), "RENDEZVOUS_PORT": meeting}
        cluster |= {"SLURM_JOB_NODELIST": "n1", "SLURM_JOB_NUM_NODES": 1, "SLURM_JOB_ID": 7}
        cluster |= {"SLURM_GPUS_PER_NODE": 2}
        commands = [
            ([*TORCHRUN, "--local-addr=127.0.0.1", script], home),
            (["bash", ROOT / "examples/island.sbatch", script, "--fsdp"], cluster),
        ]
        sites = [spawn(command, env | LOCAL, stdout=subprocess.PIPE) for command, env in commands]
        with reaped(sites):
            outputs = [site.communicate(timeout=900)[0] for site in sites]
    print(*outputs)
    assert all(float(re.search(r"accuracy ([\d.]+)", each)[1]) > 86 for each in outputs)
