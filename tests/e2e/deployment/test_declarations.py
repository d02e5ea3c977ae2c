"""What can be checked of the image, the compose file, its secrets and the units without a node."""

import json
import re
import shutil
import ssl
import subprocess
import sys
import tomllib
from contextlib import ExitStack, suppress

import pytest
import yaml

from tests.rigs.compose import Compose, compose_config, reply_to_plain_text
from tests.rigs.embedded import AENV
from tests.rigs.paths import CHECKOUT


def new_secrets(folder, *arguments):
    command = [CHECKOUT / "deploy/new-secrets.sh", *arguments]
    return subprocess.run(command, cwd=folder, capture_output=True, text=True, timeout=60)


def files_in(folder):
    return {file.name: file.read_text() for file in folder.rglob("*") if file.is_file()}


def is_trusted(tls, name):
    """Whether a client as strict as Python 3.13's would take the server for `name`."""
    client = ssl.create_default_context(cafile=tls / "ca.crt")
    client.verify_flags |= ssl.VERIFY_X509_STRICT
    server = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    server.load_cert_chain(tls / "server.crt", tls / "server.key")
    up, down = ssl.MemoryBIO(), ssl.MemoryBIO()
    calling = client.wrap_bio(down, up, server_hostname=name)
    for side in calling, server.wrap_bio(up, down, server_side=True):
        with suppress(ssl.SSLWantReadError):
            side.do_handshake()
    try:
        calling.do_handshake()
    except ssl.SSLCertVerificationError:
        return False
    return True


def test_the_certificate_is_for_the_address_and_the_names(tmp_path):
    names = "gateway.test", "*.sandbox.test", "10.0.0.12"
    assert new_secrets(tmp_path, "10.0.0.11", *names).returncode == 0
    for name in "10.0.0.11", "10.0.0.12", "gateway.test", "8080-id.sandbox.test":
        assert is_trusted(tmp_path / "tls", name)
    for name in "10.0.0.13", "aenv", "sandbox.test":
        assert not is_trusted(tmp_path / "tls", name)
    assert set(files_in(tmp_path)) == {".env", "ca.crt", "ca.key", "server.crt", "server.key"}
    for private in ".env", "tls", "tls/ca.key":
        assert (tmp_path / private).stat().st_mode & 0o077 == 0


def test_a_new_address_keeps_the_passwords_and_the_ca(tmp_path):
    new_secrets(tmp_path)
    passwords = (tmp_path / ".env").read_text()
    (tmp_path / ".env").write_text(passwords.strip())  # as some editors leave it
    new_secrets(tmp_path, "10.0.0.11")
    before = files_in(tmp_path)
    assert new_secrets(tmp_path, "10.0.0.12").returncode == 0
    after = files_in(tmp_path)
    assert after[".env"] == passwords + "ADDRESS=10.0.0.12\n"
    assert (after["ca.crt"], after["ca.key"]) == (before["ca.crt"], before["ca.key"])
    assert is_trusted(tmp_path / "tls", "10.0.0.12")

    (tmp_path / "tls/ca.key").unlink()  # as on a further host
    assert "first host" in new_secrets(tmp_path, "10.0.0.13").stderr
    assert files_in(tmp_path).items() < after.items()


@pytest.mark.parametrize(
    "arguments",
    [
        *([address] for address in ("", "--help", "host.test", "0.0.0.0", "10.0.0.256", "::1")),
        *(["10.0.0.11", name] for name in ("", "*", "a.*.test", "a,DNS:b", "a\nb", "10.0.0")),
    ],
    ids=repr,
)
def test_a_bad_address_or_name_writes_nothing(arguments, tmp_path):
    refused = new_secrets(tmp_path, *arguments)
    assert refused.returncode == 1 and "address" in refused.stderr
    assert not [*tmp_path.iterdir()]


def test_with_an_address_no_url_is_plain_and_only_servers_have_a_key(tmp_path):
    new_secrets(tmp_path, "10.0.0.11")
    services = json.loads(compose_config(tmp_path / ".env").stdout)["services"]
    assert set(re.findall(r"(\w+)://", json.dumps(services))) == {"rediss", "https"}
    keys = {name: re.findall(r"tls/(\w+)\.key", str(each)) for name, each in services.items()}
    servers = {name: ["server"] for name in ("redis", "s3", "gateway", "flower")}
    assert keys == servers | {"worker": [], "runner": []}


def test_with_an_address_the_servers_speak_only_tls(tmp_path):
    servers = "redis", "s3", "gateway", "flower"
    with ExitStack() as undo:
        compose = Compose(tmp_path, undo, "127.0.0.1")
        compose.up(*servers)  # their health checks verify the certificate
        for name in servers:
            port = int(compose.ports[f"{name.upper()}_PORT"])
            assert reply_to_plain_text("127.0.0.1", port) == b""


def test_compose_has_no_default_for_a_secret(tmp_path):
    subprocess.run([CHECKOUT / "deploy/new-secrets.sh"], cwd=tmp_path, check=True)
    lines = (env_file := tmp_path / ".env").read_text().splitlines()
    assert env_file.stat().st_mode & 0o777 == 0o600
    assert len({line[-40:] for line in lines}) == 4
    assert subprocess.run([CHECKOUT / "deploy/new-secrets.sh"], cwd=tmp_path).returncode
    assert env_file.read_text().splitlines() == lines
    assert compose_config(env_file).returncode == 0
    for line in lines:
        env_file.write_text("\n".join(other for other in lines if other != line))
        refused = compose_config(env_file)
        assert refused.returncode and line.partition("=")[0] in refused.stderr


def test_the_image_has_what_a_node_needs():
    dockerfile = (CHECKOUT / "Dockerfile").read_text()
    services = yaml.safe_load((CHECKOUT / "docker-compose.yml").read_text())["services"].values()
    targets = {service["build"]["target"] for service in services if "build" in service}
    assert targets == set(re.findall(r"^FROM \S+ AS (\S+)", dockerfile, re.M))

    wheel = tomllib.loads((CHECKOUT / "pyproject.toml").read_text())["tool"]["hatch"]["build"]
    folders = {package.split("/")[0] for package in wheel["targets"]["wheel"]["packages"]}
    assert folders == set(re.findall(r"^COPY (\w+) \1$", dockerfile, re.M))

    script = (CHECKOUT / "scripts/host-packages.sh").read_text()
    packages, optional = (
        re.search(rf" {x}=\(([^)]*)", script)[1] for x in ("packages", "optional")
    )
    lacking = set(f"{packages} {optional}".split()) - set(dockerfile.split())
    assert lacking == {"git", "redis-tools", '"$debian_qemu"'}  # it has the last two by other names


@pytest.mark.parametrize("part", ["worker", "runner", "gateway", "flower"])
def test_systemd_accepts_the_unit(part, tmp_path):
    if not shutil.which("systemd-analyze"):
        pytest.skip("systemd is not installed")
    text = (CHECKOUT / f"deploy/systemd/aenv-{part}.service").read_text()
    assert f"ExecStart=/opt/aenv/bin/aenv {part}\n" in text
    (unit := tmp_path / f"aenv-{part}.service").write_text(text.replace("/opt/aenv", sys.prefix))
    if part in ("gateway", "flower"):
        shutil.copytree(CHECKOUT / f"deploy/systemd/{unit.name}.d", f"{unit}.d")
    command = ["systemd-analyze", "verify", "--recursive-errors=no", unit]
    done = subprocess.run(command, capture_output=True, text=True, timeout=60)
    assert (done.returncode, done.stderr) == (0, "")


@pytest.mark.parametrize("login", [{}, {"FLOWER_BASIC_AUTH": "aenv:"}], ids=["none", "empty"])
def test_flower_does_not_start_without_a_login(login, tmp_path):
    environment = {
        "AENV_REDIS_URL": "redis://:unused@127.0.0.1:1",
        "AENV_HOME": str(tmp_path),
        **login,
    }
    done = subprocess.run(
        [AENV, "flower"], env=environment, capture_output=True, text=True, timeout=120
    )
    assert done.returncode == 1 and "set FLOWER_BASIC_AUTH" in done.stderr
