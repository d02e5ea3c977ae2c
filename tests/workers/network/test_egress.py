"""Policies and settings as a user writes them."""

import pytest

from aenv_broker.egress import MAX_ENTRIES, Egress, as_egress
from aenv_broker.errors import InvalidRequest
from aenv_broker.settings import NetworkSettings
from aenv_tasks.catalog import SetEgressRequest


def test_entries_are_normalised():
    egress = Egress(
        allow=["ExAmple.org.", "example.org", "*.Example.COM", "10.1.2.3/32", "10.0.0.0/8"]
    )
    assert egress.allow == ("example.org", "*.example.com", "10.1.2.3", "10.0.0.0/8")
    assert Egress.from_json(egress.model_dump_json()) == egress


@pytest.mark.parametrize(
    "entry",
    [
        *("", "*", "*.", "a.*.com", "*a.com", "a..com", "a.com\n", "a" * 64, "a." * 127 + "com"),
        *("https://a.com", "a.com:443", "a.com/path", "::/0", "bücher.de", "a.1", 7),
        *("10.0.0.1/8", "10.0.0.0/33", "300.0.0.1", "10.1", "010.0.0.1", "1.1.1.1 } accept"),
    ],
)
def test_a_bad_entry_is_a_typed_error_that_says_where(entry):
    with pytest.raises(InvalidRequest, match=r"deny\.1"):
        Egress(deny=["a.com", entry])


@pytest.mark.parametrize(
    "fields",
    [
        {"allow": "a.com"},
        {"allow": [f"n{n}.com" for n in range(MAX_ENTRIES + 1)]},
        {"default": "ajar"},
        {"alow": []},
    ],
)
def test_a_bad_policy_is_a_typed_error_alone_or_in_a_request(fields):
    with pytest.raises(InvalidRequest, match=next(iter(fields))):
        Egress(**fields)
    with pytest.raises(InvalidRequest, match=next(iter(fields))):
        SetEgressRequest.checked(sandbox="sb-1", egress=fields)


def test_what_neither_list_mentions():
    assert Egress().otherwise_open
    assert Egress(deny=["a.com"]).otherwise_open
    assert Egress(allow=["a.b.com"], deny=["*.b.com"]).otherwise_open
    assert not as_egress("closed").otherwise_open
    assert not Egress(allow=["a.com"]).otherwise_open
    assert not Egress(deny=["0.0.0.0/1", "128.0.0.0/1"]).otherwise_open


@pytest.mark.parametrize(
    "fields",
    [
        {"address_range": "192.31.196.0/24"},
        {"address_range": "10.0.0.0/31"},
        {"nameservers": ["dns.test"]},
        {"nameservers": ["10.0.0.1:0"]},
    ],
)
def test_a_bad_setting_is_named(fields):
    with pytest.raises(InvalidRequest, match=next(iter(fields))):
        NetworkSettings.checked(**fields)


def test_a_nameserver_may_have_a_port():
    given = ["10.0.0.1", "10.0.0.1:54", "fd00::1", "[fd00::1]:54"]
    expected = [("10.0.0.1", 53), ("10.0.0.1", 54), ("fd00::1", 53), ("fd00::1", 54)]
    assert list(map(NetworkSettings.split_nameserver, given)) == expected
