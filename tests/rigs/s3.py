"""MinIO and SeaweedFS on loopback, and a relay that counts their replies."""

import json
import os
import re
import shutil
import socket
import socketserver
import subprocess
import threading
from contextlib import ExitStack, contextmanager, suppress
from functools import cache
from itertools import count, product
from pathlib import Path

import boto3
import httpx
import pytest

from aenv_broker.settings import S3Settings
from aenv_workers.store.buckets.s3 import S3Bucket
from aenv_workers.system.sockets import claim_port
from aenv_workers.system.tools import tethered_process_group
from tests.rigs.embedded import frozen
from tests.rigs.paths import CHECKOUT
from tests.rigs.waiting import eventually

_KEYS = {"access_key_id": "aenv-tests", "secret_access_key": "only-for-the-tests"}


@cache
def _session():
    return boto3.Session(*_KEYS.values(), region_name="us-east-1")


def documented_policy(bucket):
    """That of docs/storage.md, whose bucket is `aenv`."""
    page = (CHECKOUT / "docs/storage.md").read_text()
    text = re.search(r"^```json\n(.*?)^```", page, re.MULTILINE | re.DOTALL)[1]
    return json.loads(text.replace(":::aenv", f":::{bucket}"))


class S3Server:
    """MinIO, which can be killed and started again."""

    _INSTALLED = "minio", "minio"
    _HEALTH = "minio/health/cluster"

    def __init__(self, folder, undo, host, tls=None):
        """With `tls`, its clients need that CA in AWS_CA_BUNDLE."""
        self.tls = tls
        package, program = self._INSTALLED
        installed = Path(CHECKOUT, ".venv", package, "bin")
        self._program = shutil.which(program, path=installed) or shutil.which(program)
        if not self._program:
            pytest.skip(f"{package} is not installed: see scripts/setup.sh")
        self.host, self.port = host, claim_port(0, undo)
        self._address = f"{self.host}:{self.port}"
        self._url = f"{'https' if tls else 'http'}://{self._address}"
        self._folder = folder
        self._group = undo.enter_context(tethered_process_group())
        self._buckets = count()

    def new_bucket(self):
        """The settings of an empty one."""
        self.client().create_bucket(Bucket=(name := f"bucket-{next(self._buckets)}"))
        return self.settings_for(name)

    def settings_for(self, bucket):
        place = {"endpoint": self._url, "region": "us-east-1"}
        return {**place, **_KEYS, "bucket": bucket}

    def client(self, service="s3"):
        """With every right."""
        ca = self.tls and str(self.tls.ca)
        return _session().client(service, endpoint_url=self._url, verify=ca)

    def limited(self, settings, policy, monkeypatch):
        """Those settings without their keys. boto3 finds others, which have only that policy."""
        role = {"RoleArn": "arn:aws:iam::0:role/unused", "RoleSessionName": "tests"}
        given = self.client("sts").assume_role(**role, Policy=json.dumps(policy))["Credentials"]
        monkeypatch.setenv("AWS_ACCESS_KEY_ID", given["AccessKeyId"])
        monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", given["SecretAccessKey"])
        monkeypatch.setenv("AWS_SESSION_TOKEN", given["SessionToken"])
        return {key: value for key, value in settings.items() if key not in _KEYS}

    def start(self):
        (certificates := self._folder / ".minio/certs").mkdir(parents=True, exist_ok=True)
        if self.tls:
            shutil.copy(self.tls.certificate, certificates / "public.crt")
            shutil.copy(self.tls.key, certificates / "private.key")
        settings = {
            "MINIO_ROOT_USER": _KEYS["access_key_id"],
            "MINIO_ROOT_PASSWORD": _KEYS["secret_access_key"],
            "MINIO_UPDATE": "off",  # or it would call home
            "MINIO_BROWSER": "off",
        }
        with (self._folder / "log").open("ab") as log:
            self._process = subprocess.Popen(
                [self._program, "server", "--quiet", "--address", self._address, "data"],
                cwd=self._folder,
                env={"HOME": str(self._folder), "PATH": os.defpath, **settings},
                stdout=log,
                stderr=log,
                process_group=self._group,
            )
        eventually(self._is_ready, interval=0.05)

    def kill(self):
        self._process.kill()
        self._process.wait(60)

    @contextmanager
    def down(self):
        self.kill()
        try:
            yield
        finally:
            self.start()

    def frozen(self):
        return frozen(self._process.pid)

    def has_unread_request(self):
        listing = ["ss", "--no-header", "--tcp", "--numeric", "--all", "src", self._address]
        sockets = subprocess.check_output(listing, text=True, timeout=60).splitlines()
        return any(int(each.split()[1]) for each in sockets)

    def _is_ready(self):
        assert self._process.poll() is None, (self._folder / "log").read_text()
        with suppress(httpx.TransportError):
            return httpx.get(
                f"{self._url}/{self._HEALTH}", trust_env=False, verify=False
            ).is_success
        return False


class SeaweedServer(S3Server):
    """Its buckets come with keys that have only the documented policy."""

    _INSTALLED = "seaweedfs", "weed"
    _HEALTH = "healthz"
    _NODES_KEYS = ("aenv-node", "only-for-the-node")

    def __init__(self, folder, undo, host, tls=None):
        assert not tls
        super().__init__(folder, undo, host)
        self._ports = {"s3.port": self.port, "s3.port.grpc": claim_port(0, undo)}
        for part, kind in product(("master", "volume", "filer"), ("port", "port.grpc")):
            self._ports[f"{part}.{kind}"] = claim_port(0, undo)

    def new_bucket(self):
        return super().new_bucket() | dict(zip(_KEYS, self._NODES_KEYS, strict=True))

    def start(self):
        def identity(key, secret, **rights):
            return {"name": key, "credentials": [{"accessKey": key, "secretKey": secret}], **rights}

        access = {
            "policies": [{"name": "node", "content": json.dumps(documented_policy("bucket-*"))}],
            "identities": [
                identity(*_KEYS.values(), actions=["Admin", "Read", "List", "Write"]),
                identity(*self._NODES_KEYS, policyNames=["node"]),
            ],
        }
        self._folder.mkdir(parents=True, exist_ok=True)
        (self._folder / "s3.json").write_text(json.dumps(access))
        options = self._ports | {
            "dir": self._folder,
            "ip": self.host,
            "ip.bind": self.host,
            "master.telemetry": "false",
            "master.peers": "none",
            "master.volumeSizeLimitMB": 256,
            "volume.max": 500,
            "volume.minFreeSpace": "1MiB",
            "filer.localSocket": "filer.sock",
            "s3.localSocket": "s3.sock",
            "s3.config": "s3.json",
            "s3.port.iceberg": 0,
            "s3.iam": "false",  # or it passes over the policies in its file
        }
        with (self._folder / "log").open("ab") as log:
            self._process = subprocess.Popen(
                [self._program, "server", "-s3", *(f"-{k}={v}" for k, v in options.items())],
                cwd=self._folder,
                env={"HOME": str(self._folder), "PATH": os.defpath},
                stdout=log,
                stderr=log,
                process_group=self._group,
            )
        eventually(self._is_ready, interval=0.05)


@contextmanager
def running_s3(folder, host="127.0.0.1", tls=None, kind=S3Server):
    with ExitStack() as undo:
        undo.callback(shutil.rmtree, folder, ignore_errors=True)
        server = kind(folder, undo, host, tls)
        server.start()
        undo.callback(server.kill)
        yield server


def open_bucket(settings):
    bucket = S3Bucket(S3Settings(**settings))
    bucket.prepare()
    return bucket


class Meter(socketserver.ThreadingTCPServer):
    """Counts what passes between S3 and whoever uses `endpoint`."""

    daemon_threads = True
    request_queue_size = 128

    def __init__(self, s3):
        super().__init__(("127.0.0.1", 0), _Relay)
        self.upstream = s3.host, s3.port
        self.endpoint = f"http://127.0.0.1:{self.server_address[1]}"
        self._replies, self._requests = [], []

    @property
    def downloaded(self):
        return sum(self._replies)

    @property
    def pack_reads(self):
        return sum(self._requests)


class _Relay(socketserver.BaseRequestHandler):
    def handle(self):
        meter = self.server
        with suppress(ConnectionRefusedError), socket.create_connection(meter.upstream) as upstream:
            asking = threading.Thread(target=self._pump, args=(self.request, upstream, self._asked))
            asking.daemon = True
            asking.start()
            self._pump(upstream, self.request, lambda piece: meter._replies.append(len(piece)))

    def _asked(self, piece):
        first_line = piece.partition(b"\r\n")[0]
        self.server._requests.append(first_line.startswith(b"GET ") and b"/packs/" in first_line)

    def _pump(self, source, target, note):
        with suppress(OSError):
            target.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            while piece := source.recv(1 << 20):
                note(piece)
                target.sendall(piece)
        with suppress(OSError):
            target.shutdown(socket.SHUT_RDWR)


@contextmanager
def metering(s3):
    with Meter(s3) as meter:
        threading.Thread(target=meter.serve_forever, args=(0.02,), daemon=True).start()
        try:
            yield meter
        finally:
            meter.shutdown()
