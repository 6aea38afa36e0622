"""The chart's life on a real control plane, with real shards run from the pods that it makes."""

import json
import subprocess

import pytest

from control_plane import RefusedError
from pod_player import container_of
from release import CHART, Release, name_of
from small_data import write_small_data_set
from support import cli, get, wait_until
from tools.processes import new_token, reaped

TOKEN = "gw-gradwire-token", "token"


def uids(items):
    return [item["metadata"]["uid"] for item in items]


def helm_test(release, player):
    """Runs `helm test`, playing the pod that it waits for. Returns its status and the pod's log."""
    before = uids(release.all("pods", "test"))
    command = ["helm", "-n", release.namespace, "test", release.name]
    with reaped([release.cluster.start(*command, stdout=subprocess.DEVNULL)]) as (helm,):
        (pod,) = wait_until(lambda: [p for p in release.all("pods", "test") if uids([p]) != before])
        player.start(pod)
        player.finish(pod)
        return helm.wait(60), player.log(pod)


def test_the_namespace_refuses_a_shard_that_is_not_restricted(release):
    release.install(shards=1)
    (pod,) = release.pods("shard", 1)
    twin = {"apiVersion": "v1", "kind": "Pod", "metadata": {"name": "twin"}, "spec": pod["spec"]}
    release.kubectl("create", "--dry-run=server", "-f", "-", stdin=json.dumps(twin))
    # The baseline level would allow this.
    del container_of(twin)["securityContext"]["capabilities"]
    with pytest.raises(RefusedError, match='violates PodSecurity "restricted'):
        release.kubectl("create", "--dry-run=server", "-f", "-", stdin=json.dumps(twin))


def test_the_example_trains_and_its_job_outlives_an_upgrade_and_a_reinstall(
    release, player, tmp_path
):
    job = '-it\'s "a" $(GRADWIRE_SERVERS) $$ {{ .run }}: #é\\n'
    data = "$(RANK) data"
    write_small_data_set(tmp_path / data, images=512)
    trainer = {"enabled": True, "job": job, "workers": 2, "args": ["--data", data, "--epochs", 1]}
    release.install(trainer=trainer)
    shards, trainers = release.pods("shard", 2), release.pods("trainer", 2)
    assert not player.probe(shards[0], "liveness")
    for pod in trainers:
        player.start(pod, cwd=tmp_path)
    player.serve(shards)
    for pod in trainers:
        assert player.finish(pod) == "Succeeded", player.log(pod)
    assert "test accuracy" in player.log(trainers[0])
    release.kubectl("wait", "--for=condition=Complete", "job", "--all")

    def stored():
        env = {name: player.resolve(value) for name, value in release.exported().items()}
        code, output = cli("status", "--json", env=env)
        assert code == 0, output
        return [[(j["name"], j["round"]) for j in shard["jobs"]] for shard in json.loads(output)]

    trained = [[(job, 512 // 2 // 32)]] * 2
    assert stored() == trained
    token = release.secret(*TOKEN)

    # The controller replaces the last shard, and the one before it when that is ready again.
    release.upgrade(durability="checkpoints", log={"format": "json"})
    for index in (1, 0):
        wait_until(lambda i=index: uids(shards)[i] not in uids(release.all("pods", "shard")))
        player.stop([shards[index]])
        successor = release.pods("shard", 2)[index]
        player.serve([successor])
        assert 'durability="checkpoints"' in get(player.address(successor, "http"), "/metrics")
    assert json.loads(wait_until(lambda: player.log(successor)).splitlines()[0])["level"] == "info"
    assert release.secret(*TOKEN) == token
    assert stored() == trained

    release.uninstall()
    player.stop(shards)
    for kind in ("statefulsets", "services", "secrets", "networkpolicies", "jobs", "pods"):
        wait_until(lambda kind=kind: not release.all(kind))
    assert release.claims() == ["data-of-2-gw-gradwire-0", "data-of-2-gw-gradwire-1"]
    release.install()
    player.serve(release.pods("shard", 2))
    assert release.secret(*TOKEN) != token
    assert stored() == trained


def test_helm_test_passes_only_if_the_shards_take_the_secrets_token(release, player):
    def store(token):
        secret = {"metadata": {"name": "123"}, "stringData": {"admin.token": token + "\n"}}
        manifest = json.dumps({"apiVersion": "v1", "kind": "Secret", **secret})
        release.kubectl("apply", "-f", "-", stdin=manifest)

    store(token := new_token())
    release.install(token={"existingSecret": "123", "key": "admin.token"})
    assert not release.all("secrets")
    assert release.exported()["GRADWIRE_TOKEN"] == token
    player.serve(release.pods("shard", 2))
    status, log = helm_test(release, player)
    assert status == 0, log
    assert "1 of 2" in log
    assert not release.all("pods", "test")

    store(new_token())
    status, log = helm_test(release, player)
    assert status == 1
    assert "another token" in log


def test_the_generated_token_is_never_lost_or_replaced_under_the_shards(release):
    release.install()
    with pytest.raises(RefusedError, match="which Helm would then delete"):
        release.upgrade(token={"existingSecret": TOKEN[0]})
    release.kubectl("delete", "secret", TOKEN[0])
    with pytest.raises(RefusedError, match="token is no longer under the key"):
        release.upgrade()
    release.upgrade(token={"existingSecret": "new"})
    assert '"name": "new"' in json.dumps(release.one("statefulsets")["spec"])


def test_helm_template_renders_the_same_each_time_and_its_job_makes_the_token_once(release, player):
    def sync(*flags):
        """As Argo CD does. Returns the token after the new Job has run."""
        before = uids(release.all("pods", "token"))
        release.kubectl("apply", "-f", "-", stdin=release.template("--no-hooks", *flags))
        (pod,) = wait_until(
            lambda: [p for p in release.all("pods", "token") if uids([p])[0] not in before]
        )
        player.run_with_account(pod)
        return release.secret(*TOKEN)

    assert release.template() == release.template()
    token = sync()
    player.serve(release.pods("shard", 2))
    assert sync("--set=image.tag=next") == token
    account = f"--as=system:serviceaccount:{release.namespace}:{TOKEN[0]}"
    with pytest.raises(RefusedError, match="Forbidden"):
        release.kubectl("get", "secret", "another", account)


def test_a_new_chart_version_alone_restarts_nothing(release, tmp_path):
    release.install(trainer={"enabled": True, "workers": 1})
    before = [release.one(kind)["spec"] for kind in ("statefulsets", "jobs")]
    release.helm("package", CHART, "--version=9.0.0+build", "--destination", tmp_path)
    release.helm("upgrade", "gw", tmp_path / "gradwire-9.0.0+build.tgz", "--reuse-values")
    assert release.one("jobs")["metadata"]["labels"]["helm.sh/chart"] == "gradwire-9.0.0_build"
    assert [release.one(kind)["spec"] for kind in ("statefulsets", "jobs")] == before


def test_awkward_release_names_make_pods_and_stay_apart(release):
    longest = "a" * 31  # The longest that is not shortened.
    for name in ("1.5", "x" * 52 + "a", "x" * 52 + "b", longest):
        other = Release(release.cluster, release.namespace, name)
        external = {"enabled": True, "sourceRanges": ["192.0.2.0/24"]}
        other.install(shards=1, external=external, trainer={"enabled": True, "workers": 1})
        (pod,) = other.pods("shard", 1)
        other.pods("trainer", 1)
        assert f"GRADWIRE_SERVERS={name_of(pod)}.{pod['spec']['subdomain']}." in other.notes
    assert name_of(pod) == f"{longest}-gradwire-0"
