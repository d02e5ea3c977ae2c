"""Pulls from a real registry that speaks TLS and takes only tokens, as Docker Hub does."""

import asyncio
import json
import shutil

import pytest

from aenv_broker.errors import ImageDenied, RegistryUnavailable
from aenv_tasks.recipes import Login
from aenv_workers.builds.oci.pull import pull
from aenv_workers.builds.oci.reference import Reference
from aenv_workers.store.registries import endpoints
from tests.rigs.oci import FileWorkspace, Index, file, image, layer
from tests.rigs.registry import running_registry, write_auth_file

LOGIN = ("someone", "hunter2-secret")
IMAGE = image(layer(file("a", "1")), user="found", docker=True)


@pytest.fixture(scope="module")
def registry(tmp_path_factory):
    with running_registry(tmp_path_factory.mktemp("registry"), LOGIN, secure=True) as registry:
        for name in ("private/app", "public/app"):
            registry.push(name, IMAGE)
        registry.push("public/app:multi", Index((IMAGE,), docker=True))
        yield registry


@pytest.fixture
def config(registry, tmp_path, monkeypatch):
    """skopeo's folder, which trusts the registry's CA. The registry counts as a distant one."""
    monkeypatch.setattr(endpoints, "is_loopback", lambda _: False)
    for variable in ("HOME", "DOCKER_CONFIG", "XDG_CONFIG_HOME", "XDG_RUNTIME_DIR"):
        monkeypatch.setenv(variable, str(tmp_path))
    monkeypatch.delenv("REGISTRY_AUTH_FILE", raising=False)
    folder = tmp_path / ".config/containers"
    (trusted := folder / "certs.d" / registry.host).mkdir(parents=True)
    shutil.copy(registry.issuer.authority, trusted)
    return folder


@pytest.fixture
def manifests_for(registry, config, tmp_path_factory):
    def pull_afresh(name, login=None):
        before = len(registry.manifests_served())
        workspace = FileWorkspace(tmp_path_factory.mktemp("pull") / "workspace")
        pulled = asyncio.run(pull(workspace, Reference.parse(f"{registry.host}/{name}"), login))
        assert (pulled.defaults.user, len(pulled.filesystem.layers)) == ("found", 1)
        return registry.manifests_served()[before:]

    return pull_afresh


def test_a_pull_asks_for_each_manifest_once(manifests_for):
    assert manifests_for("public/app") == ["latest"]
    assert manifests_for("public/app:multi") == ["multi", IMAGE.digest]


def test_a_token_is_had_for_the_callers_login_or_the_nodes(manifests_for, registry, tmp_path):
    for login in (None, Login(user=LOGIN[0], password="wrong-secret")):
        with pytest.raises(ImageDenied) as caught:
            manifests_for("private/app", login)
        assert "secret" not in str(caught.value)
    assert manifests_for("private/app", Login(user=LOGIN[0], password=LOGIN[1])) == ["latest"]
    write_auth_file(tmp_path / "config.json", registry.host, LOGIN)
    assert manifests_for("private/app") == ["latest"]


def test_an_untrusted_certificate_is_refused(manifests_for, config):
    shutil.rmtree(config / "certs.d")
    with pytest.raises(RegistryUnavailable, match="offers no TLS that the node trusts"):
        manifests_for("public/app")


def test_where_a_policy_names_the_registry_skopeo_opens_the_image(manifests_for, registry, config):
    for scope, expected in (("other.example", []), (f"{registry.host}/other", [IMAGE.digest])):
        policy = {
            "default": [{"type": "insecureAcceptAnything"}],
            "transports": {"docker": {scope: [{"type": "reject"}]}},
        }
        (config / "policy.json").write_text(json.dumps(policy))
        assert manifests_for("public/app") == ["latest", *expected]
