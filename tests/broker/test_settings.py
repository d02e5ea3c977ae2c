from pathlib import Path

import pytest

from aenv_broker.connection import check_redis_url
from aenv_broker.errors import ConfigError
from aenv_broker.settings import load_settings

EXAMPLE = """\
node: {max_microvms: 64, default_resources: {vcpu: 4, memory_mb: 8192},
       snapshot_cache_size_gb: 50, fork_max_count: 8, balloon_enabled: false}
storage:
  ublk: {queue_depth: 64, io_uring_enabled: true, direct_io: true}
  overlaybd: {cache_size_gb: 100, s3: {endpoint: "http://127.0.0.1:9", bucket: b, region: r}}
"""


@pytest.fixture
def load(tmp_path):
    def load(content, **environ):
        file = tmp_path / "agentenv.yaml"
        file.write_bytes(content.encode() if isinstance(content, str) else content)
        return load_settings(file, environ)

    return load


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("newline", ["\n", "\r\n"])
def test_the_documented_keys_are_read_however_the_file_was_saved(load, encoding, newline):
    settings = load(f"# réglages\n\n{EXAMPLE}".replace("\n", newline).encode(encoding))
    assert (settings.node.default_resources.vcpu, settings.node.fork_max_count) == (4, 8)
    assert settings.node.balloon_enabled is False
    assert settings.storage.overlaybd.s3.bucket == "b"


def test_keys_without_an_effect_are_pointed_out(load):
    assert load("").idle_keys() == load(EXAMPLE, AENV_STORAGE_EXPORT="ublk").idle_keys() == []
    keys = [warning.split()[0] for warning in load(EXAMPLE.replace("bucket: b,", "")).idle_keys()]
    assert keys == ["storage.overlaybd.s3", "storage.ublk"]


def test_variables_override_the_file(load):
    environ = {"AENV_NODE_FORK_MAX_COUNT": "3", "AENV_NODE__DEFAULT_RESOURCES__VCPU": "2"}
    node = load(EXAMPLE, **environ, AENV_HOME="/elsewhere").node
    assert (node.fork_max_count, node.default_resources.vcpu) == (3, 2)
    assert node.default_resources.memory_mb == 8192
    assert load("node:\n", AENV_NODE_BALLOON_ENABLED="false").node.balloon_enabled is False


def test_variables_hold_lists_and_maps_too(load):
    environ = {"AENV_IMAGES_ALLOWED_REGISTRIES": '["a:1", b]', "AENV_NODE_LABELS": "{rack: r}"}
    settings = load("node: {labels: {disk: ssd}}", **environ)
    assert settings.images.allowed_registries == ["a:1", "b"]
    assert settings.node.labels == {"rack": "r"}
    # None of these may come to mean that every registry is allowed.
    for text in ("a", "null", "[a", "[2024-13-45]"):
        with pytest.raises(ConfigError, match="AENV_IMAGES_ALLOWED_REGISTRIES must hold a list"):
            load("", AENV_IMAGES_ALLOWED_REGISTRIES=text)


@pytest.mark.parametrize(
    ("content", "environ", "cause"),
    [
        ("node: {id: 2024-13-45}", {}, "cannot read"),
        ("node: !!bool maybe", {}, "type that it claims"),
        ("node: !!map [a]", {}, "cannot read"),
        ('node: {labels: {a: "\\ud800"}}', {}, "(?i)unicode"),
        ("storage: {repository: ~nobody-here/x}", {}, "storage.repository: .* unknown user"),
        ('storage: {repository: "a\\0"}', {}, "storage.repository: .* NUL"),
        ("node: {max_microvm: 8}", {}, "node.max_microvm: unknown key"),
        ("node:\n  max_microvm:\n", {}, "node.max_microvm: unknown key"),
        ("nodes: {}", {}, "nodes: unknown key"),
        ("node: {max_microvms: 0}", {}, "node.max_microvms: .*, not 0"),
        ("node: {vmm: xen}", {}, "node.vmm"),
        ("network: {open_ranges: ['10.0.0.1:0']}", {}, "open_ranges.0: must be RANGE"),
        ("network: {open_ranges: ['10.0.0.1:9-8']}", {}, "open_ranges.0: must be RANGE"),
        ("network: {open_ranges: ['10.0.0.1:']}", {}, "open_ranges.0: must be RANGE"),
        ("network: {open_ranges: ['10.0.0.1/8:80']}", {}, "open_ranges.0: .* host bits"),
        ("network: {tunnels: [{port: 1, to: host}]}", {}, "tunnels.0: to: write HOST:PORT"),
        ("network: {tunnels: [{port: 1, to: 'a:1'}, {port: 1, to: 'b:1'}]}", {}, "the same port"),
        ("node: {}\nnode: {}", {}, "node is repeated"),
        ("node: [", {}, "line 1"),
        ("- a list", {}, "keys and values"),
        ("version: 2", {}, "version"),
        (b"\xff\xff", {}, "cannot read"),
        ("", {"AENV_NODE_MAX_MICROVM": "8"}, "AENV_NODE_MAX_MICROVM names no setting"),
        ("", {"AENV_NODE_MAX_MICROVMS": "many"}, r"AENV_\* variable: node.max_microvms"),
    ],
)
def test_a_mistake_is_named(load, content, environ, cause):
    with pytest.raises(ConfigError, match=cause):
        load(content, **environ)


def bomb(first, doubled):
    rest = (f"a{n + 1}: &a{n + 1} {doubled.replace('X', f'*a{n}')}" for n in range(60))
    return "{" + ", ".join([f"a0: &a0 {first}", *rest]) + "}"


OVER_A_LIMIT = {
    "brackets": ("[" * 2000 + "]" * 2000, "nested more than 32 deep"),
    "unclosed braces": ("{a: " * 20_000, "nested more than 32 deep"),
    "dashes": ("- " * 2000, "nested more than 32 deep"),
    "aliases": (bomb("[x]", "[X, X]"), "more than 65536 characters"),
    "merges": (bomb("{k: v}", "{<<: [X, X]}"), "more than 65536 characters"),
    "a cycle": ("&a [*a]", "an alias is inside what it stands for"),
    "a long number": (f"[0x{'f' * 5000}]", "more than 2048 characters"),
}


@pytest.mark.parametrize("case", OVER_A_LIMIT)
def test_yaml_over_a_limit_is_refused_by_that_limit(load, case):
    text, limit = OVER_A_LIMIT[case]
    with pytest.raises(ConfigError, match=limit):
        load(text)
    with pytest.raises(ConfigError, match=f"AENV_NODE_LABELS: .*{limit}"):
        load("", AENV_NODE_LABELS=text)


def test_settings_are_limited_in_size_and_may_use_aliases(load):
    with pytest.raises(ConfigError, match="larger than 256 KiB"):
        load_settings(Path("/dev/zero"), {})
    with pytest.raises(ConfigError, match="more than 96 KiB"):
        load("", AENV_REDIS_URL="x" * 100_000)
    with pytest.raises(ConfigError, match=r"k9: unknown key; and 990 more$"):
        load("".join(f"k{number}: 1\n" for number in range(1000)))
    images = load("images: {insecure_registries: &ours [a], allowed_registries: *ours}").images
    assert images.allowed_registries == ["a"]


@pytest.mark.parametrize(
    "url", ["redis://127.0.0.1", "http://:secret@h", "redis://:secret@h:x", ""]
)
def test_redis_needs_a_proper_url_with_a_password(url):
    with pytest.raises(ConfigError) as refused:
        check_redis_url(url)
    assert "secret" not in str(refused.value)
