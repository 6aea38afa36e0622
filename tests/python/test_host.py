"""`gradwire host` and `gradwire doctor`."""

import re
import subprocess
from contextlib import contextmanager

import pytest

import gradwire
from support import adamw, cli, fit, new_model
from tools.processes import PROGRAM, new_token, output_of, reaped, servers, spawn

JOB = "it's $(a) job"


@contextmanager
def hosted(folder, port, *flags):
    """Gives the variables that each site's line sets in a real shell."""
    places = ["--listen", f"127.0.0.1:{port}", "--http", "127.0.0.1:0", "--data-dir", folder]
    command = [PROGRAM, "host", *places, "--job", JOB, *flags]
    with reaped([spawn(command, stdout=subprocess.PIPE)]) as (host,):
        lines = []
        while "doctor" not in (line := host.stdout.readline() or pytest.fail("it has ended")):
            lines += [line] * line.startswith("export")
        shown = (output_of("sh", "-c", f"{line}env") for line in lines)
        yield [dict(re.findall(r"^(GRADWIRE_\w+)=(.*)$", each, re.MULTILINE)) for each in shown]


def test_a_pasted_line_trains_and_outlasts_a_restart(tmp_path, port, monkeypatch):
    with hosted(tmp_path, port, "--sites", "1") as (site,):
        assert (site["GRADWIRE_SITE"], site["GRADWIRE_JOB"]) == ("1/1", JOB)
        for name, value in site.items():
            monkeypatch.setenv(name, value)
        model = new_model()
        optimizer = gradwire.Optimizer(adamw(model.parameters()), model)
        fit(optimizer, model, 4)
    assert (tmp_path / "admin.token").stat().st_mode & 0o077 == 0
    with hosted(tmp_path, port, "--sites", "1") as again, optimizer:
        assert again[0] | {"GRADWIRE_TOKEN": site["GRADWIRE_TOKEN"]} == site
        fit(optimizer, model, 8)


@pytest.mark.parametrize(
    ("address", "expected"),
    [(" Example.test ", "example.test:{}"), ("tcp://example.test:99", "example.test:99")],
)
def test_the_lines_have_the_address_that_sites_dial(tmp_path, port, address, expected):
    with hosted(tmp_path, port, "--address", address) as sites:
        assert [each["GRADWIRE_SITE"] for each in sites] == ["1/2", "2/2"]
        assert {each["GRADWIRE_SERVERS"] for each in sites} == {expected.format(port)}


@pytest.mark.parametrize("site", ["0/2", "3/2", "2", "1/2/3", "a/b", "1/99999"])
def test_a_malformed_site_is_refused(monkeypatch, site):
    monkeypatch.setenv("GRADWIRE_SITE", site)
    model = new_model()
    with pytest.raises(gradwire.InvalidArgumentError, match="like 2/3"):
        gradwire.Optimizer(adamw(model.parameters()), model)


def test_the_doctor_foretells_a_rounds_bytes(tmp_path, port):
    model = new_model(width=40_000)
    with hosted(tmp_path, port) as (site, _):
        count = sum(each.numel() for each in model.parameters())
        status, output = cli("doctor", "--parameters", f"{count / 1e3}k", env=site)
    assert status == 0, output
    assert all(word in output for word in ("accepted", "as here", "Round trip", "Mbit/s", "near"))
    assert cli("doctor", "--parameters", "0", env=site)[0] == 2
    with gradwire.Optimizer(adamw(model.parameters()), model) as optimizer:
        fit(optimizer, model, 2)
        before = optimizer.stats()["bytes_pushed"]
        fit(optimizer, model, 22)
        pushed = (optimizer.stats()["bytes_pushed"] - before) / 10
    assert float(re.search(r"([\d.]+) kB up", output)[1]) == pytest.approx(pushed / 1e3, rel=0.35)


def test_the_doctor_names_each_fault(start, port):
    secret = {"GRADWIRE_TOKEN": new_token()}
    shards = start(2, env=secret)

    def complaint(addresses, env):
        status, output = cli("doctor", "--servers", addresses, "--timeout", "4", env=env)
        assert status == 1
        return output

    assert "token" in complaint(servers(shards), {"GRADWIRE_TOKEN": new_token()})
    assert "in shard order" in complaint(servers(shards[::-1]), secret)
    assert "1 of 2 shards cannot be used" in complaint(
        f"{shards[0].address},127.0.0.1:{port}", secret
    )
