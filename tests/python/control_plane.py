"""A real Kubernetes control plane on loopback. It has no nodes, so its pods stay Pending."""

import itertools
import json
import os
import secrets
import ssl
import subprocess
import urllib.request
from contextlib import contextmanager

from support import wait_until
from tools.ports import free_ports
from tools.processes import ROOT, reaped, spawn

TOOLS = ROOT / "build/kubernetes/bin"
CONTROLLERS = "statefulset,job,garbagecollector,serviceaccount,pvc-protection,disruption"


class RefusedError(Exception):
    """A command failed. The text is what it said."""


class Cluster:
    def __init__(self, folder, port):
        self.folder = folder
        self.server = f"https://127.0.0.1:{port}"
        self.token = secrets.token_hex(16)
        self.certificate = folder / "server.crt"
        self.kubeconfig = folder / "kubeconfig"
        self._namespaces = itertools.count(100)
        endpoint = {"server": self.server, "certificate-authority": str(self.certificate)}
        config = {
            "clusters": [{"name": "test", "cluster": endpoint}],
            "users": [{"name": "test", "user": {"token": self.token}}],
            "contexts": [{"name": "test", "context": {"cluster": "test", "user": "test"}}],
            "current-context": "test",
        }
        self.kubeconfig.touch(0o600)
        self.kubeconfig.write_text(json.dumps(config))

    def start(self, *command, **popen):
        """With none of the caller's variables, which could name a real cluster."""
        path = f"PATH={TOOLS}:{os.defpath}"
        only = ["env", "-i", path, f"HOME={self.folder}", f"KUBECONFIG={self.kubeconfig}"]
        return spawn([*only, *command], cwd=self.folder, **popen)

    def run(self, *command, stdin=""):
        pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
        with reaped([self.start(*command, **pipes)]) as (process,):
            output, errors = process.communicate(stdin, timeout=90)
        if process.returncode:
            raise RefusedError(errors)
        return output

    def api(self, path, method="GET", body=None):
        """Cheaper than kubectl, for what the tests poll."""
        media = "application/merge-patch+json" if method == "PATCH" else "application/json"
        headers = {"Authorization": f"Bearer {self.token}", "Content-Type": media}
        data = body and json.dumps(body).encode()
        request = urllib.request.Request(self.server + path, data, headers, method=method)
        trust = urllib.request.HTTPSHandler(
            context=ssl.create_default_context(cafile=self.certificate)
        )
        opener = urllib.request.build_opener(urllib.request.ProxyHandler({}), trust)
        with opener.open(request, timeout=30) as response:
            text = response.read().decode()
        return json.loads(text) if text.startswith("{") else text

    def answers(self, path):
        try:
            return self.api(path)
        except OSError:
            return None

    def new_namespace(self):
        """Its name is a number, which a template that forgets to quote it would trip over."""
        name = str(next(self._namespaces))
        labels = {
            f"pod-security.kubernetes.io/{mode}": "restricted" for mode in ("enforce", "warn")
        }
        self.api("/api/v1/namespaces", "POST", {"metadata": {"name": name, "labels": labels}})
        wait_until(lambda: self.answers(f"/api/v1/namespaces/{name}/serviceaccounts/default"))
        return name


@contextmanager
def control_plane(folder):
    with free_ports(3) as ports, _control_plane_on(folder, *ports) as cluster:
        yield cluster


@contextmanager
def _control_plane_on(folder, client, peer, port):
    cluster = Cluster(folder, port)
    key, tokens = folder / "server.key", folder / "tokens.csv"
    tokens.write_text(f"{cluster.token},admin,admin,system:masters\n")
    subject = ["-subj", "/CN=test", "-addext", "subjectAltName=IP:127.0.0.1"]
    files = ["-keyout", key, "-out", cluster.certificate]
    cluster.run("openssl", "req", "-x509", "-newkey", "rsa:2048", "-nodes", *subject, *files)
    store, peers = (f"http://127.0.0.1:{each}" for each in (client, peer))

    with reaped([]) as processes:

        def launch(program, flags):
            arguments = [f"--{flag}={value}" for flag, value in flags.items()]
            with (folder / f"{program}.log").open("w") as log:
                processes.append(cluster.start(program, *arguments, stdout=log, stderr=log))

        def wait_for(path):
            def up():
                assert all(p.poll() is None for p in processes), f"see the logs in {folder}"
                return cluster.answers(path)

            wait_until(up, 120)

        etcd = {
            "data-dir": folder / "etcd",
            "listen-client-urls": store,
            "advertise-client-urls": store,
            "listen-peer-urls": peers,
            "initial-advertise-peer-urls": peers,
            "initial-cluster": f"default={peers}",
        }
        launch("etcd", etcd)
        api_server = {
            "etcd-servers": store,
            "bind-address": "127.0.0.1",
            "advertise-address": "127.0.0.1",
            "endpoint-reconciler-type": "none",
            "secure-port": port,
            "tls-cert-file": cluster.certificate,
            "tls-private-key-file": key,
            "token-auth-file": tokens,
            "anonymous-auth": "false",
            "authorization-mode": "RBAC",
            "service-account-issuer": "test",
            "service-account-key-file": key,
            "service-account-signing-key-file": key,
            "service-cluster-ip-range": "10.0.0.0/24",
        }
        launch("kube-apiserver", api_server)
        wait_for("/readyz")
        manager = {
            "kubeconfig": cluster.kubeconfig,
            "controllers": CONTROLLERS,
            "leader-elect": "false",
            "secure-port": 0,
        }
        launch("kube-controller-manager", manager)
        wait_for("/api/v1/namespaces/default/serviceaccounts/default")
        yield cluster
