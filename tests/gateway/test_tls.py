"""A gateway that serves TLS itself."""

import subprocess
from contextlib import ExitStack

import httpx
import pytest

from aenv_broker.errors import ConfigError
from aenv_broker.settings import GatewaySettings
from aenv_gateway.tls import server_context
from tests.rigs.embedded import Embedded
from tests.rigs.gateways import Certificates, running_gateway
from tests.rigs.redis_server import RedisServer


@pytest.fixture(scope="module")
def e2b_environment():
    """These tests need no stack."""


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    folder = Certificates.make(tmp_path_factory.mktemp("tls")).ca.parent
    for command in (
        "pkey -in gateway.key -aes256 -passout pass:secret -out locked.key",
        "genpkey -algorithm ed25519 -out other-kind.key",
        "req -x509 -nodes -subj /CN=weak -newkey rsa:512 -out weak.crt -keyout weak.key",
    ):
        subprocess.run(["openssl", *command.split()], cwd=folder, check=True, capture_output=True)
    (folder / "empty").touch()
    return folder


@pytest.mark.parametrize(
    ("certificate", "key", "complaint"),
    [
        ("gateway.crt", None, "must be set together"),
        (None, "gateway.key", "must be set together"),
        ("absent", "gateway.key", "cannot read gateway.tls_certificate: .*No such file.*absent"),
        ("gateway.crt", "absent", "cannot read gateway.tls_key: .*No such file.*absent"),
        ("gateway.crt", ".", "gateway.tls_key: .* is not a file"),
        ("empty", "gateway.key", "gateway.tls_certificate: .*empty is no PEM certificate"),
        ("gateway.key", "gateway.crt", "gateway.tls_certificate: .* is no PEM certificate"),
        ("gateway.crt", "gateway.crt", "gateway.tls_key: .* is no PEM private key"),
        ("gateway.crt", "ca.key", "ca.key is not for the first certificate in .*gateway.crt"),
        ("gateway.crt", "other-kind.key", "is not for the first certificate"),
        ("gateway.crt", "locked.key", "needs a passphrase"),
        ("weak.crt", "weak.key", "OpenSSL refuses .*KEY_TOO_SMALL"),
    ],
)
def test_a_bad_file_is_named(files, certificate, key, complaint):
    settings = GatewaySettings(
        tls_certificate=certificate and files / certificate, tls_key=key and files / key
    )
    with pytest.raises(ConfigError, match=complaint):
        server_context(settings)


def test_only_tls_is_served(tmp_path):
    host, certificates = Embedded(tmp_path / "home"), Certificates.make(tmp_path)
    with ExitStack() as undo:
        host.env["AENV_REDIS_URL"] = RedisServer(tmp_path, undo).url
        lone = undo.enter_context(running_gateway(host, tmp_path / "log", **certificates.variables))
        client = undo.enter_context(httpx.Client(verify=certificates.trust(), trust_env=False))
        assert client.get(f"{lone.url}/health").json() == {"status": "ok"}
        with pytest.raises(httpx.TransportError):
            client.get(f"{lone.url}/health".replace("https", "http"))
