"""Runs a module's functions as ranks. It imports the module once and forks, to start fast."""

import faulthandler
import importlib
import json
import multiprocessing
import os
import signal
import subprocess
import sys
import tempfile
import traceback
import warnings
from contextlib import contextmanager
from pathlib import Path

import torch

from tools.ports import free_ports
from tools.processes import ROOT, spawn

RANK_SECONDS = int(os.environ.get("RANK_SECONDS", "180"))


class RankError(Exception):
    pass


@contextmanager
def forked_ranks(module):
    """Gives `run(name, ranks=2, **keywords)`, which returns what that function did on each rank.

    Each rank is a node of its own. With `ranks=None` there is one process and no launcher.
    """
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    env = {"PYTHONPATH": ROOT, "GLOO_SOCKET_IFNAME": "lo"}
    server = spawn([sys.executable, __file__, module], env, start_new_session=True, **pipes)

    def run(name, ranks=2, raises=False, **keywords):
        with tempfile.TemporaryDirectory() as folder:
            task = json.dumps([name, ranks, folder, keywords], default=str)
            print(task, file=server.stdin, flush=True)
            codes = json.loads(server.stdout.readline())
            assert not any(codes), f"the ranks exited with {codes}"
            results = [
                torch.load(f"{folder}/{rank}", weights_only=False) for rank in range(ranks or 1)
            ]
        errors = [each["error"] for each in results if "error" in each]
        if errors and not raises:
            raise RankError("\n".join(errors))
        return results

    with server:
        try:
            yield run
        finally:
            os.killpg(server.pid, signal.SIGKILL)


def difference(one, other):
    assert one.keys() == other.keys()
    return max((one[name] - other[name]).abs().max().item() for name in one)


def agreed(results, key="weights"):
    """The tensors that every rank returned, which must be the same bits."""
    assert all(difference(each[key], results[0][key]) == 0 for each in results)
    return results[0][key]


def copy_of(model):
    return {name: tensor.clone() for name, tensor in model.state_dict().items()}


def _be_rank(function, keywords, rank, ranks, port, folder):
    faulthandler.dump_traceback_later(RANK_SECONDS, exit=True)
    os.chdir(folder)
    torch.manual_seed(rank)
    if ranks:
        place = {"RANK": rank, "NODE_RANK": rank, "WORLD_SIZE": ranks, "MASTER_PORT": port}
        alone = {"LOCAL_RANK": 0, "LOCAL_WORLD_SIZE": 1, "MASTER_ADDR": "127.0.0.1"}
        os.environ.update({name: str(value) for name, value in {**place, **alone}.items()})
    with warnings.catch_warnings(record=True) as caught:
        try:
            result = function(**keywords)
        except Exception:
            result = {"error": traceback.format_exc()}
    result["warnings"] = "\n".join(str(each.message) for each in caught)
    torch.save(result, Path(folder, str(rank)))


def _serve(module):
    answers = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)
    functions = importlib.import_module(module)
    fork = multiprocessing.get_context("fork")
    for line in sys.stdin:
        name, ranks, folder, keywords = json.loads(line)
        function = getattr(functions, name)
        with free_ports(1) as (port,):
            processes = [
                fork.Process(target=_be_rank, args=(function, keywords, rank, ranks, port, folder))
                for rank in range(ranks or 1)
            ]
            for process in processes:
                process.start()
            for process in processes:
                process.join()
        print(json.dumps([process.exitcode for process in processes]), file=answers, flush=True)


if __name__ == "__main__":
    _serve(sys.argv[1])
