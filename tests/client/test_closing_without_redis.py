from contextlib import ExitStack

import pytest
import redis

from aenv_client import Fleet, errors
from tests.rigs.embedded import frozen
from tests.rigs.redis_server import RedisServer


@pytest.fixture
def server(tmp_path):
    with ExitStack() as undo:
        yield RedisServer(tmp_path, undo)


def test_closing_says_what_redis_could_not_take(server, caplog):
    fleet = Fleet.connect(server.url)
    with server.down(), fleet:
        creating = fleet.create()
    with pytest.raises(errors.BrokerUnavailable):
        creating.get(0)
    assert "failed as the fleet was closing: Redis is unavailable" in caplog.text


def test_closing_has_a_deadline_while_redis_hangs(server, caplog, monkeypatch):
    monkeypatch.setattr("aenv_client._transport.session.CLOSING_SECONDS", 1)
    with redis.Redis.from_url(server.url) as client:
        pid = client.info()["process_id"]
    fleet = Fleet.connect(server.url)
    with frozen(pid), fleet:
        creating = fleet.create()
    with pytest.raises(errors.IllegalState, match="closed"):
        creating.get(0)
    assert "with 1 operations unfinished" in caplog.text


def test_an_interrupt_waits_for_nothing(server, caplog):
    with pytest.raises(KeyboardInterrupt), Fleet.connect(server.url) as fleet:
        creating = fleet.create(wait=600)  # there is no node
        raise KeyboardInterrupt
    with pytest.raises(errors.IllegalState, match="closed"):
        creating.get(0)
    assert not caplog.records
