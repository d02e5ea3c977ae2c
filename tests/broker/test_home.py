import pwd
from pathlib import Path

import pytest

from aenv_broker.errors import ConfigError
from aenv_broker.home import Home, cache_from_environment
from aenv_workers.store.registries.credentials import credential_for
from aenv_workers.store.registries.endpoints import Endpoint
from aenv_workers.store.registries.ranges import new_client


def test_a_service_needs_neither_home_nor_an_account(tmp_path, monkeypatch):
    for variable in ("HOME", "AENV_CACHE", "XDG_CACHE_HOME", "XDG_CONFIG_HOME", "DOCKER_CONFIG"):
        monkeypatch.delenv(variable, raising=False)
    monkeypatch.setattr(pwd, "getpwuid", {}.__getitem__)
    monkeypatch.setenv("AENV_HOME", str(tmp_path))
    assert Home.from_environment().path == tmp_path
    assert cache_from_environment() == Path("/.cache/aenv")
    with new_client(endpoint := Endpoint("127.0.0.1:1", "app", verifies_tls=True)):
        assert credential_for(endpoint, None) is None

    monkeypatch.setenv("AENV_HOME", "~/aenv")
    with pytest.raises(ConfigError, match="AENV_HOME cannot be used"):
        Home.from_environment()
