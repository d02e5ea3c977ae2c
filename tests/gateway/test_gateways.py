"""Gateways that run alone: their keys, and losing one of them or Redis."""

import json
import shlex
import subprocess
import sys
from contextlib import ExitStack
from pathlib import Path

import httpx
import pytest
import redis
from e2b import Sandbox

from tests.rigs.embedded import Embedded
from tests.rigs.gateways import running_gateway, sdk_environment
from tests.rigs.redis_server import RedisServer
from tests.rigs.waiting import eventually


@pytest.fixture
def server(tmp_path):
    with ExitStack() as undo:
        yield RedisServer(tmp_path, undo)


@pytest.fixture
def host(tmp_path, server):
    """A machine that has the fleet's Redis URL, and no stack."""
    host = Embedded(tmp_path / "home")
    host.env["AENV_REDIS_URL"] = server.url
    return host


def status(gateway, key, path="/v1/nodes"):
    headers = {"X-API-Key": key}
    return httpx.get(gateway.url + path, headers=headers, trust_env=False, timeout=60).status_code


def test_env_prints_what_the_sdk_needs(stack, e2b_environment):
    words = shlex.split(stack.output("env"))
    assert set(words[::2]) == {"export"}
    assert dict(word.split("=", 1) for word in words[1::2]) == e2b_environment | {
        "E2B_MAX_CONNECTIONS": "2000",
        "E2B_ENVD_RPC_CONNECTIONS": "2000",
        "E2B_HTTP_VERSION": "1.1",
    }


def test_the_sdk_works_over_http2_and_is_given_https_urls(secure_host, sandbox):
    done = subprocess.run(
        [sys.executable, Path(__file__).parent / "programs/round_trip.py", sandbox.sandbox_id],
        env=sdk_environment(secure_host) | {"E2B_HTTP_VERSION": "2"},
        capture_output=True,
        text=True,
        timeout=600,
    )
    assert done.returncode == 0, done.stderr
    assert [url.startswith(f"{secure_host.api_url}/") for url in done.stdout.split()] == [True] * 2


def test_keys_come_and_go_and_the_first_outlives_redis(host, server, tmp_path):
    with running_gateway(host, tmp_path / "gateway.log") as gateway:
        first = host.json("env")["E2B_API_KEY"]
        added = host.json("key", "create", "trainer")
        assert (status(gateway, first), status(gateway, added["key"])) == (200, 200)
        assert [key["name"] for key in host.json("key", "list")] == ["first", "trainer"]
        assert (host.home / "api.key").stat().st_mode & 0o077 == 0
        with redis.Redis.from_url(server.url, decode_responses=True) as client:
            stored = client.hvals("aenv:keys")
        assert [json.loads(record)["format"] for record in stored] == [1, 1]
        assert first not in str(stored) and added["key"] not in str(stored)

        host.output("key", "revoke", added["id"])
        assert (status(gateway, first), status(gateway, added["key"])) == (200, 401)
        host.output("key", "revoke", first)
        replacement = (host.home / "api.key").read_text().strip()
        assert (status(gateway, first), status(gateway, replacement)) == (401, 200)

        with server.down(keep_data=False):
            assert (status(gateway, "", "/health"), status(gateway, replacement)) == (503, 503)
        eventually(lambda: status(gateway, "", "/health") == 200)
        assert [status(gateway, key) for key in (first, added["key"], replacement)] == [
            401,
            401,
            200,
        ]


@pytest.mark.long
def test_a_configured_key_takes_the_place_of_a_first_one(host, tmp_path):
    key = "configured-by-the-operator"
    with running_gateway(host, tmp_path / "gateway.log", AENV_GATEWAY_API_KEY=key) as gateway:
        assert (status(gateway, key), status(gateway, key[:-1])) == (200, 401)
        assert not (host.home / "api.key").exists()
        taken = host.aenv("gateway", "--port", gateway.url.rpartition(":")[2])
    assert (taken.returncode, b"gateway.port" in taken.stderr) == (1, True)


def test_killing_one_of_two_gateways_loses_no_sandbox_or_command(stack, sandbox, tmp_path):
    elsewhere = Embedded(tmp_path / "home")
    with running_gateway(elsewhere, tmp_path / "log", AENV_REDIS_URL=stack.redis_url) as doomed:
        box = Sandbox.create(api_url=doomed.url, sandbox_url=doomed.url, request_timeout=600)
        command = box.commands.run(
            'read line; echo "got $line"', background=True, stdin=True, timeout=0
        )
        doomed.process.kill()
        doomed.process.wait()

    with Sandbox.connect(box.sandbox_id) as again:
        assert again._envd_access_token == box._envd_access_token
        reattached = again.commands.connect(command.pid, timeout=0)
        again.commands.send_stdin(command.pid, "through the other\n")
        assert reattached.wait().stdout == "got through the other\n"
