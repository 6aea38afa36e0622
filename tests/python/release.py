"""One Helm release of the chart, and the objects in its namespace."""

import base64
import json
import re

from support import wait_until
from tools.processes import ROOT

CHART = ROOT / "helm/gradwire"
GROUPS = {
    "statefulsets": "apis/apps/v1",
    "jobs": "apis/batch/v1",
    "poddisruptionbudgets": "apis/policy/v1",
    "networkpolicies": "apis/networking.k8s.io/v1",
    "servicemonitors": "apis/monitoring.coreos.com/v1",
    "prometheusrules": "apis/monitoring.coreos.com/v1",
}


def name_of(item):
    return item["metadata"]["name"]


def selects(labels, item):
    return labels.items() <= item["metadata"].get("labels", {}).items()


class Release:
    def __init__(self, cluster, namespace, name="gw"):
        self.cluster, self.namespace, self.name = cluster, namespace, name
        self.notes = ""

    def helm(self, *arguments, stdin=""):
        return self.cluster.run("helm", "-n", self.namespace, *arguments, stdin=stdin)

    def kubectl(self, *arguments, stdin=""):
        return self.cluster.run("kubectl", "-n", self.namespace, *arguments, stdin=stdin)

    def install(self, *flags, **values):
        """`values` reach Helm as a values file."""
        self._deploy("install", flags, values)

    def upgrade(self, *flags, **values):
        self._deploy("upgrade", ["--reuse-values", *flags], values)

    def uninstall(self):
        self.helm("uninstall", self.name)
        self.pods("shard", 0)

    def template(self, *flags, **values):
        return self.helm("template", self.name, CHART, "-f", "-", *flags, stdin=json.dumps(values))

    def _deploy(self, verb, flags, values):
        output = self.helm(verb, self.name, CHART, "-f", "-", *flags, stdin=json.dumps(values))
        self.notes = output.partition("NOTES:")[2]

    def exported(self):
        """The variables that an operator has after pasting the notes' exports into a shell."""
        exports = re.findall(r"export .*", self.notes)
        script = "\n".join([*exports, "env"])
        lines = self.cluster.run("sh", "-ec", script).splitlines()
        return dict(line.split("=", 1) for line in lines if line.startswith("GRADWIRE_"))

    def path(self, kind, name=""):
        return f"/{GROUPS.get(kind, 'api/v1')}/namespaces/{self.namespace}/{kind}/{name}"

    def get(self, kind, name):
        return self.cluster.api(self.path(kind, name))

    def all(self, kind, component=None):
        """This release's objects of a kind, in the order of their names."""
        labels = {"app.kubernetes.io/instance": self.name}
        if component:
            labels["app.kubernetes.io/component"] = component
        items = self.cluster.api(self.path(kind))["items"]
        return [item for item in items if selects(labels, item)]

    def one(self, kind, component=None):
        (item,) = self.all(kind, component)
        return item

    def pods(self, component, count):
        """Waits until the controllers have made just that many."""
        (pods,) = wait_until(lambda: len(pods := self.all("pods", component)) == count and [pods])
        return pods

    def claims(self):
        return [name_of(claim) for claim in self.all("persistentvolumeclaims")]

    def set_status(self, kind, item, status):
        path = self.path(kind, name_of(item)) + "/status"
        self.cluster.api(path, "PATCH", {"status": status})

    def secret(self, name, key):
        return base64.b64decode(self.get("secrets", name)["data"][key]).decode()
