from contextlib import ExitStack

import pytest

from tests.rigs.redis_server import RedisServer


@pytest.fixture
def server(tmp_path):
    with ExitStack() as undo:
        yield RedisServer(tmp_path, undo)
