from contextlib import ExitStack

import pytest

from tests.rigs import proxies
from tests.rigs.networked import sealed_host
from tests.rigs.slots import Node


@pytest.fixture
def internet():
    with sealed_host() as internet:
        yield internet


@pytest.fixture
def start_node(internet, tmp_path):
    with ExitStack() as undo:
        yield lambda name="node", **settings: Node(tmp_path / name, undo, **settings)


@pytest.fixture
def node(start_node):
    return start_node()


@pytest.fixture(scope="session")
def proxies_root(tmp_path_factory):
    return proxies.unpack(tmp_path_factory.mktemp("proxies"))


@pytest.fixture
def start_proxy(internet, proxies_root):
    with ExitStack() as undo:
        yield lambda name, rules="": proxies.ProxyServer(name, proxies_root, internet, undo, rules)
