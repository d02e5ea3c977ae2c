"""A real Kubernetes control plane on loopback, and its pods as plain processes.

There is no kubelet. `Pod` does what one would with a pod's variables, volumes, probes and hooks,
but gives it no namespace, cgroup or uid of its own.
"""

import base64
import json
import os
import re
import secrets
import shutil
import socket
import ssl
import subprocess
from contextlib import suppress
from pathlib import Path

import httpx
import pytest

from aenv_broker.home import cache_from_environment
from aenv_workers.system.sockets import LOOPBACK, claim_port
from tests.rigs.embedded import Embedded
from tests.rigs.paths import CHECKOUT
from tests.rigs.sentinels import make_certificate
from tests.rigs.services import Service
from tests.rigs.waiting import eventually

CHART = CHECKOUT / "deploy/helm/aenv"
_GROUPS = {"DaemonSet": "apps", "Deployment": "apps", "PodDisruptionBudget": "policy"}


def _program(name):
    if not (found := shutil.which(name, path=CHECKOUT / ".venv/kubernetes/bin")):
        pytest.skip(f"{name} is not installed: see scripts/setup.sh")
    return found


class ControlPlane:
    """etcd, the API server, and the controllers that make pods."""

    def __init__(self, folder, undo):
        self._folder, self._undo = folder, undo
        etcd, peers, url = (
            f"{scheme}://{LOOPBACK}:{claim_port(0, undo)}" for scheme in ("http", "http", "https")
        )
        ca = make_certificate(folder, "ca")
        certificate, key = make_certificate(folder, "api", issuer=ca)
        token = secrets.token_hex(16)
        (folder / "tokens").write_text(f"{token},admin,admin,system:masters\n")
        self._kubeconfig = folder / "kubeconfig"
        server = {"server": url, "certificate-authority": str(ca[0])}
        config = {
            "clusters": [{"name": "test", "cluster": server}],
            "users": [{"name": "test", "user": {"token": token}}],
            "contexts": [{"name": "test", "context": {"cluster": "test", "user": "test"}}],
            "current-context": "test",
        }
        self._kubeconfig.write_text(json.dumps(config))
        self._kubeconfig.chmod(0o600)
        self.api = undo.enter_context(
            httpx.Client(
                base_url=url,
                headers={"Authorization": f"Bearer {token}"},
                verify=ssl.create_default_context(cafile=ca[0]),
                trust_env=False,
                timeout=60,
            )
        )
        self._start(
            "etcd",
            listen_client_urls=etcd,
            advertise_client_urls=etcd,
            listen_peer_urls=peers,
            initial_advertise_peer_urls=peers,
            initial_cluster=f"default={peers}",
        )
        server = self._start(
            "kube-apiserver",
            etcd_servers=etcd,
            bind_address=LOOPBACK,
            advertise_address=LOOPBACK,
            secure_port=httpx.URL(url).port,
            endpoint_reconciler_type="none",  # which refuses loopback
            tls_cert_file=certificate,
            tls_private_key_file=key,
            token_auth_file=folder / "tokens",
            authorization_mode="RBAC",
            service_account_issuer=url,
            service_account_key_file=certificate,
            service_account_signing_key_file=key,
            service_cluster_ip_range="10.96.0.0/24",
            allow_privileged="true",
            watch_cache="false",  # which needs a newer etcd than conda-forge has
            disable_admission_plugins="TaintNodesByCondition",  # nothing would lift its taint
        )
        server.until(lambda: self.api.get("/readyz").is_success)
        self._start(
            "kube-controller-manager",
            kubeconfig=self._kubeconfig,
            controllers="daemonset,deployment,replicaset,serviceaccount",
            leader_elect="false",
            secure_port=0,
        )

    def helm(self, *arguments, values):
        return subprocess.run(
            [_program("helm"), *arguments, "--values", "-"],
            input=json.dumps(values),
            env={"PATH": os.defpath, "HOME": self._folder, "KUBECONFIG": self._kubeconfig},
            capture_output=True,
            text=True,
            timeout=120,
        )

    def add_node(self, name, labels, taint=None):
        node = {
            "metadata": {"name": name, "labels": labels},
            "spec": {"taints": [{"key": taint, "effect": "NoSchedule"}] if taint else []},
        }
        self.api.post("/api/v1/nodes", json=node).raise_for_status()

    def patch(self, path, changes):
        kind = {"Content-Type": "application/merge-patch+json"}
        self.api.patch(path, content=json.dumps(changes), headers=kind).raise_for_status()

    def _start(self, name, **options):
        flags = (f"--{key.replace('_', '-')}={value}" for key, value in options.items())
        service = Service(self._folder / name, [_program(name), *flags], {}, self._undo)
        self._undo.callback(service.process.kill)  # an orderly stop takes seconds
        return service


class Namespace:
    def __init__(self, plane, name, pod_security="privileged"):
        self.plane, self.name, self._api = plane, name, plane.api
        metadata = {"name": name, "labels": {"pod-security.kubernetes.io/enforce": pod_security}}
        self._api.post("/api/v1/namespaces", json={"metadata": metadata}).raise_for_status()
        eventually(lambda: self.all("ServiceAccount"))

    def path(self, kind, name=""):
        group = f"apis/{_GROUPS[kind]}" if kind in _GROUPS else "api"
        return f"/{group}/v1/namespaces/{self.name}/{kind.lower()}s/{name}".rstrip("/")

    def get(self, kind, name):
        return self._api.get(self.path(kind, name)).raise_for_status().json()

    def all(self, kind, part=None):
        selector = {"labelSelector": f"app.kubernetes.io/component={part}"} if part else {}
        return self._api.get(self.path(kind), params=selector).raise_for_status().json()["items"]

    def secret(self, name):
        data = self.get("Secret", name)["data"]
        return {key: base64.b64decode(value).decode() for key, value in data.items()}

    def add_secret(self, name, data):
        secret = {"metadata": {"name": name}, "stringData": data}
        self._api.post(self.path("Secret"), json=secret).raise_for_status()

    def try_to_make(self, kind, body):
        options = {"dryRun": "All", "fieldValidation": "Strict"}
        return self._api.post(self.path(kind), json=body, params=options)

    def install(self, values, *options):
        """Or upgrade."""
        arguments = "upgrade", "--install", "aenv", CHART, "--namespace", self.name
        done = self.plane.helm(*arguments, *options, values=values)
        assert (done.returncode, done.stderr) == (0, "")


def node_of(pod):
    """Of a DaemonSet's pod, which is tied to it by an affinity."""
    affinity = pod["spec"]["affinity"]["nodeAffinity"]
    (term,) = affinity["requiredDuringSchedulingIgnoredDuringExecution"]["nodeSelectorTerms"]
    return term["matchFields"][0]["values"][0]


class Pod:
    """`address` is its own on loopback. A volume is a folder, and so is its host's disk."""

    def __init__(self, namespace, pod, folder, undo, node="node", address=LOOPBACK):
        self.name, self.node, self.address = pod["metadata"]["name"], node, address
        self._namespace, self._spec, self._undo = namespace, pod["spec"], undo
        self._folder, self._host = folder / self.name, folder / address
        (self._container,) = self._spec["containers"]
        volumes = {volume["name"]: self._make_volume(volume) for volume in self._spec["volumes"]}
        self._mounts = {m["mountPath"]: volumes[m["name"]] for m in self._container["volumeMounts"]}
        self.environment = {}
        for variable in self._container["env"]:
            self.environment[variable["name"]] = self._value_of(variable)

    def start(self):
        """Returns once it has passed its startup and readiness probes."""
        if home := self.environment.get("AENV_HOME"):
            assert self.environment["AENV_NETWORK_ENABLED"] == "false"  # see tests/conftest.py
            self.environment["AENV_CACHE"] = str(cache_from_environment())
            self._undo.callback(Embedded(home).output, "down")  # in case it is killed
        path, plane = self._namespace.path("Pod", self.name), self._namespace.plane
        binding = {"metadata": {"name": self.name}, "target": {"name": self.node}}
        plane.api.post(f"{path}/binding", json=binding).raise_for_status()
        command = self._container["command"]
        self.service = Service(self._folder, command, self.environment, self._undo)
        self.service.until(lambda: self.passes("startup"), interval=0.5)
        self.service.until(lambda: self.passes("readiness"), interval=0.5)
        ready = {"phase": "Running", "conditions": [{"type": "Ready", "status": "True"}]}
        plane.patch(f"{path}/status", {"status": ready})
        return self

    def passes(self, kind):
        probe = self._container[f"{kind}Probe"]
        seconds = probe["timeoutSeconds"]
        with suppress(OSError, httpx.TransportError, subprocess.TimeoutExpired):
            if "exec" in probe:
                return self.run(probe["exec"]["command"], seconds).returncode == 0
            if "tcpSocket" in probe:
                with socket.create_connection((self.address, self._port(probe["tcpSocket"])), 1):
                    return True
            get = probe["httpGet"]
            url = f"{get['scheme']}://{self.address}:{self._port(get)}{get['path']}"
            return httpx.get(url, verify=False, trust_env=False, timeout=seconds).is_success
        return False

    def run(self, command, seconds=120):
        """As `kubectl exec` does."""
        options = {"env": self.service.environment, "cwd": self._folder, "timeout": seconds}
        return subprocess.run(command, capture_output=True, text=True, **options)

    def run_pre_stop(self):
        hook = self._container["lifecycle"]["preStop"]["exec"]["command"]
        return self.run(hook, self._spec["terminationGracePeriodSeconds"])

    def is_deleted(self):
        return "deletionTimestamp" in self._namespace.get("Pod", self.name)["metadata"]

    def stop(self):
        """Sends SIGTERM, and returns the exit status."""
        status = self.service.stop()
        path = self._namespace.path("Pod", self.name)
        self._namespace.plane.api.delete(path, params={"gracePeriodSeconds": 0}).raise_for_status()
        return status

    def _port(self, action):
        (port,) = (p for p in self._container["ports"] if p["name"] == action["port"])
        return port["containerPort"]

    def _make_volume(self, volume):
        folder, files = self._folder / volume["name"], {}
        if "hostPath" in volume:
            folder = Path(f"{self._host}{volume['hostPath']['path']}")
        elif "configMap" in volume:
            files = self._namespace.get("ConfigMap", volume["configMap"]["name"])["data"]
        elif "secret" in volume:
            data = self._namespace.secret(volume["secret"]["secretName"])
            files = {item["path"]: data[item["key"]] for item in volume["secret"]["items"]}
        folder.mkdir(parents=True, exist_ok=True)
        for name, text in files.items():
            (folder / name).write_text(text)
        return folder

    def _value_of(self, variable):
        match variable:
            case {"valueFrom": {"secretKeyRef": source}}:
                return self._namespace.secret(source["name"])[source["key"]]
            case {"valueFrom": {"fieldRef": {"fieldPath": field}}}:
                addresses = dict.fromkeys(("status.podIP", "status.hostIP"), self.address)
                return {"spec.nodeName": self.node, **addresses}[field]
            case {"value": "0.0.0.0"}:
                return self.address
        points = "|".join(map(re.escape, self._mounts))
        value = re.sub(f"({points})(?=/|$)", lambda m: str(self._mounts[m[1]]), variable["value"])
        return re.sub(r"\$\((\w+)\)", lambda m: self.environment.get(m[1], m[0]), value)
