from contextlib import ExitStack

import pytest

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
