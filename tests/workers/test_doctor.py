"""What `aenv doctor` says of Redis, S3 and the tools."""

import json
import sys

import pytest

from aenv_broker.redis_address import RedisAddress
from aenv_broker.settings import S3Settings
from aenv_workers import doctor
from aenv_workers.builds.oci.skopeo import why_skopeo_falls_short
from tests.rigs.embedded import Embedded


def levels(findings):
    return [each.level for each in findings]


@pytest.fixture
def install(tmp_path, monkeypatch):
    def install(name, says):
        (program := tmp_path / name).write_text(f"#!/bin/sh\necho '{says}'\n")
        program.chmod(0o755)
        monkeypatch.setattr(sys, "prefix", str(tmp_path))  # or set-up's own would come first

    monkeypatch.setenv("PATH", str(tmp_path), prepend=":")
    return install


def test_tools_that_are_too_old_are_named(install):
    assert (levels(doctor.redis_findings(None)), why_skopeo_falls_short()) == (["ok"], None)
    install("redis-server", "Redis server v=6.0.16 sha=00000000:0 malloc=jemalloc-5.2.1 bits=64")
    install("skopeo", "skopeo version 1.4.1")
    (found,) = doctor.redis_findings(None)
    assert found.level == "problem" and "install Redis 6.2 or later" in found.detail
    assert "install 1.5.1 or later" in why_skopeo_falls_short()


def test_a_bucket_is_tried_and_a_misspelt_one_is_not_created(s3):
    settings = s3.new_bucket()
    assert levels(doctor.s3_findings(S3Settings(**settings))) == ["ok"]
    (found,) = doctor.s3_findings(S3Settings(**settings | {"bucket": "misspelt"}))
    assert found.level == "problem" and "or create that bucket" in found.detail
    assert "misspelt" not in str(s3.client().list_buckets()["Buckets"])


def test_a_host_with_no_compiler_still_gets_a_report(tmp_path):
    bare = {"PATH": "", "AENV_CACHE": str(tmp_path / "cache"), "AENV_NODE_EMULATE": "true"}
    done = Embedded(tmp_path / "home").aenv("doctor", "--json", env=bare)
    found = {each["subject"]: each["detail"] for each in json.loads(done.stdout)["findings"]}
    assert done.returncode == 1 and "aenv guest import" in found["the node's C code"]
    assert {"driver", "Redis"} < found.keys()


def test_a_malformed_url_is_a_finding():
    assert levels(doctor.redis_findings("redis://127.0.0.1")) == ["problem"]


@pytest.mark.parametrize(
    ("host", "is_near"),
    [("127.0.0.1", True), ("[::1]", True), ("localhost", True), ("db.example", False)],
)
def test_plain_text_beyond_loopback_is_warned_of(host, is_near):
    for tls, expected in (("s", []), ("", [] if is_near else ["warning"])):
        assert levels(doctor.plain_s3(f"http{tls}://{host}:9000")) == expected
        assert levels(doctor.plain_redis(RedisAddress.parse(f"redis{tls}://:x@{host}"))) == expected
