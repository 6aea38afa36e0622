"""Values as people type them either work or are refused by name."""

import re

import pytest
from torch import nn

import gradwire
from control_plane import RefusedError
from release import CHART, Release
from support import join
from tools.processes import PROGRAM

MIB = 2**20


@pytest.fixture
def chart(cluster):
    """For rendering only."""
    return Release(cluster, "default")


def test_the_chart_lints_and_has_the_programs_version(chart):
    assert "0 chart(s) failed" in chart.helm("lint", "--strict", CHART)
    version = chart.cluster.run(PROGRAM, "--version").split()[1]
    assert f'image: "gradwire:{version}"' in chart.template()


def test_numbers_mean_the_same_as_flags_as_strings_and_in_a_file(chart):
    flags = "shards=12,checkpointInterval=86400,trainer.workers=8,probes.liveness.periodSeconds=9"
    in_file = {
        "shards": 12,
        "checkpointInterval": 86400,
        "trainer": {"workers": 8},
        "probes": {"liveness": {"periodSeconds": 9}},
    }
    rest = "--set=token.existingSecret=own,trainer.enabled=true"
    rendered = chart.template(rest, "--set", flags)
    assert "--shards=12" in rendered
    assert chart.template(rest, "--set-string", flags) == rendered
    assert chart.template(rest, **in_file) == rendered
    assert '- "20000000"' in chart.template(rest, trainer={"args": [20_000_000]})


@pytest.mark.parametrize(
    ("limit", "size"),
    [("1.5Gi", 1536 * MIB), ("2G", 2 * 10**9), ("3e9", 3 * 10**9), (2**40, 2**40)],
)
def test_max_memory_follows_the_limit(chart, limit, size):
    rendered = chart.template(resources={"limits": {"memory": limit}})
    assert re.findall(r"--max-memory=(.*)", rendered) == [str((size - 256 * MIB) * 2 // 5)]


def test_a_shard_takes_a_model_only_within_the_room_that_the_notes_name(release, player):
    release.install("--set=shards=1,maxMemory=16M,resources.requests.cpu=0.5")
    assert "models of 1 million parameters" in release.notes
    player.serve(release.pods("shard", 1))
    env = release.exported()
    place = {"servers": player.resolve(env["GRADWIRE_SERVERS"]), "token": env["GRADWIRE_TOKEN"]}
    with pytest.raises(gradwire.LimitError, match="max-memory"):
        join([], nn.Linear(1000, 1010), **place)
    join([], nn.Linear(1000, 980), **place)[0].close()


@pytest.mark.parametrize(
    ("flag", "named"),
    [
        ("replicas=3", "replicas"),
        ("persistence.sizes=1Gi", "sizes"),
        ("resources.limits.memroy=1Gi", "memroy"),
        ("shards=0", "/shards"),
        ("shards=1025", "/shards"),
        ("shards=010", "/shards"),
        ("shards=2.5", "/shards"),
        ("nodeSelector.pool=null", "/nodeSelector/pool"),
        ("stopped=no", "/stopped"),
        ("durability=none", "/durability"),
        ("image.repository=gradwire:1", "/image/repository"),
        ("image.tag=7", "want string"),
        ("persistence.size=20GB", "/persistence/size"),
        ("persistence.size=100", "Add a unit"),
        ("resources.limits.cpu=1500m", "requests.cpu is 2"),
        ("resources.requests.memory=8Gi", "requests.memory is 8Gi"),
        ("resources.limits.memory=512m", "/resources/limits/memory"),
        ("resources.limits.memory=null", "memory"),
        ("resources.limits.memory=4096", "needs more than 256Mi"),
        ("resources.requests.cpu=0", "/resources/requests/cpu"),
        ("maxMemory=5Gi", "within resources.limits.memory"),
        ("podSecurityContext.runAsUser=0", "runAsUser"),
        ("stopped=true,reshard.to=2", "both 2"),
        ("external.enabled=true", "external.sourceRanges"),
        ("external.enabled=true,external.type=NodePort,external.sourceRanges={::/0}", "host"),
        ("fullnameOverride=1st", "/fullnameOverride"),
        ("fullnameOverride=" + "a" * 41, "/fullnameOverride"),
        ("extraEnv[0].name=A", "/extraEnv/0"),
        ("extraEnv[0].name=GRADWIRE_TOKEN,extraEnv[0].value=a", "which the chart sets"),
        (
            "trainer.enabled=true,trainer.extraEnv[0].name=RANK,trainer.extraEnv[0].value=0",
            "trainer.extraEnv has RANK",
        ),
        ("extraVolumes[0].name=data-of-2,extraVolumes[0].secret.secretName=a", "is taken"),
        ("extraVolumeMounts[0].name=a,extraVolumeMounts[0].mountPath=/a", "not in extraVolumes"),
        (
            "extraVolumeMounts[0].mountPath=/data/shard,extraVolumeMounts[0].name=a,"
            "extraVolumes[0].name=a,extraVolumes[0].secret.secretName=a",
            "belongs to another volume",
        ),
        ("trainer.job=a\tb", "/trainer/job"),
        ("trainer.enabled=true,trainer.job=" + "é" * 65, "130 bytes"),
    ],
    ids=lambda text: text[:48],
)
def test_a_bad_value_is_refused_by_name(chart, flag, named):
    with pytest.raises(RefusedError, match=named):
        chart.template("--set", flag)
