"""gradwire export, import, delete and reshard."""

import shutil
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import safetensors.torch
import torch

import gradwire
import make_fixture
from support import (
    SHORT_SECONDS,
    admin,
    cli,
    digest,
    export,
    fit,
    job_status,
    join,
    new_model,
    on_ranks,
    reshard,
    train,
)
from tools.processes import servers

FIXTURE = Path(__file__).parent.parent / "fixtures/v1"


@pytest.mark.parametrize("recipe", ["dgc", "dgc-paper"])
def test_exports_during_training_are_each_of_one_round(start, tmp_path, recipe):
    shards = start(3)
    optimizer, model = join(shards, new_model(width=1000), recipe=recipe)
    by_round = {0: digest(model)}
    with optimizer, ThreadPoolExecutor(1) as pool:
        exports = pool.submit(lambda: [export(shards, tmp_path / f"{i}") for i in range(10)])
        while not exports.done():
            fit(optimizer, model, optimizer.round + 1)
            by_round[optimizer.round] = digest(model)
    for round_, weights in exports.result():
        assert digest(weights) == by_round[round_]
    assert len(dict(exports.result())) > 1
    model.load_state_dict(weights, strict=True)


def test_idle_shards_that_differ_are_named(start, tmp_path):
    shards = start(2)
    optimizer, model = join(shards, timeout=SHORT_SECONDS)
    fit(optimizer, model, 3)
    shards[1].kill()
    with pytest.raises(gradwire.UnavailableError), optimizer:
        fit(optimizer, model, 4)
    shards[1].start()
    status, output = admin("export", shards, tmp_path / "out", "--timeout", SHORT_SECONDS)
    assert status == 1
    assert (
        f"{shards[0].address} is at round 4, shard 1 at {shards[1].address} is at round 3" in output
    )
    assert not (tmp_path / "out").exists()
    for shard in shards:
        shard.stop()
    status, output = cli(
        "reshard", "--from", *(s.data_dir for s in shards), "--to", tmp_path / "new"
    )
    assert status == 1
    assert "did not stop between two rounds" in output


def test_import_gives_workers_their_first_weights(start, tmp_path):
    shards = start(2)
    weights = new_model(seed=7).state_dict()
    weights["0.weight"][0, :3] = torch.tensor([1e-7, -0.0, 65504])
    weights["0.weight"], weights["2.weight"] = (
        weights["0.weight"].half(),
        weights["2.weight"].bfloat16(),
    )
    safetensors.torch.save_file(weights, file := tmp_path / "in.safetensors")
    assert admin("import", shards, file)[0] == 0
    assert "exists" in admin("import", shards, file)[1]
    expected = digest({name: tensor.float() for name, tensor in weights.items()})
    assert digest(export(shards, tmp_path / "out")[1]) == expected
    optimizer, model = join(shards, recipe="dgc-paper")
    with optimizer:
        assert digest(model) == expected
        fit(optimizer, model, 2)

    file.write_bytes(file.read_bytes()[:-1])
    assert "not a whole safetensors file" in admin("import", shards, file)[1]


def write_raw(path, header, data):
    text = header.encode()
    path.write_bytes(len(text).to_bytes(8, "little") + text + data)
    return path


def round_trip(shards, file):
    status, output = admin("import", shards, file)
    assert status == 0, output
    tensors = export(shards, file.with_name("out"))[1]
    assert admin("delete", shards)[0] == 0
    return tensors


def test_import_reads_every_type_as_the_library_does(start, tmp_path):
    codes = torch.arange(2**16, dtype=torch.int32).to(torch.uint16)
    narrow = "float16 bfloat16 float8_e4m3fn float8_e5m2 float8_e4m3fnuz float8_e5m2fnuz"
    whole = "bool int8 uint8 int16 uint16 int32 uint32 int64 uint64"
    tensors = {
        **{n: codes.clone().view(getattr(torch, n)) for n in [*narrow.split(), "float8_e8m0fnu"]},
        **{name: torch.arange(5).to(getattr(torch, name)) for name in whole.split()},
        "float4": torch.tensor([0x21, 0xF7], dtype=torch.uint8).view(torch.float4_e2m1fn_x2),
        "float64": torch.randn(3, dtype=torch.float64),
        "complex": torch.randn(3, dtype=torch.complex64),
        "scalar": torch.tensor(2.0),
        "empty": torch.empty(0, 3),
    }
    safetensors.torch.save_file(tensors, file := tmp_path / "in")
    read = safetensors.torch.load_file(file)
    read["float4"] = torch.tensor([0.5, 1, 6, -6])  # PyTorch cannot convert it.
    expected = {name: t.float() if t.is_floating_point() else t for name, t in read.items()}
    torch.testing.assert_close(round_trip(start(2), file), expected, rtol=0, atol=0, equal_nan=True)


def test_import_agrees_with_the_library_on_headers(start, tmp_path):
    shards = start()
    one = torch.ones(1).numpy().tobytes()
    fields = '"dtype":"F32","shape":[1],"data_offsets":[0,4]'
    for header in [
        f'{{"__metadata__":null,"w":{{{fields}}}}}',
        f'{{"__metadata__":{{"gradwire.buffers":"?","gradwire.aliases":"[]"}},"w":{{{fields}}}}}',
        f' \n{{"w":{{"more":[[[[{{"x":1}}]]]],{fields}}}}}\t ',
        '{"w":[{"F32":null},[1],[0,4]]}',
    ]:
        file = write_raw(tmp_path / "in", header, one)
        assert round_trip(shards, file) == safetensors.torch.load_file(file) == {"w": 1}
    for header, words in [
        ('{"w":["F32",[1.5],[0,4]]}', "not whole numbers"),
        ('{"w":["F32",[1],[0,4]],"v":["F32",[1],[2,6]]}', "overlap"),
        ('{"w":["F32",[3],[0,8]]}', "does not fit its shape"),
        ('{"w":["F128",[1],[0,8]]}', '"w" has type "F128"'),
        ("[" * 100_000 + "]" * 100_000, "not a whole safetensors file"),
    ]:
        file = write_raw(tmp_path / "in", header, 2 * one)
        with pytest.raises(safetensors.SafetensorError):
            safetensors.torch.load_file(file)
        assert words in admin("import", shards, file)[1]
    safetensors.torch.save_file({"w": torch.tensor(1e300, dtype=torch.float64)}, file)
    assert "beyond the float32" in admin("import", shards, file)[1]


def test_import_keeps_both_of_two_tensors_that_are_no_longer_tied(start, tmp_path):
    tensors = {"a": torch.ones(1), "b": torch.zeros(1), "c": torch.ones(1).half()}
    metadata = {"gradwire.aliases": '{"b": "a", "d": "gone"}', "gradwire.buffers": '["c"]'}
    safetensors.torch.save_file(tensors, file := tmp_path / "in", metadata)
    assert round_trip(start(), file) == tensors


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_worker_trains_from_an_imported_state_dict(start, tmp_path, dtype):
    def with_statistics():
        return torch.nn.Sequential(torch.nn.BatchNorm1d(20), torch.nn.Linear(20, 5)).to(dtype)

    shards, trained = start(2), with_statistics()
    trained(torch.randn(8, 20, dtype=dtype))
    safetensors.torch.save_file(trained.state_dict(), file := tmp_path / "in")
    assert admin("import", shards, file)[0] == 0
    optimizer, model = join(shards, with_statistics())
    with optimizer:
        assert digest(model.state_dict()) == digest(trained.state_dict())


@pytest.mark.parametrize("command", ["status", "export", "import", "delete"])
def test_flags_win_over_the_environment(start, tmp_path, command):
    (wanted,), (other,) = start(name="wanted"), start(name="other")
    train([wanted], 1, 1)
    safetensors.torch.save_file({"w": torch.ones(1)}, file := tmp_path / "file")
    job = "new" if command == "import" else "j"
    files = [file] if command in ("export", "import") else []
    env = {"GRADWIRE_SERVERS": other.address, "GRADWIRE_JOB": "elsewhere"}
    status, output = cli(command, "--servers", wanted.address, "--job", job, *files, env=env)
    assert status == 0
    assert "  j\n" in output if command == "status" else f'job "{job}"' in output
    assert job_status(other, job) is None


def test_a_deleted_job_stays_deleted(start):
    shards = start(2)
    optimizer, model = join(shards)
    fit(optimizer, model, 2)
    assert admin("delete", shards[:1])[0] == 1
    assert admin("delete", shards) == (0, 'deleted job "j"\n')
    with pytest.raises(gradwire.FencedError, match="was deleted"), optimizer:
        fit(optimizer, model, 3)
    assert job_status(shards[0]) is None
    assert "has no job" in admin("delete", shards)[1]
    train(shards, 1, 2)


def resume(shards, states, until):
    def work(rank):
        optimizer, model = join(shards, rank=rank, world_size=2, if_exists="resume")
        with optimizer:
            optimizer.load_state_dict(states[rank])
            fit(optimizer, model, until)
        return digest(model)

    (agreed,) = set(on_ranks(2, work))
    return agreed


def test_resharding_keeps_every_value(start, tmp_path):
    shards = start(2)

    def work(rank):
        optimizer, model = join(shards, rank=rank, world_size=2)
        with optimizer:
            fit(optimizer, model, 10)
            assert optimizer.checkpoint()
            pinned = optimizer.state_dict()
            fit(optimizer, model, 20)
            return pinned, optimizer.state_dict(), digest(model)

    pinned, last, (weights, _) = zip(*on_ranks(2, work), strict=True)
    for name, count in (("three", 3), ("one", 1), ("two", 2)):
        shards = reshard(start, shards, tmp_path, name, count)
        round_, exported = export(shards, tmp_path / "out")
        assert (round_, digest(exported)) == (20, weights)
    # These bits need the residuals and the momentum of weight decay, of both rounds.
    undisturbed = train(shards, 2, 30, job="calm")
    assert resume(shards, last, 30) == undisturbed
    assert resume(shards, pinned, 30) == undisturbed


def test_reshard_refuses_a_running_or_partial_source_and_a_used_target(start, tmp_path):
    shards = start(2)
    train(shards, 1, 2)
    sources = [shard.data_dir for shard in shards]
    assert "another process" in cli("reshard", "--from", *sources, "--to", tmp_path / "new")[1]
    for shard in shards:
        shard.stop()
    assert "shard 0 of 2" in cli("reshard", "--from", sources[0], "--to", tmp_path / "new")[1]
    assert "named twice" in cli("reshard", "--from", *sources, "--to", f"{sources[0]}/")[1]
    assert not (tmp_path / "new").exists()
    assert cli("reshard", "--from", *sources, "--to", tmp_path / "new")[0] == 0
    assert "already has job" in cli("reshard", "--from", *sources, "--to", tmp_path / "new")[1]


def test_what_format_1_stored_still_opens(start, tmp_path):
    shutil.unpack_archive(FIXTURE / "store.tar.gz", tmp_path / "fleet")
    shards = start(2)
    round_, weights = export(shards, tmp_path / "out")
    assert (round_, digest(weights)) == (
        8,
        digest(safetensors.torch.load_file(FIXTURE / "round8.safetensors")),
    )
    state = torch.load(FIXTURE / "round4.pt", weights_only=True)
    optimizer, model = join(shards, if_exists="resume", **make_fixture.SETTINGS)
    with optimizer:
        optimizer.load_state_dict(state)
        assert optimizer.round == 4
        make_fixture.advance(optimizer, model, 8)
    assert digest(model) == digest(weights)


@pytest.mark.parametrize("job", make_fixture.OTHERS)
def test_what_format_1_stored_of_other_recipes_still_opens(start, tmp_path, job):
    shutil.unpack_archive(FIXTURE / job / "store.tar.gz", tmp_path / "fleet")
    shards = start(2)
    expected = digest(safetensors.torch.load_file(FIXTURE / job / "round8.safetensors"))
    assert cli("export", "--servers", servers(shards), "--job", job, tmp_path / "out")[0] == 0
    assert digest(safetensors.torch.load_file(tmp_path / "out")) == expected
    optimizer, model = make_fixture.join_other(shards, job, if_exists="resume")
    with optimizer:
        optimizer.load_state_dict(torch.load(FIXTURE / job / "round4.pt", weights_only=True))
        make_fixture.advance(optimizer, model, 8)
    assert digest(model.state_dict()) == expected
