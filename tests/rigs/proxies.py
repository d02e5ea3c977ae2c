"""Debian's HTTP proxies, on a private address, as the only way to the stand-in for the internet.

Each runs in a root of its own, where some names lead elsewhere than the node's nameserver says.
"""

import socket
import ssl
import subprocess
from contextlib import ExitStack, suppress
from functools import partial
from http.server import SimpleHTTPRequestHandler
from urllib.parse import quote

import dns.message

from aenv_workers.system.tools import tethered_process_group
from tests.rigs import debian
from tests.rigs.internet import NAMESERVER, OTHER_PRIVATE, PRIVATE, WEB, Streams, answer_to, sh
from tests.rigs.waiting import eventually

PORT, HTTPS_PORT = 3128, 443
USER, PASSWORD = "operator", "s3cret.word"
URL = f"http://{USER}:{quote(PASSWORD)}@{PRIVATE}:{PORT}"
DNS_OVER_HTTPS = "https://web.test/dns-query"

_FILES = {
    "etc/passwd": "root:x:0:0::/:/bin/sh\nproxy:x:13:13::/:/bin/sh\n",
    "etc/group": "root:x:0:\nproxy:x:13:\n",
    "etc/resolv.conf": f"nameserver {NAMESERVER}\n",
    "etc/hosts": f"""
        {WEB} web.test a.inside.example s3.inside.example deb.debian.org
        {OTHER_PRIVATE} rebound.web.test
    """,
    "etc/passwords": f"{USER}:{PASSWORD}\n",
    # Debian's rules, under which it tunnels only to port 443, with a password in place of a range.
    "etc/squid.conf": f"""
        auth_param basic program /usr/lib/squid/basic_ncsa_auth /etc/passwords
        acl known proxy_auth REQUIRED
        acl SSL_ports port 443
        acl Safe_ports port 80 443 1025-65535
        http_access deny !Safe_ports
        http_access deny CONNECT !SSL_ports
        include /etc/more.conf
        http_access allow known
        http_access deny all
        http_port {PORT}
        visible_hostname proxy
        pid_filename none
        pinger_enable off
        access_log none
        cache_log /dev/null
        max_filedescriptors 2048
    """,
    "etc/tinyproxy.conf": f"Port {PORT}\nBasicAuth {USER} {PASSWORD}\nMaxClients 1000\n",
}
_COMMANDS = {
    "squid": "/usr/sbin/squid -N -f /etc/squid.conf",
    "tinyproxy": "/usr/bin/tinyproxy -d -c /etc/tinyproxy.conf",
}
_ENTER = "mount --bind /dev/null dev/null; mount -t tmpfs tmpfs dev/shm; exec chroot ."


def unpack(root):
    packed = debian.unpacked("squid", "tinyproxy-bin").tar
    unneeded = (f"--exclude={each}" for each in ("perl*", "gconv", "*.pm", "errors/??*-*"))
    subprocess.run(["tar", "-x", *unneeded], input=packed, cwd=root, check=True, timeout=300)
    (root / "dev/shm").mkdir(parents=True)
    for name, text in (_FILES | {"dev/null": ""}).items():
        (root / name).write_text("".join(f"{line.strip()}\n" for line in text.splitlines()))
    sh(f"""
        cd {root}
        chmod 755 .
        echo {USER}:$(openssl passwd -apr1 {PASSWORD}) > etc/passwords
        openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -days 2 \
            -subj /CN=web.test -addext subjectAltName=DNS:web.test,DNS:a.inside.example \
            -addext keyUsage=digitalSignature,keyCertSign -keyout key.pem -out certificate.pem
    """)
    return root


class ProxyServer:
    """It also gives the stand-in an HTTPS server, for the files of `site` and for DNS."""

    def __init__(self, program, root, internet, undo, rules=""):
        self.certificate, self.site = root / "certificate.pem", root / "site"
        self._program, self._root, self._internet = program, root, internet
        self._running = undo.enter_context(ExitStack())
        self.site.mkdir(exist_ok=True)
        (root / "etc/more.conf").write_text(f"{rules}\n")
        tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        tls.load_cert_chain(self.certificate, root / "key.pem")
        with internet.namespace.entered():
            server = Streams(("", HTTPS_PORT), partial(_Site, directory=self.site))
            server.socket = tls.wrap_socket(server.socket, True, do_handshake_on_connect=False)
            internet.serve(undo, server)
            sh(f"""
                nft add table ip wall
                nft 'add chain ip wall c {{ type filter hook input priority 0; }}'
                nft add rule ip wall c iifname inside ct state new ip daddr != {PRIVATE} \
                    meta l4proto tcp reject with tcp reset
            """)
        self.start()

    def start(self):
        script = f"{_ENTER} {_COMMANDS[self._program]}"
        self._running.callback(eventually, lambda: not _is_listening(), 20, 0.02)
        with self._internet.namespace.entered():
            process = subprocess.Popen(
                ["unshare", "--mount", "sh", "-ec", script],
                cwd=self._root,
                stdout=subprocess.DEVNULL,
                process_group=self._running.enter_context(tethered_process_group()),
            )
        self._running.callback(process.wait, 20)
        self._running.callback(process.kill)
        eventually(_is_listening, 20, 0.02)

    def stop(self):
        self._running.close()


def _is_listening():
    with suppress(ConnectionError), socket.create_connection((PRIVATE, PORT), 20):
        return True
    return False


class _Site(SimpleHTTPRequestHandler):
    def do_POST(self):
        query = dns.message.from_wire(self.rfile.read(int(self.headers["Content-Length"])))
        self.send_response(200)
        self.send_header("Content-Length", str(len(answer := answer_to(query).to_wire())))
        self.end_headers()
        self.wfile.write(answer)

    def log_message(self, *_):
        """Nobody reads it."""
