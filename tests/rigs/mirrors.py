"""How a container's apt, pip and conda reach the same mirrors as this host's."""

import os
import socket
import socketserver
import ssl
import subprocess
import sys
import threading
from contextlib import contextmanager, suppress
from pathlib import Path
from urllib.parse import urlsplit
from urllib.request import getproxies

from tests.rigs import oci

CA_BUNDLE = "/etc/mirrors.crt"
_PORT = 3128
_SILENCE_SECONDS = 300


def settings_layer(proxy_host=None):
    """With `proxy_host`, those three programs, and no others, go through its `running_proxy`."""
    apt = subprocess.check_output(["apt-config", "dump", "--no-empty", "Acquire"], text=True)
    apt += f'Acquire::https::CaInfo "{CA_BUNDLE}";\n'
    pip, conda = f"[global]\ncert = {CA_BUNDLE}\n", f"ssl_verify: {CA_BUNDLE}\n"
    asking = [sys.executable, "-m", "pip", "config", "get", "global.index-url"]
    configured = subprocess.run(asking, capture_output=True, text=True, timeout=60).stdout.strip()
    if index := os.environ.get("PIP_INDEX_URL", configured):
        pip += f"index-url = {index}\n"
    if proxy_host:
        url = f"http://{proxy_host}:{_PORT}"
        apt += f'Acquire::http::Proxy "{url}";\nAcquire::https::Proxy "{url}";\n'
        pip += f"proxy = {url}\n"
        conda += f"proxy_servers: {{http: '{url}', https: '{url}'}}\n"
    trusted = Path(ssl.get_default_verify_paths().cafile or "/etc/ssl/certs/ca-certificates.crt")
    return oci.layer(
        oci.file("etc/apt/apt.conf.d/80mirrors", apt),
        oci.file("etc/pip.conf", pip),
        oci.folder("etc/conda"),
        oci.file("etc/conda/.condarc", conda),
        oci.file(CA_BUNDLE.lstrip("/"), trusted.read_bytes()),
    )


@contextmanager
def running_proxy(host, outside):
    """It listens in this thread's network namespace, and connects from the `Namespace` outside."""
    with _Proxy((host, _PORT), _Relay) as proxy:
        proxy.outside = outside
        threading.Thread(target=proxy.serve_forever, daemon=True).start()
        try:
            yield
        finally:
            proxy.shutdown()


class _Proxy(socketserver.ThreadingTCPServer):
    daemon_threads = True
    request_queue_size = 128


class _Relay(socketserver.StreamRequestHandler):
    rbufsize, timeout = 0, _SILENCE_SECONDS

    def handle(self):
        head = [self.rfile.readline(8192)]
        while head[-1].strip():
            head.append(self.rfile.readline(8192))
        method, target, _ = head[0].decode().split()
        is_tunnel = method == "CONNECT"
        hosts_own = getproxies().get("https" if is_tunnel else "http")
        to = urlsplit(hosts_own or (f"//{target}" if is_tunnel else target))
        with self.server.outside.entered():
            upstream = socket.create_connection((to.hostname, to.port or 80), _SILENCE_SECONDS)
        with upstream:
            if is_tunnel and not hosts_own:
                self.request.sendall(b"HTTP/1.1 200 OK\r\n\r\n")
            else:
                upstream.sendall(b"".join(head))
            threading.Thread(target=_pump, args=(self.request, upstream), daemon=True).start()
            _pump(upstream, self.request)


def _pump(source, target):
    with suppress(OSError):
        while piece := source.recv(1 << 20):
            target.sendall(piece)
    with suppress(OSError):
        target.shutdown(socket.SHUT_WR)
