import re
import subprocess
import sys

import pytest
import torch
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from torch.utils.data import TensorDataset

from examples import federated
from small_data import write_small_data_set
from support import cli, get
from tools.processes import ROOT, reaped, servers, spawn


@pytest.mark.parametrize(("iid", "labels"), [(True, 10), (False, 2)])
def test_the_splits_share_out_all_data(iid, labels):
    data = TensorDataset(torch.arange(20_000), torch.arange(20_000) % 10)
    shares = federated.split(data, 100, iid, seed=0)
    assert sorted(torch.cat([share.tensors[0] for share in shares]).tolist()) == [*range(20_000)]
    assert {len(share) for share in shares} == {200}
    assert max(len(share.tensors[1].unique()) for share in shares) == labels


def test_the_example_logs_and_resumes_after_kills(start, tmp_path, monkeypatch, capsys):
    data = write_small_data_set(tmp_path / "data", images=1000)
    (shard,) = shards = start()

    def arguments(job):
        places = ["--data", data, "--state-dir", tmp_path / job, "--job", job]
        run = ["--epochs", 10, "--vanish", 0.2, "--local-ep", 2, "--unequal"]
        return [str(each) for each in [*places, *run, "--servers", servers(shards)]]

    def finish(job, *more):
        monkeypatch.setattr(sys, "argv", ["federated.py", *arguments(job), *more])
        federated.main()
        path = tmp_path / f"{job}.safetensors"
        assert cli("export", "--servers", servers(shards), "--job", job, path)[0] == 0
        return capsys.readouterr().out, path.read_bytes().replace(job.encode(), b"")

    output, weights = finish("calm", "--tensorboard", str(tmp_path / "board"))
    lines = re.findall(r"loss +(\S+) +accuracy +\S+ +up \S+ MB instead of \S+ +down", output)
    board = EventAccumulator(str(tmp_path / "board")).Reload()
    assert len(lines) == 10
    assert [e.value for e in board.Scalars("loss")] == pytest.approx([*map(float, lines)], abs=1e-3)
    metrics = get(shard.http, "/metrics")
    for name in ("loss", "accuracy", "bytes_pushed", "dense_bytes_pushed"):
        shown = re.search(rf'trainer_scalar{{name="{name}",training_job="calm"}} (\S+)', metrics)
        assert float(shown[1]) == pytest.approx(board.Scalars(name)[-1].value)

    command = [sys.executable, ROOT / "examples/federated.py", *arguments("hurt")]
    with reaped([spawn(command, stdout=subprocess.PIPE)]) as (process,):
        assert process.stdout.readline().startswith("round   1")
        shard.kill()
        shard.start()
        assert process.stdout.readline().startswith("round   2")
    output, resumed = finish("hurt")
    assert output.startswith("resuming at round")
    assert resumed == weights
