"""Redis URLs, and what TLS verifies."""

from contextlib import ExitStack

import pytest

from aenv_broker.errors import BrokerUnavailable, ConfigError
from aenv_broker.redis_address import RedisAddress
from aenv_client import Fleet
from tests.rigs.sentinels import SecureRedis, make_certificate


@pytest.mark.parametrize(
    ("url", "shown", "password"),
    [
        ("redis://:pw@a", "redis://a:6379/0", "pw"),
        (" redis://me:p%2Fw@x@[::1]:7/3/\n", "redis://[::1]:7/3", "p/w@x"),
        ("rediss://:pw@a:1/0?ssl_cert_reqs=CERT_REQUIRED", "rediss://a:1/0", "pw"),
        ("redis+sentinel://:pw@a,b:7/main", "redis+sentinel://a:26379,b:7/main/0", "pw"),
        ("rediss+sentinel://:pw@a/m/2?sentinel_password=x", "rediss+sentinel://a:26379/m/2", "pw"),
    ],
)
def test_a_url_is_shown_without_its_secrets(url, shown, password):
    address = RedisAddress.parse(url)
    assert (str(address), address.password) == (shown, password)
    assert password not in repr(address)


@pytest.mark.parametrize(
    ("query", "password"),
    [("", "pw"), ("?sentinel_password=a+b", "a+b"), ("?sentinel_password=", None)],
)
def test_sentinels_have_the_same_password_unless_told(query, password):
    assert RedisAddress.parse(f"redis+sentinel://:pw@a/main{query}").sentinel_password == password


@pytest.mark.parametrize(
    ("url", "complaint"),
    [
        ("http://:hunter2@a", "must look like"),
        ("redis://:hunter2@a,b", "must look like"),
        ("redis://:hunter2@a:port", "must look like"),
        ("redis://:hunter2@a/db", "must look like"),
        ("redis://:hun/hunter2@a", "Percent-encode"),
        ("redis://:hun?hunter2@a", "Percent-encode"),
        ("redis+sentinel://:hunter2@a,b", "must look like"),
        ("redis://a", "no password"),
        ("redis://:hunter2@a?ssl_ca_certs=/etc/passwd", "does not take"),
        ("rediss://:hunter2@a?ssl_ca_cert=/etc/passwd", "does not take"),
        ("rediss://:hunter2@a?ssl_ca_certs=/no/such.crt", "absolute path of a file"),
        ("rediss://:hunter2@a?ssl_keyfile=/etc/passwd", "no ssl_certfile"),
        ("rediss://:hunter2@a?ssl_cert_reqs=none", "always verified"),
        ("rediss://:hunter2@a?ssl_check_hostname=nope", "true or false"),
    ],
)
def test_a_wrong_url_is_refused_and_not_quoted(url, complaint):
    with pytest.raises(ConfigError, match=complaint) as refusal:
        RedisAddress.parse(url)
    assert "hunter2" not in str(refusal.value)


def test_tls_verifies_the_server_and_shows_our_certificate(tmp_path):
    with ExitStack() as undo:
        secure = SecureRedis(tmp_path, undo)
        port = secure.start_server()
        stranger, _ = make_certificate(tmp_path, "stranger")
        for url in (secure.url(port), secure.url(port, "localhost", ssl_check_hostname="false")):
            with Fleet.connect(url) as fleet:
                assert fleet.nodes().get() == []
        for url, complaint in [
            (secure.url(port, ssl_ca_certs=stranger), "certificate verify failed"),
            (secure.url(port, ssl_ca_certs=None), "certificate verify failed"),
            (secure.url(port, "localhost"), "Hostname mismatch"),
            (secure.url(port, ssl_certfile=None, ssl_keyfile=None), "Redis is unavailable"),
        ]:
            with pytest.raises(BrokerUnavailable, match=complaint):
                Fleet.connect(url)
