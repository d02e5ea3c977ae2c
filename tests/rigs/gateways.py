"""Gateways on their own, started as a user would."""

import re
import ssl
import subprocess
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from tests.rigs.waiting import eventually

DOMAIN = "aenv.localhost"


@dataclass(frozen=True)
class LoneGateway:
    url: str
    process: subprocess.Popen


@dataclass(frozen=True)
class Certificates:
    ca: Path
    certificate: Path
    key: Path

    @classmethod
    def make(cls, folder):
        """A private CA, and what it issues for loopback and for guests' ports under `DOMAIN`."""
        folder.mkdir(parents=True, exist_ok=True)
        made = cls(folder / "ca.crt", folder / "gateway.crt", folder / "gateway.key")
        ask = "openssl req -x509 -nodes -days 2 -newkey ec -pkeyopt ec_paramgen_curve:P-256"
        for rest in (
            "-subj /CN=ca -addext keyUsage=critical,keyCertSign -out ca.crt -keyout ca.key",
            "-subj /CN=gateway -CA ca.crt -CAkey ca.key -addext basicConstraints=CA:false "
            f"-addext subjectAltName=IP:127.0.0.1,DNS:localhost,DNS:{DOMAIN},DNS:*.{DOMAIN} "
            "-out gateway.crt -keyout gateway.key",
        ):
            subprocess.run(f"{ask} {rest}".split(), cwd=folder, check=True, capture_output=True)
        return made

    @property
    def variables(self):
        return {
            "AENV_GATEWAY_TLS_CERTIFICATE": str(self.certificate),
            "AENV_GATEWAY_TLS_KEY": str(self.key),
            "AENV_GATEWAY_TLS_CA": str(self.ca),
        }

    def trust(self, *protocols):
        context = ssl.create_default_context(cafile=self.ca)
        if protocols:
            context.set_alpn_protocols(protocols)
        return context


@contextmanager
def running_gateway(embedded, log_file, **variables):
    """`aenv gateway` on a free port, in that `Embedded`'s home."""

    def port():
        assert process.poll() is None, log_file.read_text()
        return re.search(r"listening on 127.0.0.1 port (\d+)", log_file.read_text())

    argv = [embedded.program, "gateway", "--port", "0"]
    variables = {"AENV_GATEWAY_BASE_TEMPLATE": "base"} | variables  # the usual one takes minutes
    with log_file.open("wb") as log:
        process = subprocess.Popen(
            argv, env=embedded.env | variables, cwd=log_file.parent, stdout=log, stderr=log
        )
    scheme = "https" if "AENV_GATEWAY_TLS_CERTIFICATE" in variables else "http"
    try:
        yield LoneGateway(f"{scheme}://127.0.0.1:{eventually(port, 120)[1]}", process)
    finally:
        process.kill()
        process.wait()
