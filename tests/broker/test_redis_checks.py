"""What is found wrong with a real Redis, and a real Valkey."""

import time
from contextlib import ExitStack

import pytest

from aenv_broker.errors import BrokerUnavailable, SetupError
from aenv_broker.redis_checks import ACL, COMMANDS, examine_redis, require_version
from aenv_workers.system.sockets import claim_port
from tests.rigs.paths import CHECKOUT
from tests.rigs.redis_server import PASSWORD, RedisServer
from tests.rigs.sentinels import SecureRedis


@pytest.fixture(params=["Redis", "Valkey"])
def start(request, tmp_path):
    with ExitStack() as undo:
        valkey = request.param == "Valkey"
        yield lambda **options: RedisServer(tmp_path, undo, valkey=valkey, **options)


def faults(url):
    return [f"{each.level}: {each.detail}" for each in examine_redis(url) if each.level != "ok"]


def only_fault(url):
    (fault,) = faults(url)
    return fault


def test_the_documented_rights_pass_and_nothing_is_written(start):
    server = start()
    found = examine_redis(server.url_with_documented_rights())
    assert {each.subject: each.level for each in found} == dict.fromkeys(
        ("Redis", "Redis rights", "clock"), "ok"
    )
    assert (server.ask("ACL", "LOG"), server.ask("INFO")["rdb_changes_since_last_save"]) == ([], 0)
    assert f">PASSWORD {ACL}\n" in (CHECKOUT / "docs/redis.md").read_text()


def test_each_missing_right_is_named(start):
    server = start()
    for name in {name for name, *_ in COMMANDS} | {"EXEC", "WATCH", "MULTI", "DISCARD"}:
        fault = only_fault(server.url_with_documented_rights(f"-{name}"))
        assert fault.startswith(f"problem: Redis refuses {name} (") and ACL in fault
    assert "refuses GET (" in only_fault(server.url_with_documented_rights("resetkeys", "~aenv:*"))
    few_channels = server.url_with_documented_rights("resetchannels", "&aenv:*")
    assert "refuses PSUBSCRIBE (" in only_fault(few_channels)
    assert server.ask("INFO")["rdb_changes_since_last_save"] == 0


def test_eviction_is_found_without_config(start):
    server = start(maxmemory_policy="volatile-lru")
    url = server.url_with_documented_rights()
    assert only_fault(url).startswith("warning: at its maxmemory Redis would evict")
    server.ask("CONFIG", "SET", "maxmemory", "1gb")
    assert only_fault(url).startswith("problem: at its maxmemory Redis would evict")
    assert only_fault(server.url_with_documented_rights("-info")).startswith("warning: its version")


def test_a_wrong_login_or_database_is_lasting_and_an_outage_is_not(start):
    server = start()
    fault = only_fault(server.url.replace(PASSWORD, "a-wrong-one"))
    assert "correct the user name and password" in fault and "a-wrong-one" not in fault
    assert "name a database" in only_fault(server.url.replace("/0", "/99"))
    server.ask("CONFIG", "SET", "maxmemory", "1")
    assert not faults(server.url)  # it is full, for now
    with server.down(keep_data=False), pytest.raises(BrokerUnavailable):
        examine_redis(server.url)


def test_a_cluster_is_refused(start):
    with ExitStack() as undo:
        server = start(cluster_enabled="yes", cluster_port=str(claim_port(0, undo)))
        assert only_fault(server.url).startswith("problem: Redis is a cluster")


def test_a_replica_is_named_but_may_pass(start):
    with ExitStack() as undo:
        (server := start()).ask("REPLICAOF", "127.0.0.1", claim_port(0, undo))
        assert only_fault(server.url).startswith("warning: it is a replica")


def test_an_untrusted_certificate_is_lasting(tmp_path):
    with ExitStack() as undo:
        port = SecureRedis(tmp_path, undo).start_server()
        assert "name its CA in ssl_ca_certs" in only_fault(f"rediss://:any@127.0.0.1:{port}")


@pytest.mark.parametrize(
    ("seconds", "start_of_fault"),
    [
        (100.3, "problem: this host's clock is 100 s ahead"),
        (-10.3, "warning: this host's clock is"),
    ],
)
def test_a_clock_that_is_off_is_found(server, monkeypatch, seconds, start_of_fault):
    monkeypatch.setattr(time, "time", lambda real=time.time: real() + seconds)
    assert only_fault(server.url).startswith(start_of_fault)


def test_the_oldest_version_is_6_2():
    for version in ("6.2.0", "7.0.15", "10.0.1"):
        require_version(version)
    with pytest.raises(SetupError, match=r"Redis 6\.0\.16 is too old: install Redis 6\.2"):
        require_version("6.0.16")
