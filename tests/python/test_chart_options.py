"""The chart's optional parts, as the API server stores them."""

import json
import re
import textwrap
from string import Template

import pytest

from control_plane import RefusedError
from pod_player import container_of, port_number
from release import CHART, name_of, selects
from support import get, wait_until
from tools.processes import output_of

OFFICE = "192.0.2.0/24"


def define(cluster, kind):
    """A stand-in for one of the Prometheus Operator's definitions, which takes any spec."""
    plural, group = f"{kind.lower()}s", "monitoring.coreos.com"
    schema = {"openAPIV3Schema": {"type": "object", "x-kubernetes-preserve-unknown-fields": True}}
    spec = {
        "group": group,
        "scope": "Namespaced",
        "names": {"kind": kind, "plural": plural},
        "versions": [{"name": "v1", "served": True, "storage": True, "schema": schema}],
    }
    definition = {"metadata": {"name": f"{plural}.{group}"}, "spec": spec}
    cluster.api("/apis/apiextensions.k8s.io/v1/customresourcedefinitions", "POST", definition)
    wait_until(lambda: cluster.answers(f"/apis/{group}/v1/{plural}"))


def target_of(release, service):
    """The one pod and port to which a Service leads."""
    (pod,) = (pod for pod in release.all("pods") if selects(service["spec"]["selector"], pod))
    (port,) = service["spec"]["ports"]
    return pod, port["targetPort"]


def peers_by_port(release):
    rules = release.one("networkpolicies")["spec"]["ingress"]
    return {port["port"]: rule["from"] for rule in rules for port in rule["ports"]}


def test_monitoring_reaches_the_metrics_and_carries_the_files_unchanged(release, player):
    for kind in ("ServiceMonitor", "PrometheusRule"):
        define(release.cluster, kind)
    grafana = release.cluster.new_namespace()
    chosen = {"enabled": True, "labels": {"release": "stack"}}
    release.install(
        serviceMonitor=chosen,
        prometheusRule=chosen,
        dashboard={"enabled": True, "namespace": grafana},
        external={"enabled": True, "sourceRanges": [OFFICE]},
    )
    pods = release.pods("shard", 2)
    player.serve(pods)

    monitor, rule = release.one("servicemonitors"), release.one("prometheusrules")
    assert selects(chosen["labels"], monitor)
    assert selects(chosen["labels"], rule)
    wanted = monitor["spec"]["selector"]["matchLabels"]
    (service,) = (each["spec"] for each in release.all("services") if selects(wanted, each))
    (endpoint,) = monitor["spec"]["endpoints"]
    (port,) = (p["targetPort"] for p in service["ports"] if p["name"] == endpoint["port"])
    for index, pod in enumerate(pods):
        assert selects(service["selector"], pod)
        assert f'shard="{index}"' in get(player.address(pod, port), endpoint["path"])

    head = (
        "apiVersion: monitoring.coreos.com/v1\nkind: PrometheusRule\nmetadata: {name: a}\nspec:\n"
    )
    manifest = head + textwrap.indent((CHART / "files/alerts.yaml").read_text(), "  ")
    parsed = release.kubectl("create", "--dry-run=client", "-ojson", "-f", "-", stdin=manifest)
    assert rule["spec"]["groups"] == json.loads(parsed)["spec"]["groups"]

    board = release.cluster.api(f"/api/v1/namespaces/{grafana}/configmaps/gw-gradwire-dashboard")
    assert selects({"grafana_dashboard": "1"}, board)
    assert board["data"] == {"gradwire.json": (CHART / "files/dashboard.json").read_text()}


def test_outside_workers_get_one_service_for_each_shard_in_order(release, player):
    named = {"dns.test/name": "shard-{shard}.test", "dns.test/number": "{shard}"}
    release.install(external={"enabled": True, "sourceRanges": [OFFICE], "annotations": named})
    pods = release.pods("shard", 2)
    services = release.all("services", "external")
    annotated = [[each["metadata"]["annotations"][key] for key in named] for each in services]
    assert annotated == [["shard-0.test", "0"], ["shard-1.test", "1"]]
    for service, pod, front in zip(
        services, pods, ({"ip": "192.0.2.9"}, {"hostname": "b.test"}), strict=True
    ):
        assert target_of(release, service) == (pod, "workers")
        assert service["spec"]["loadBalancerSourceRanges"] == [OFFICE]
        release.set_status("services", service, {"loadBalancer": {"ingress": [front]}})
    assert release.exported()["GRADWIRE_SERVERS"] == "192.0.2.9:7600,b.test:7600"
    peers = peers_by_port(release)
    assert {"ipBlock": {"cidr": OFFICE}} in peers[port_number(pods[0], "workers")]
    assert {"ipBlock": {"cidr": OFFICE}} not in peers[port_number(pods[0], "http")]

    release.upgrade(external={"type": "NodePort", "host": "node.test"})
    ports = [s["spec"]["ports"][0]["nodePort"] for s in release.all("services", "external")]
    assert release.exported()["GRADWIRE_SERVERS"] == "node.test:{},node.test:{}".format(*ports)


def test_the_network_policy_with_no_peers_admits_only_the_charts_pods(release):
    policy = {"workers": [], "monitoring": []}
    release.install(networkPolicy=policy, trainer={"enabled": True, "workers": 1})
    (trainer,) = release.pods("trainer", 1)
    spec = release.one("networkpolicies")["spec"]
    assert [selects(spec["podSelector"]["matchLabels"], p) for p in release.pods("shard", 2)] == [
        True
    ] * 2
    assert not selects(spec["podSelector"]["matchLabels"], trainer)
    assert spec["policyTypes"] == ["Ingress", "Egress"]
    ((port, (peer,)),) = peers_by_port(release).items()
    assert port == 7600
    assert peer["podSelector"]["matchLabels"]["app.kubernetes.io/instance"] == release.name
    assert selects(peer["podSelector"]["matchLabels"], trainer)

    release.upgrade("--set=networkPolicy.enabled=false,disruptionBudget.enabled=false")
    assert not release.all("networkpolicies") + release.all("poddisruptionbudgets")


def test_the_network_policy_lets_a_shard_reach_dns_and_the_shards_and_nothing_else(release):
    release.install(networkPolicy={"workers": []}, trainer={"enabled": True, "workers": 1})
    shards, (trainer,) = release.pods("shard", 2), release.pods("trainer", 1)
    rules = release.one("networkpolicies")["spec"]["egress"]
    allowed = {(p["protocol"], p["port"]): rule.get("to") for rule in rules for p in rule["ports"]}
    assert {port for _, port in allowed} == {53, 5353, 7600}
    assert allowed["UDP", 53] is allowed["TCP", 53] is None
    (to,), (admitted,) = allowed["TCP", 7600], peers_by_port(release)[7600]
    for peer in (to, admitted):
        assert all(selects(peer["podSelector"]["matchLabels"], pod) for pod in shards)
    assert not selects(to["podSelector"]["matchLabels"], trainer)


def test_the_dashboard_keeps_namespaces_apart(tmp_path):
    text = (CHART / "files/dashboard.json").read_text()
    dashboard = json.loads(text)
    everything = {each["name"]: each.get("allValue") for each in dashboard["templating"]["list"]}
    series = [
        {"series": f'{name}{{namespace="{space}",job="gw",training_job="j",le="{le}"}}'}
        for name in set(re.findall(r"gradwire_\w+", text))
        for space in "ab"
        for le in (["1", "+Inf"] if name.endswith("_bucket") else [""])
    ]
    checks = [
        {
            "expr": Template(f"group by (namespace) ({target['expr']})").substitute(
                everything, namespace=chosen, __rate_interval="3m"
            ),
            "eval_time": "5m",
            "exp_samples": [{"labels": f'{{namespace="{each}"}}', "value": 1} for each in shown],
        }
        for panel in dashboard["panels"]
        for target in panel["targets"]
        for chosen, shown in ((everything["namespace"], "ab"), ("b", "b"))
    ]
    inputs = [{**each, "values": "1+1x5"} for each in series]
    cases = {"tests": [{"interval": "1m", "input_series": inputs, "promql_expr_test": checks}]}
    (tmp_path / "cases.json").write_text(json.dumps(cases))
    output_of("promtool", "test", "rules", tmp_path / "cases.json")


def test_a_drain_takes_one_shard_at_a_time(release, player):
    def evict(pod):
        eviction = {
            "apiVersion": "policy/v1",
            "kind": "Eviction",
            "metadata": {"name": name_of(pod)},
        }
        path = release.path("pods", name_of(pod)) + "/eviction"
        release.kubectl("create", "--raw", path, "-f", "-", stdin=json.dumps(eviction))

    release.install()
    pods = release.pods("shard", 2)
    player.serve(pods)
    wait_until(lambda: release.one("poddisruptionbudgets")["status"]["disruptionsAllowed"])
    evict(pods[0])
    with pytest.raises(RefusedError, match="disruption budget"):
        evict(pods[1])


def test_placement_and_identity_reach_the_pods(release):
    near = {"matchExpressions": [{"key": "disk", "operator": "Exists"}]}
    required = {"requiredDuringSchedulingIgnoredDuringExecution": {"nodeSelectorTerms": [near]}}
    given = {
        "nodeSelector": {"pool": "1"},
        "affinity": {"nodeAffinity": required},
        "imagePullSecrets": [{"name": "pull"}],
        "serviceAccountName": "mesh",
    }
    release.kubectl("create", "serviceaccount", "mesh")
    toleration = {"key": "reserved", "operator": "Exists"}
    note = 'a "b": {{ c }}\n$(D)'
    release.install(
        **given,
        shards=1,
        ipv6=True,
        tolerations=[toleration],
        podLabels={"team": "true", "app.kubernetes.io/component": "mine"},
        podAnnotations={"note": note},
        podSecurityContext={"runAsUser": 1000680000, "fsGroup": None},
        image={"repository": "images.test:5000/ml/gradwire", "tag": "1.10"},
        spread=[{"topologyKey": "rack", "whenUnsatisfiable": "DoNotSchedule"}],
    )
    (pod,) = release.pods("shard", 1)
    spec = pod["spec"]
    assert {field: spec[field] for field in given} == given
    assert toleration in spec["tolerations"]
    assert selects({"team": "true"}, pod)
    assert pod["metadata"]["annotations"]["note"] == note
    assert spec["securityContext"]["runAsUser"] == 1000680000
    assert "fsGroup" not in spec["securityContext"]
    assert container_of(pod)["image"] == "images.test:5000/ml/gradwire:1.10"
    assert "--listen=[::]:7600" in container_of(pod)["args"]
    (spread,) = spec["topologySpreadConstraints"]
    assert (spread["topologyKey"], spread["whenUnsatisfiable"]) == ("rack", "DoNotSchedule")
    assert selects(spread["labelSelector"]["matchLabels"], pod)

    release.upgrade(updateStrategy="OnDelete")
    assert release.one("statefulsets")["spec"]["updateStrategy"] == {"type": "OnDelete"}


def test_a_chosen_name_and_extras_reach_the_pods_and_the_name_then_stays(release, player):
    release.kubectl("create", "secret", "generic", "own", "--from-literal=key=hidden")
    secret = {"secretKeyRef": {"name": "own", "key": "key"}}

    def extras(name):
        return {
            "extraEnv": [
                {"name": "COUNT", "value": 20_000_000},
                {"name": "KEY", "valueFrom": secret},
                {"name": "BOTH", "value": f"{name}:\n$(COUNT) $(KEY)"},
            ],
            "extraVolumes": [{"name": name, "emptyDir": {}}],
            "extraVolumeMounts": [{"name": name, "mountPath": "/dataset", "readOnly": True}],
        }

    trainer = {"enabled": True, "workers": 1, **extras("trainer")}
    release.install(fullnameOverride="ps", shards=1, trainer=trainer, **extras("shard"))
    for component in ("shard", "trainer"):
        (pod,), given = release.pods(component, 1), extras(component)
        variables = player.variables(pod)
        assert variables["BOTH"] == f"{component}:\n20000000 hidden"
        assert variables["GRADWIRE_SERVERS"].startswith("ps-0.ps.")
        assert pod["spec"]["volumes"][1:] == given["extraVolumes"]
        assert container_of(pod)["volumeMounts"][1:] == given["extraVolumeMounts"]
    player.serve(release.pods("shard", 1))
    assert release.claims() == ["data-of-1-ps-0"]

    with pytest.raises(RefusedError, match="Set fullnameOverride=ps"):
        release.upgrade(fullnameOverride="")


def test_a_trainers_job_is_replaced_only_under_a_new_name(release, player):
    release.kubectl("create", "secret", "generic", "own", "--from-literal=token=for-this-job")
    release.install(trainer={"enabled": True, "workers": 1, "tokenSecret": "own"})
    (pod,) = release.pods("trainer", 1)
    assert player.variables(pod)["GRADWIRE_TOKEN"] == "for-this-job"
    first = release.one("jobs")["metadata"]["uid"]
    release.upgrade("--set-string=image.tag=next")
    assert release.one("jobs")["metadata"]["uid"] == first
    with pytest.raises(RefusedError, match=r"a new trainer\.job"):
        release.upgrade("--set=trainer.workers=3")
    release.upgrade("--set=trainer.workers=3,trainer.job=second")
    assert release.one("jobs")["metadata"]["uid"] != first
    wait_until(lambda: name_of(pod) not in map(name_of, release.all("pods")))
    ranks = [player.variables(pod)["RANK"] for pod in release.pods("trainer", 3)]
    assert ranks == ["0", "1", "2"]
