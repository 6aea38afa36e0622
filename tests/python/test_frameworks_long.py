"""Real models through both frameworks, under torchrun, with each rank on a host of its own."""

import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

from tools import network
from tools.processes import ROOT, output_of, reaped, spawn, wait_for_all

pytestmark = pytest.mark.long
needs_root = pytest.mark.skipif(os.geteuid() != 0, reason="needs root, for namespaces")

TORCHRUN = [sys.executable, "-m", "torch.distributed.run"]


def measure(framework, folder, stock, **task):
    """Rank 0 hosts the shard, so either interface carries one worker's traffic, and Gloo's."""
    folder.mkdir()
    task = json.dumps({"stock": stock, "folder": str(folder), **task})
    script = [Path(__file__).with_name("framework_traffic.py"), framework, task]
    env = {"PYTHONPATH": ROOT, "GLOO_SOCKET_IFNAME": "eth0", "HF_HUB_OFFLINE": 1}
    with network.hosts(2) as hosts, reaped([]) as launchers:
        for rank, host in enumerate(hosts):
            place = ["--nnodes", 2, "--node-rank", rank, "--master-addr", hosts[0].address]
            # torchrun starts a worker in a session of its own, where it would outlive a kill.
            worker = ["--no-python", "setpriv", "--pdeathsig", "KILL", sys.executable, *script]
            launchers.append(spawn([*host.prefix, *TORCHRUN, *place, *worker], env))
        wait_for_all(launchers)
    first, result = (json.loads((folder / f"{rank}.json").read_text()) for rank in range(2))
    assert first["weights"] == result["weights"]
    for part in ("training", "whole"):
        result[part] = result["dense_bytes"] / result[f"{part}_bytes"]
    print(
        f"\n{framework} with {'DDP' if stock else 'gradwire'}: "
        "{training_bytes:,} bytes in training ({training:.2f}x), "
        "{whole_bytes:,} in all ({whole:.2f}x); "
        "held-out loss {loss_before:.4f} to {loss_after:.4f}".format(**result)
    )
    return result


def compare(framework, folder, least_ratio, least_gain, **task):
    ours = measure(framework, folder / "gradwire", stock=False, **task)
    stock = measure(framework, folder / "ddp", stock=True, **task)
    assert stock["training"] < 1, "the counters miss some of DDP's traffic"
    assert ours["whole"] > least_ratio
    gains = [each["loss_before"] - each["loss_after"] for each in (ours, stock)]
    assert gains[0] > least_gain * gains[1] > 0


@needs_root
def test_distilgpt2_fine_tunes_with_a_fraction_of_the_bytes(tmp_path):
    from huggingface_hub import snapshot_download

    wanted = ["*.json", "*.txt", "model.safetensors"]
    source = snapshot_download("distilbert/distilgpt2", allow_patterns=wanted)
    compare("huggingface", tmp_path, least_ratio=100, least_gain=0.7, steps=40, source=source)


@needs_root
def test_a_lightning_model_trains_with_a_fraction_of_the_bytes(tmp_path):
    compare("lightning", tmp_path, least_ratio=100, least_gain=0.95, steps=900)


def test_the_hugging_face_example_runs(tmp_path):
    launch = [*TORCHRUN, "--standalone", "--local-addr", "127.0.0.1", "--nproc-per-node", 2]
    example = [ROOT / "examples/huggingface_trainer.py", "--steps", 2, "--output", tmp_path]
    output = output_of(*launch, *example, stderr=subprocess.STDOUT)
    assert "compression_ratio" in output
    assert len(list(tmp_path.glob("checkpoint-2/*.gradwire"))) == 2


def test_the_lightning_example_starts_its_own_processes(tmp_path):
    example = ["-m", "examples.lightning_strategy", "--steps", 100, "--output", tmp_path]
    output = output_of(sys.executable, *example, cwd=ROOT, stderr=subprocess.STDOUT)
    assert float(re.search(r"accuracy\W+(0\.\d+)", output)[1]) > 0.6
    assert len(list(tmp_path.rglob("*.gradwire"))) == 2
