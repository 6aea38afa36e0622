"""What the chart does to keep stored data safe, and its procedures for changing the volumes."""

import re

import pytest
from safetensors.torch import load_file

from control_plane import RefusedError
from release import name_of
from support import cli, digest, fit, join, wait_until


def claims_of(shards):
    return [f"data-of-{shards}-gw-gradwire-{shard}" for shard in range(shards)]


def refusal(match, action, *flags, **values):
    with pytest.raises(RefusedError, match=match) as refused:
        action(*flags, **values)
    return str(refused.value)


def follow(release, advice):
    """Runs the kubectl command that a refusal or the notes give."""
    release.cluster.run("sh", "-c", re.search(r"kubectl .*", advice)[0])


def test_another_number_of_shards_is_refused_on_every_path(release):
    release.install()
    pods = release.pods("shard", 2)
    refusal("shards is 3, but the data is stored for 2", release.upgrade, shards=3)
    # As Argo CD would do it, where the chart cannot see the cluster.
    blind = release.template("--show-only=templates/statefulset.yaml", shards=3)
    apply = ["apply", "--server-side", "--force-conflicts", "-f", "-"]
    refusal("updates to statefulset spec", release.kubectl, *apply, stdin=blind)
    assert release.all("pods") == pods

    release.uninstall()
    advice = refusal("shards is 1, but the data is stored for 2", release.install, shards=1)
    assert release.claims() == claims_of(2)
    follow(release, advice)
    release.install(shards=1)
    release.pods("shard", 1)
    assert release.claims() == claims_of(1)


def test_resharding_keeps_the_weights_and_training_goes_on(release, player, tmp_path):
    def reach():
        exported = release.exported()
        return {name: player.resolve(value) for name, value in exported.items()}

    def train(env, until):
        place = {"servers": env["GRADWIRE_SERVERS"], "token": env["GRADWIRE_TOKEN"]}
        optimizer, model = join([], if_exists="resume", **place)
        with optimizer:
            began = optimizer.round
            fit(optimizer, model, until)
        return began, digest(model)

    def export(env):
        code, output = cli("export", "--job=j", tmp_path / "weights", env=env)
        assert code == 0, output
        return digest(load_file(tmp_path / "weights"))

    release.install()
    old = release.pods("shard", 2)
    player.serve(old)
    before = reach()
    _, trained = train(before, until=5)

    refusal("needs stopped=true", release.upgrade, "--set=reshard.to=3")
    refusal("pod gw-gradwire-0 still exists", release.upgrade, "--set=reshard.to=3,stopped=true")
    release.upgrade("--set=stopped=true")
    follow(release, release.notes)
    player.stop(old)
    release.upgrade("--set=reshard.to=3")
    (copier,) = release.pods("reshard", 1)
    last_step = re.search(r"--set \S+", release.notes)[0].split()
    refusal("has not completed", release.upgrade, *last_step)
    player.start(copier)
    assert player.finish(copier) == "Succeeded", player.log(copier)
    release.kubectl("wait", "--for=condition=Complete", "job/gw-gradwire-reshard")
    refusal("resharded from 2 to 3", release.upgrade, "--set=shards=4,reshard.to=0")
    release.upgrade(*last_step)

    player.serve(release.pods("shard", 3))
    after = reach()
    assert after["GRADWIRE_TOKEN"] == before["GRADWIRE_TOKEN"]
    assert export(after) == trained
    began, further = train(after, until=8)
    assert began == 5
    assert export(after) == further != trained

    # The old volumes are kept, but are out of date, and nothing goes back to them unasked.
    assert release.claims() == claims_of(2) + claims_of(3)
    refusal("the data is stored for 3", release.upgrade, shards=2)
    refusal("updates to statefulset spec", release.helm, "rollback", "gw", "1")
    release.uninstall()
    refusal("volumes for both 2 and 3 shards", release.install)


def test_a_failed_reshard_is_never_used_and_can_be_abandoned(release, player):
    release.install()
    pods = release.pods("shard", 2)
    player.serve(pods)
    release.upgrade(stopped=True)
    release.pods("shard", 0)
    player.stop(pods)
    release.upgrade("--set=reshard.to=1")
    (copier,) = release.pods("reshard", 1)
    player.start(copier)
    assert player.finish(copier) == "Failed"
    assert "the shards hold no job" in player.log(copier)
    release.kubectl("wait", "--for=condition=Failed", "job/gw-gradwire-reshard")
    refusal("has not completed", release.upgrade, "--set=shards=1,reshard.to=0")
    refusal("copies to another number", release.upgrade, "--set=reshard.to=3")

    release.upgrade("--set=reshard.to=0")
    assert release.one("statefulsets")["spec"]["replicas"] == 0
    follow(release, refusal("already are volumes for 1", release.upgrade, "--set=reshard.to=1"))
    assert release.claims() == claims_of(2)
    release.kubectl("delete", "pvc", claims_of(2)[1])
    refusal("volumes of all 2 shards, but there are 1", release.upgrade, "--set=reshard.to=1")


def test_volumes_go_with_the_release_only_when_asked(release):
    def owned():
        claims = release.all("persistentvolumeclaims")
        return all(claim["metadata"].get("ownerReferences") for claim in claims)

    release.install("--set=persistence.whenDeleted=Delete")
    release.pods("shard", 2)
    wait_until(owned)
    release.upgrade(stopped=True)
    release.pods("shard", 0)
    assert release.claims() == claims_of(2)
    refusal("whenDeleted=Retain", release.upgrade, "--set=reshard.to=3")
    refusal("only on running shards", release.upgrade, "--set=persistence.whenDeleted=Retain")
    release.uninstall()
    wait_until(lambda: not release.claims())


def test_a_new_size_is_refused_until_the_statefulset_is_set_aside(release):
    release.install(persistence={"size": "1.5Gi", "storageClass": "fast"})
    pods = [pod["metadata"]["uid"] for pod in release.pods("shard", 2)]
    release.upgrade(persistence={"size": 3 * 2**29})
    refusal("cannot change, since", release.upgrade, "--set=persistence.storageClass=-")
    refusal("Growing the volumes", release.upgrade, "--set=persistence.size=50Gi")
    release.kubectl("delete", "statefulset", "gw-gradwire", "--cascade=orphan")
    release.upgrade("--set=persistence.size=50Gi")
    fleet = release.one("statefulsets")
    (claim,) = fleet["spec"]["volumeClaimTemplates"]
    assert claim["spec"]["resources"]["requests"]["storage"] == "50Gi"
    wait_until(lambda: release.get("statefulsets", name_of(fleet))["status"]["replicas"] == 2)
    assert [pod["metadata"]["uid"] for pod in release.all("pods")] == pods
