"""Ranges from a registry that must prove who it is."""

import ssl
import subprocess
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from aenv_broker.errors import ImageDenied, RegistryUnavailable
from aenv_workers.store.registries.endpoints import Endpoint
from aenv_workers.store.registries.ranges import Ranges, new_client


class Answers(BaseHTTPRequestHandler):
    def do_GET(self):
        plain = f"http://127.0.0.1:{self.server.server_port}/"
        status, name, value = {
            "sound": (206, "Content-Range", "bytes 2-4/9"),
            "shifted": (206, "Content-Range", "bytes 3-5/9"),
            "moved": (307, "Location", plain),
            "guarded": (401, "WWW-Authenticate", f'Bearer realm="{plain}"'),
        }[self.path.rpartition("/")[2]]
        self.send_response(status)
        self.send_header(name, value)
        self.end_headers()
        self.wfile.write(b"abc")


def test_only_trusted_tls_is_used(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    key, certificate = tmp_path / "key", tmp_path / "ca.crt"
    ask = "openssl req -x509 -newkey ed25519 -noenc -subj /CN=t -addext subjectAltName=IP:127.0.0.1"
    subprocess.run([*ask.split(), "-keyout", key, "-out", certificate], check=True, timeout=60)
    (tls := ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)).load_cert_chain(certificate, key)

    def fetch(name):
        with new_client(endpoint) as client:
            return Ranges(endpoint, client, None).fetch(name, range(2, 5))

    with ThreadingHTTPServer(("127.0.0.1", 0), Answers) as server:
        server.socket = tls.wrap_socket(server.socket, server_side=True)
        endpoint = Endpoint(f"127.0.0.1:{server.server_port}", "app", verifies_tls=True)
        threading.Thread(target=server.serve_forever, args=(0.02,), daemon=True).start()
        try:
            with pytest.raises(RegistryUnavailable, match="CERTIFICATE_VERIFY_FAILED"):
                fetch("sound")
            (trusted := tmp_path / ".config/containers/certs.d" / endpoint.host).mkdir(parents=True)
            certificate.rename(trusted / "ca.crt")
            assert fetch("sound") == b"abc"
            with pytest.raises(RegistryUnavailable, match="another range"):
                fetch("shifted")
            for name in ("moved", "guarded"):
                with pytest.raises(ImageDenied, match="without TLS"):
                    fetch(name)
        finally:
            server.shutdown()
