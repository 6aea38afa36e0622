"""The load generator, and what the benchmarks make of their samples."""

import json

import pytest

from bench.report import percentile
from bench.scale import LOAD, rounds_in_checkpoints
from support import job_status
from tools.processes import output_of, servers

# While a round is open, a worker pings each shard. A pong names up to 16 ranks.
PING_SECONDS, PING_BYTES = 0.25, 160


def load(shards, workers, *flags):
    job = ["--servers", servers(shards), "--job", "j", "--elements", 300_000, "--rounds", 5]
    return json.loads(output_of(LOAD, *job, "--workers", workers, *flags))


def test_bytes_for_each_worker_do_not_grow_with_the_workers(start):
    shards = start(2)
    few, many = load(shards, 8)[-1], load(shards, 256, "--replace")[-1]
    for way in ("bytes_pushed", "bytes_pulled"):
        for one, other in ((few, many), (many, few)):
            pings = len(shards) * PING_BYTES * (one["seconds"] // PING_SECONDS)
            assert one[way] - pings < 1.15 * other[way]
    for shard in shards:
        status = job_status(shard)
        assert (status["state"], status["round"], len(status["workers"])) == ("finished", 5, 256)


def test_the_load_generator_leaves_a_job_alone_unless_told(start, capfd):
    shards = start()
    load(shards, 1)
    with pytest.raises(ChildProcessError):
        load(shards, 1)
    assert "pass --replace" in capfd.readouterr().err


def test_percentiles_are_by_nearest_rank():
    assert [percentile(range(200, 0, -1), p) for p in (50, 99)] == [100, 198]
    assert percentile([3, 1, 2], 99) == 3


def test_rounds_are_matched_to_checkpoints():
    log = (
        "checkpointing from round 2\nclosed\ncheckpointed at round 4\ncheckpointing from round 11\n"
    )
    marked = rounds_in_checkpoints(log, 13)
    assert [i for i, during in enumerate(marked) if not during] == [0, 1, 9, 10]
