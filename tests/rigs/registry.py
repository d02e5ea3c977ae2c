"""Debian's docker-registry on loopback, and a proxy before it that counts and misbehaves.

with running_registry(folder) as registry, proxy_to(registry) as proxy:
    reference = registry.push("team/app:1", busybox_image())   # 127.0.0.1:PORT/team/app:1
    proxy.inject(429, times=3)
    ... pull f"{proxy.host}/team/app:1" ...
    assert proxy.blob_fetches[busybox_layer().digest] == 1
"""

import base64
import http.client
import json
import re
import secrets
import socket
import ssl
import subprocess
import threading
import time
from collections import Counter
from contextlib import ExitStack, closing, contextmanager, suppress
from dataclasses import dataclass
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import parse_qs, urlsplit

import httpx

from aenv_workers.system.tools import find_tool, tethered_process_group
from tests.rigs.oci import Index
from tests.rigs.sentinels import make_certificate
from tests.rigs.waiting import eventually

_TIMEOUT = 120
_PIECE = 1 << 20


@dataclass(frozen=True)
class Registry:
    host: str
    login: tuple[str, str] | None = None
    folder: Path | None = None
    issuer: "_Issuer | None" = None

    def manifests_served(self):
        """The versions that it has answered a GET for. Docker Hub counts those as pulls."""
        log = (self.folder / "log").read_text()
        return re.findall(r'"GET /v2/\S+/manifests/(\S+) HTTP/\S+" 200 ', log)

    def file_of(self, digest):
        """Where it keeps a blob, for a test to damage or delete."""
        name = digest.removeprefix("sha256:")
        return self.folder / "data/docker/registry/v2/blobs/sha256" / name[:2] / name / "data"

    def push(self, name, image):
        """Store an `Image` or `Index` as `repository[:tag]`, and return its full reference."""
        repository, _, tag = name.partition(":")
        url, access = f"http://{self.host}/v2/{repository}/", {"auth": self.login}
        if self.issuer:
            token = self.issuer.token([f"repository:{repository}:pull,push"])
            trusted = ssl.create_default_context(cafile=self.issuer.authority)
            access = {"headers": {"Authorization": f"Bearer {token}"}, "verify": trusted}
            url = url.replace("http", "https", 1)
        with httpx.Client(base_url=url, timeout=_TIMEOUT, trust_env=False, **access) as api:
            _push(api, image, tag or "latest")
        return f"{self.host}/{name}"


def write_auth_file(path, host, login):
    """Write what `docker login` would. Returns `path`."""
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(json.dumps({"auths": {host: {"auth": _basic(login)}}}))
    return path


@contextmanager
def running_registry(folder, login=None, *, secure=False):
    """With `login`, a user and a password, it refuses everyone else.

    A `secure` one speaks TLS, and takes only tokens. Anyone gets one for what is under `public/`.
    """
    folder.mkdir(parents=True, exist_ok=True)
    config = {
        "version": "0.1",
        "log": {"level": "info"},
        "storage": {"filesystem": {"rootdirectory": str(folder / "data")}},
        "http": {"addr": "127.0.0.1:0", "secret": "for-tests"},
    }
    if login and not secure:
        htpasswd = [find_tool("htpasswd", "apache2-utils"), "-Bbc", "-C4", folder / "htpasswd"]
        subprocess.run([*htpasswd, *login], check=True, capture_output=True, timeout=_TIMEOUT)
        config["auth"] = {"htpasswd": {"realm": "tests", "path": str(folder / "htpasswd")}}
    command = [find_tool("docker-registry", "docker-registry"), "serve", folder / "config.yml"]
    log = folder / "log"

    with tethered_process_group() as group, log.open("wb") as output, ExitStack() as undo:
        if issuer := _Issuer(folder, login, undo) if secure else None:
            config["http"]["tls"], config["auth"] = issuer.tls, {"token": issuer.settings}
        (folder / "config.yml").write_text(json.dumps(config))
        server = subprocess.Popen(command, stdout=output, stderr=output, process_group=group)

        def address():
            assert server.poll() is None, log.read_text()
            return re.search(r'listening on (127\.0\.0\.1:\d+)[",]', log.read_text())

        try:
            yield Registry(eventually(address, interval=0.02)[1], login, folder, issuer)
        finally:
            server.kill()
            server.wait(_TIMEOUT)


class _Issuer(ThreadingHTTPServer):
    """The token server that a registry leaves to its operator."""

    def __init__(self, folder, login, undo):
        super().__init__(("127.0.0.1", 0), _TokenRequest)
        undo.enter_context(self)
        self.login, self.authority = login, (ca := make_certificate(folder, "ca"))[0]
        certificate, key = make_certificate(folder, "registry", issuer=ca)
        self.tls = {"certificate": str(certificate), "key": str(key)}
        (context := ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)).load_cert_chain(certificate, key)
        self.socket = context.wrap_socket(self.socket, server_side=True)

        self._key, self._signer = folder / "signer.key", folder / "signer.crt"
        make = "openssl req -x509 -newkey rsa:2048 -nodes -subj /CN=signer"
        _run([*make.split(), "-keyout", self._key, "-out", self._signer])
        self.settings = {
            "realm": f"https://127.0.0.1:{self.server_port}/token",
            "service": "tests",
            "issuer": "tests",
            "rootcertbundle": str(self._signer),
        }
        threading.Thread(target=self.serve_forever, args=(0.02,), daemon=True).start()
        undo.callback(self.shutdown)

    def token(self, scopes):
        def encoded(content):
            return base64.urlsafe_b64encode(content).rstrip(b"=")

        signer = base64.b64encode(ssl.PEM_cert_to_DER_cert(self._signer.read_text())).decode()
        access = [
            {"type": kind, "name": name, "actions": actions.split(",")}
            for kind, name, actions in (scope.split(":") for scope in scopes)
        ]
        header = {"typ": "JWT", "alg": "RS256", "x5c": [signer]}
        claims = {"iss": "tests", "aud": "tests", "exp": int(time.time()) + 300, "access": access}
        text = b".".join(encoded(json.dumps(part).encode()) for part in (header, claims))
        signature = _run(["openssl", "dgst", "-sha256", "-sign", self._key], text)
        return (text + b"." + encoded(signature)).decode()


class _TokenRequest(BaseHTTPRequestHandler):
    def do_GET(self):
        given, asked = self.headers["Authorization"], parse_qs(urlsplit(self.path).query)
        scopes = [s for s in asked.get("scope", ()) if given or s.startswith("repository:public/")]
        is_wrong = given and given != f"Basic {_basic(self.server.login)}"
        self.send_response(401 if is_wrong else 200)
        self.end_headers()
        if not is_wrong:
            self.wfile.write(json.dumps({"token": self.server.token(scopes)}).encode())

    def log_message(self, *_):
        """The registry's log says enough."""


def _run(command, given=b""):
    done = subprocess.run(command, input=given, check=True, capture_output=True, timeout=_TIMEOUT)
    return done.stdout


def _basic(login):
    return base64.b64encode(":".join(login).encode()).decode()


def _push(api, image, version):
    if isinstance(image, Index):
        for each in image.images:
            _push(api, each, each.digest)
    else:
        for digest, blob in image.blobs.items():
            if api.head(f"blobs/{digest}").is_error:
                upload = api.post("blobs/uploads/").raise_for_status().headers["Location"]
                api.put(f"{upload}&digest={digest}", content=blob).raise_for_status()
    headers = {"Content-Type": image.media_type}
    reply = api.put(f"manifests/{version}", content=image.manifest, headers=headers)
    assert reply.is_success, reply.text


@dataclass
class _Fault:
    kind: int | str
    path: str
    times: float
    every: int
    seen: int = 0


class Proxy(ThreadingHTTPServer):
    """Pull through `host`, which serves all that the registry does."""

    request_queue_size = 256

    def __init__(self, registry):
        super().__init__(("127.0.0.1", 0), _Relay)
        self.registry = registry
        self.host = f"127.0.0.1:{self.server_port}"
        self.requests = []  # every path asked for
        self.blob_fetches = Counter()  # by digest, those that no fault spoilt
        self.blob_bytes = 0  # sent, of whole blobs and of ranges
        self.authorizations = set()  # every such header that came
        self.ignores_ranges = False
        self.storage = None  # another proxy, to which it redirects requests for blobs
        self.token_login = None  # with one it serves only the bearers of `tokens`, which it issues
        self.tokens = set()
        self.injected = 0
        self.stopping = threading.Event()
        self._faults = []
        self._lock = threading.Lock()

    def inject(self, kind, *, path="/blobs/", times=float("inf"), every=1):
        """Spoil each `every`th request whose path contains `path`, at most `times` times.

        `kind` is an HTTP status, or what happens halfway through the body: "cut", "stall" or
        "corrupt".
        """
        with self._lock:
            self._faults.append(_Fault(kind, path, times, every))

    def heal(self):
        with self._lock:
            self._faults.clear()

    def fault_for(self, path):
        with self._lock:
            self.requests.append(path)
            for fault in self._faults:
                if fault.path in path and fault.times > 0:
                    fault.seen += 1
                    if fault.seen % fault.every == 0:
                        fault.times -= 1
                        self.injected += 1
                        return fault.kind
        return None

    def count_bytes(self, count):
        with self._lock:
            self.blob_bytes += count

    def count_fetch(self, digest):
        with self._lock:
            self.blob_fetches[digest] += 1


class _Relay(BaseHTTPRequestHandler):
    timeout = _TIMEOUT

    def handle(self):
        with suppress(ConnectionError):
            # Clients try TLS first, and its greeting need not hold the newline that we would await.
            if self.connection.recv(1, socket.MSG_PEEK) == b"\x16":
                self.connection.recv(_PIECE)
                self.connection.sendall(b"HTTP/1.0 400 Bad Request\r\n\r\n")
            else:
                super().handle()

    def do_GET(self):
        fault = self.server.fault_for(self.path)
        if isinstance(fault, int):
            return self._answer(fault, {"Retry-After": "0"})
        proxy, given = self.server, self.headers["Authorization"]
        proxy.authorizations.update(filter(None, [given]))
        if proxy.token_login and self.path.startswith("/token?"):
            return self._issue_token(given)
        if proxy.token_login and str(given).removeprefix("Bearer ") not in proxy.tokens:
            challenge = f'Bearer realm="http://{proxy.host}/token",service="tests"'
            return self._answer(401, {"WWW-Authenticate": challenge})
        if proxy.storage and "/blobs/" in self.path:
            return self._answer(307, {"Location": f"http://{proxy.storage.host}{self.path}"})
        if proxy.ignores_ranges:
            del self.headers["Range"]
        upstream = http.client.HTTPConnection(self.server.registry.host, timeout=_TIMEOUT)
        with closing(upstream):
            upstream.putrequest("GET", self.path, skip_host=True, skip_accept_encoding=True)
            for header in self.headers.items():
                upstream.putheader(*header)
            upstream.endheaders()
            return self._relay(upstream.getresponse(), fault)

    def _issue_token(self, given):
        if given != f"Basic {_basic(self.server.token_login)}":
            return self._answer(401, {})
        self.server.tokens.add(token := secrets.token_hex())
        return self._answer(200, {}, json.dumps({"token": token}).encode())

    def _answer(self, status, headers, body=b""):
        self.send_response(status)
        for header in (headers | {"Content-Length": str(len(body))}).items():
            self.send_header(*header)
        self.end_headers()
        self.wfile.write(body)

    def _relay(self, reply, fault):
        if reply.status == 200 and "/blobs/" in self.path and not fault:
            self.server.count_fetch(self.path.rpartition("/")[2])
        self.send_response_only(reply.status)
        for name, value in reply.getheaders():
            if name.lower() not in ("connection", "transfer-encoding"):
                self.send_header(name, value)
        self.end_headers()
        if fault:
            self.wfile.write(reply.read(reply.length // 2))
            if fault == "stall":
                self.server.stopping.wait(_TIMEOUT)
            if fault != "corrupt":
                return
            self.wfile.write(bytes([reply.read(1)[0] ^ 1]))
        while piece := reply.read(_PIECE):
            self.server.count_bytes(len(piece) if "/blobs/" in self.path else 0)
            self.wfile.write(piece)

    def log_message(self, *_):
        """`Proxy.requests` is the log."""


@contextmanager
def proxy_to(registry):
    with Proxy(registry) as proxy:
        serving = threading.Thread(target=proxy.serve_forever, args=(0.02,), daemon=True)
        serving.start()
        try:
            yield proxy
        finally:
            proxy.stopping.set()
            proxy.shutdown()
            serving.join(_TIMEOUT)
