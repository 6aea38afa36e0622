"""Stands in for a kubelet: runs a pod's container as a local process.

The arguments and variables are the pod's own. Only places change: the pod's ports become free ones
on loopback, names that the cluster's DNS would answer lead there, and volumes become folders.
"""

import math
import os
import re
import shutil
import subprocess
import sys
from contextlib import AbstractContextManager, ExitStack

from release import name_of, selects
from support import get, wait_until
from tools.ports import free_addresses
from tools.processes import PROGRAM, ROOT, output_of, spawn

ENTRYPOINTS = {
    "gradwire": [PROGRAM],
    "gradwire-trainer": [sys.executable, "-u", ROOT / "examples/train.py"],
}
POD_ADDRESS = re.compile(r"([-\w]+)\.([-\w]+)\.([-\w]+)\.svc\.cluster\.local:(\d+)")


def container_of(pod):
    (container,) = pod["spec"]["containers"]
    return container


def port_number(pod, port):
    """Of a port that is given by name or by number. The pod must declare it."""
    declared = container_of(pod)["ports"]
    (number,) = (p["containerPort"] for p in declared if port in (p["name"], p["containerPort"]))
    return number


def expand(text, variables):
    """Kubernetes' rule: $$ is $, and $(NAME) is that variable if there is one."""
    return re.sub(
        r"\$\$|\$\(([^)]*)\)", lambda m: "$" if m[0] == "$$" else variables.get(m[1], m[0]), text
    )


class PodPlayer(AbstractContextManager):
    def __init__(self, release, folder):
        self.release, self.folder = release, folder
        self._addresses = {}
        self._held = ExitStack()
        self._processes = {}

    def __exit__(self, *error):
        for process in self._processes.values():
            process.kill()
            process.wait()
        self._held.close()

    def address(self, pod, port):
        """Where that port of the pod is on loopback. A pod's successor has the same."""
        key = name_of(pod), port_number(pod, port)
        if key not in self._addresses:
            (self._addresses[key],) = self._held.enter_context(free_addresses(1))
        return self._addresses[key]

    def resolve(self, text):
        """Replaces each pod's DNS name, having checked that the cluster would answer for it."""

        def local(match):
            host, subdomain, namespace, port = match.groups()
            assert namespace == self.release.namespace
            service = self.release.get("services", subdomain)["spec"]
            pod = self.release.get("pods", host)
            assert service["clusterIP"] == "None"
            assert selects(service["selector"], pod)
            assert (pod["spec"]["hostname"], pod["spec"]["subdomain"]) == (host, subdomain)
            return self.address(pod, int(port))

        return POD_ADDRESS.sub(local, text)

    def variables(self, pod):
        variables = {}
        for entry in container_of(pod).get("env", []):
            source = entry.get("valueFrom")
            value = self._fetch(pod, source) if source else expand(entry["value"], variables)
            variables[entry["name"]] = value
        return variables

    def _fetch(self, pod, source):
        match source:
            case {"secretKeyRef": {"name": name, "key": key}}:
                return self.release.secret(name, key)
            case {"fieldRef": {"fieldPath": path}}:
                section, key = re.fullmatch(r"metadata\.(\w+)\['(.+)'\]", path).groups()
                return pod["metadata"][section][key]
            case {"resourceFieldRef": {"resource": "requests.cpu", "divisor": "1"}}:
                cpus = container_of(pod)["resources"]["requests"]["cpu"]
                return str(math.ceil(float(cpus.replace("m", "e-3"))))
        raise NotImplementedError(source)

    def _mounts(self, pod):
        """A claim's folder lasts as long as that claim. Like a new disk, it has lost+found."""
        volumes = {volume["name"]: volume for volume in pod["spec"].get("volumes", [])}
        mounts = {}
        for mount in container_of(pod).get("volumeMounts", []):
            owner = pod
            if claim := volumes[mount["name"]].get("persistentVolumeClaim"):
                owner = self.release.get("persistentvolumeclaims", claim["claimName"])
            mounts[mount["mountPath"]] = folder = self.folder / owner["metadata"]["uid"]
            (folder / "lost+found").mkdir(parents=True, exist_ok=True)
        return mounts

    def _localize(self, pod, argument, mounts):
        flag, value = re.fullmatch(r"(--[-\w]+=)?(.*)", argument, re.DOTALL).groups("")
        if bound := re.fullmatch(r"0\.0\.0\.0:(\d+)", value):
            return flag + self.address(pod, int(bound[1]))
        if value.startswith("/"):
            (mount,) = (path for path in mounts if f"{value}/".startswith(f"{path}/"))
            return f"{flag}{mounts[mount]}{value.removeprefix(mount)}"
        return argument

    def start(self, pod, cwd=None):
        container, variables, mounts = container_of(pod), self.variables(pod), self._mounts(pod)
        assert "command" not in container
        entrypoint = ENTRYPOINTS[container["image"].partition(":")[0]]
        arguments = [self._localize(pod, expand(a, variables), mounts) for a in container["args"]]
        env = {name: self.resolve(value) for name, value in variables.items()}
        with (self.folder / f"{name_of(pod)}.log").open("w") as log:
            process = spawn([*entrypoint, *arguments], env, stdout=log, stderr=log, cwd=cwd)
        self._processes[name_of(pod)] = process

    def run_with_account(self, pod):
        """Runs a pod's own command to its end, with its service account at the API server."""
        container, cluster = container_of(pod), self.release.cluster
        folder = self._mounts(pod)[container["workingDir"]]
        account = pod["spec"]["serviceAccountName"]
        (folder / "token").write_text(self.release.kubectl("create", "token", account))
        shutil.copy(cluster.certificate, folder / "ca.crt")
        env = {
            name: value.replace("https://kubernetes.default.svc", cluster.server)
            for name, value in self.variables(pod).items()
        }
        command = [expand(word, env) for word in container["command"]]
        path = f"{PROGRAM.parent}:{os.defpath}"
        output_of(*command, env={**env, "PATH": path, "no_proxy": "*"}, cwd=folder)

    def log(self, pod):
        return (self.folder / f"{name_of(pod)}.log").read_text()

    def probe(self, pod, kind):
        request = container_of(pod)[f"{kind}Probe"]["httpGet"]
        try:
            return bool(get(self.address(pod, request["port"]), request["path"]))
        except OSError:
            return False

    def serve(self, pods):
        """Starts the pods, and reports each ready when its own probes say so."""
        for pod in pods:
            self.start(pod)
        for pod in pods:

            def passes(pod=pod):
                assert self._processes[name_of(pod)].poll() is None, self.log(pod)
                return all(self.probe(pod, kind) for kind in ("startup", "readiness", "liveness"))

            wait_until(passes)
            ready = [{"type": "Ready", "status": "True"}]
            self.release.set_status("pods", pod, {"phase": "Running", "conditions": ready})

    def stop(self, pods):
        """As when they are deleted: SIGTERM, and the grace period in which to exit."""
        for pod in pods:
            process = self._processes[name_of(pod)]
            process.terminate()
            assert process.wait(pod["spec"]["terminationGracePeriodSeconds"]) == 0, self.log(pod)

    def finish(self, pod):
        """Waits for the process, reports its outcome to the cluster, and returns the phase."""
        try:
            status = self._processes[name_of(pod)].wait(120)
        except subprocess.TimeoutExpired as error:
            raise AssertionError(self.log(pod)) from error
        phase = "Failed" if status else "Succeeded"
        self.release.set_status("pods", pod, {"phase": phase})
        return phase
