"""The gateway's certificate files, and how `aenv env` has a shell trust them."""

import re
import ssl
import subprocess
from pathlib import Path

import pytest

from aenv_broker.errors import ConfigError
from aenv_broker.home import Home
from aenv_broker.settings import GatewaySettings
from aenv_client.cli import trust
from aenv_gateway.server.tls import server_context
from tests.rigs.embedded import Embedded
from tests.rigs.gateways import Certificates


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
    # `openssl req` makes no expired one, so both of its dates are moved to 2020.
    valid = ssl.PEM_cert_to_DER_cert((folder / "gateway.crt").read_text())
    expired = re.sub(rb"(?<=\x17\x0d)\d\d(?=\d{10}Z)", b"20", valid)
    (folder / "expired.crt").write_text(ssl.DER_cert_to_PEM_cert(expired))
    Certificates.make(folder / "other")
    whole = [(folder / name).read_text() for name in ("gateway.crt", "ca.crt", "gateway.key")]
    (folder / "whole.pem").write_text("".join(whole))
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
        ("expired.crt", "gateway.key", "clients would refuse .*expired.crt: .*has expired"),
    ],
)
def test_a_bad_file_is_named(files, certificate, key, complaint):
    settings = GatewaySettings(
        tls_certificate=certificate and files / certificate, tls_key=key and files / key
    )
    with pytest.raises(ConfigError, match=complaint):
        server_context(settings)


@pytest.mark.parametrize(
    ("ca", "complaint"),
    [
        ("other/ca.crt", "clients that trust gateway.tls_ca would refuse .*gateway.crt"),
        ("empty", "gateway.tls_ca: .* is no PEM certificate"),
        ("absent", "cannot read gateway.tls_ca"),
    ],
)
def test_a_wrong_ca_is_named(files, ca, complaint):
    right = {"tls_certificate": files / "gateway.crt", "tls_key": files / "gateway.key"}
    assert server_context(GatewaySettings(**right))
    with pytest.raises(ConfigError, match=complaint):
        server_context(GatewaySettings(**right, tls_ca=files / ca))


def test_the_url_has_a_name_that_the_certificate_can_hold():
    public = {"public_url": "https://aenv.test/", "listen": "::"}
    assert GatewaySettings(**public).url() == "http://[::1]:8000"
    assert GatewaySettings(**public, tls_certificate="/a").url() == "https://aenv.test"
    assert GatewaySettings(tls_certificate="/a").url() == "https://127.0.0.1:8000"


def trusted_by(file):
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    context.load_verify_locations(file)
    return set(context.get_ca_certs(binary_form=True))


def test_env_adds_the_ca_to_what_the_shell_trusted(files, tmp_path):
    host, earlier = Embedded(tmp_path / "home"), files / "other/ca.crt"
    host.env |= {
        "AENV_GATEWAY_API_KEY": "configured-by-the-operator",
        "AENV_GATEWAY_TLS_CERTIFICATE": str(files / "gateway.crt"),
        "AENV_GATEWAY_TLS_CA": str(files / "ca.crt"),
        "SSL_CERT_FILE": str(earlier),
        "NODE_EXTRA_CA_CERTS": str(earlier),
        "E2B_MAX_CONNECTIONS": "7000",
    }
    given = host.json("env")
    assert (given["E2B_API_URL"], given["E2B_MAX_CONNECTIONS"]) == (
        "https://127.0.0.1:8000",
        "7000",
    )
    for name in ("SSL_CERT_FILE", "NODE_EXTRA_CA_CERTS"):
        assert trusted_by(given[name]) == trusted_by(earlier) | trusted_by(files / "ca.crt")
    host.env |= given
    assert host.json("env") == given


def test_the_public_cas_stay_trusted_and_a_chains_root_joins_them(files, tmp_path, monkeypatch):
    for name in ("SSL_CERT_FILE", "SSL_CERT_DIR", "NODE_EXTRA_CA_CERTS"):
        monkeypatch.delenv(name, raising=False)
    given = trust.variables(Home(tmp_path), None, files / "whole.pem")
    public = set(ssl.create_default_context().get_ca_certs(binary_form=True))
    assert len(trusted_by(given["SSL_CERT_FILE"])) > 50
    assert trusted_by(given["SSL_CERT_FILE"]) >= public | trusted_by(files / "ca.crt")
    assert Path(given["NODE_EXTRA_CA_CERTS"]).read_text() == (files / "ca.crt").read_text()
    assert "PRIVATE KEY" not in Path(given["SSL_CERT_FILE"]).read_text()

    assert trust.variables(Home(tmp_path), None, files / "gateway.crt") == {}
    for bad in ("empty", "absent", "."):
        with pytest.raises(ConfigError, match=r"gateway\.tls_ca"):
            trust.variables(Home(tmp_path), files / bad, None)
