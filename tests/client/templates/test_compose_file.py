"""What a Compose file is taken to mean, as the real Docker Compose reads it."""

import codecs
import json

import pytest

from aenv_client.errors import InvalidRequest, MountFailed, NotFound
from aenv_client.templates._compose_file import Inline, read_compose_file

PLAIN = "services:\n  web:\n    image: café\n    command: echo $$A ${B:-b}\n  app: {image: y}\n"


@pytest.fixture
def read(tmp_path):
    def read(content, service=None, **env):
        content = json.dumps(content) if isinstance(content, dict) else content
        (file := tmp_path / "compose.yaml").write_bytes(
            content if isinstance(content, bytes) else content.encode()
        )
        return read_compose_file([file], None, env, service).project

    return read


def test_variables_are_worked_in_once_and_the_first_service_is_the_default(read):
    project = read(PLAIN, B="$C")
    assert (project.default_service, project.services["web"].command) == (
        "web",
        ("echo", "$A", "$C"),
    )
    assert read(f"{PLAIN}  main: {{image: z}}\n").default_service == "main"
    assert read(PLAIN, service="app").default_service == "app"


@pytest.mark.parametrize(
    "saved", [codecs.BOM_UTF8 + PLAIN.encode(), PLAIN.replace("\n", "\r\n"), PLAIN.encode("utf-16")]
)
def test_a_file_as_an_editor_saves_it_means_the_same(read, saved):
    assert read(saved) == read(PLAIN)


def test_limits_and_checks_take_composes_units(read):
    web = {
        "image": "x",
        "shm_size": "1g",
        "ulimits": {"nofile": {"soft": 1, "hard": 2}, "memlock": -1},
        "deploy": {"resources": {"limits": {"cpus": "0.5", "memory": "64M"}}},
        "healthcheck": {"test": "up", "interval": "1m30s", "timeout": "500ms"},
        "x-default": True,
    }
    service = read({"services": {"web": web}}).services["web"]
    assert (service.shm_bytes, service.memory_bytes, service.cpus) == (1 << 30, 64 << 20, 0.5)
    assert service.ulimits == {"nofile": (1, 2), "memlock": (-1, -1)}
    assert (service.healthcheck.interval, service.healthcheck.timeout) == (90, 0.5)


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"pid": "host"}, r"services\.web\.pid is not supported"),
        ({"deploy": {"replicas": 2}}, r"deploy\.replicas: 2 is not"),
        ({"gpus": "all"}, r"services\.web\.gpus is not"),
        ({"build": {"context": ".", "ssh": ["default"]}}, r"build\.ssh is not"),
        ({"network_mode": "container:x"}, "network_mode: container:x is not"),
        ({"volumes": ["/x:/proc/x"]}, "nothing can be mounted at /proc/x"),
        ({"imaeg": "x"}, "imaeg"),
        ({"depends_on": ["nosuch"]}, "nosuch"),
    ],
)
def test_what_cannot_be_done_is_refused_by_name(read, keys, message):
    with pytest.raises(InvalidRequest, match=f"compose.yaml: .*{message}"):
        read({"services": {"web": {"image": "x", **keys}}})


def test_other_mistakes_are_named(read, tmp_path):
    with pytest.raises(MountFailed, match=r"docker\.sock is this machine's own"):
        read({"services": {"web": {"image": "x", "volumes": ["/var/run/docker.sock:/s"]}}})
    with pytest.raises(InvalidRequest, match=r"volumes\.data\.external is not"):
        web = {"image": "x", "volumes": ["data:/d"]}
        read({"services": {"web": web}, "volumes": {"data": {"external": True}}})
    with pytest.raises(InvalidRequest, match="no service db, only app, web"):
        read(PLAIN, service="db")
    with pytest.raises(InvalidRequest, match=r"compose\.yaml"):
        read("")
    with pytest.raises(NotFound, match="nosuch"):
        read_compose_file([tmp_path / "nosuch.yaml"], None, {}, None)


def test_the_projects_name_dotenv_and_optional_services_are_as_in_compose(tmp_path):
    (tmp_path / ".env").write_text("TOKEN=a=b\n")
    (file := tmp_path / "compose.yaml").write_text("""
        name: shop
        services:
          web:
            image: ${COMPOSE_PROJECT_NAME}
            secrets: [{source: token, uid: "7", mode: 0400}]
            depends_on: {debug: {condition: service_started, required: false}}
          debug: {image: x, profiles: [debug]}
        secrets: {token: {environment: TOKEN}}
    """)
    read = read_compose_file([file], None, {}, None)
    assert [(s.image, s.depends_on) for s in read.project.services.values()] == [("shop", {})]
    assert list(read.binds.values()) == [Inline(b"a=b", mode=0o400, uid=7)]


@pytest.mark.parametrize(
    "keys",
    [
        {"secrets": ["token"]},
        {"configs": ["token"]},
        {
            "volumes": [
                {
                    "type": "bind",
                    "source": "./nosuch",
                    "target": "/a",
                    "bind": {"create_host_path": False},
                }
            ]
        },
    ],
)
def test_a_file_that_must_exist_does_not_become_a_folder(read, keys):
    files = {kind: {"token": {"file": "nosuch"}} for kind in ("secrets", "configs")}
    with pytest.raises(MountFailed, match=r"services\.web\..*there is no /.*/nosuch"):
        read({"services": {"web": {"image": "x", **keys}}, **files})


@pytest.mark.parametrize("kind", ["volumes", "networks"])
def test_two_of_one_name_are_not_taken_for_two(read, kind):
    uses = ["one:/1", "two:/2"] if kind == "volumes" else ["one", "two"]
    declared = {key: {"name": "same"} for key in ("one", "two")}
    with pytest.raises(InvalidRequest, match=rf"{kind}\.two\.name is not supported, as one has"):
        read({"services": {"web": {"image": "x", kind: uses}}, kind: declared})


def test_a_port_that_a_service_on_the_host_would_look_for_is_refused(read):
    web = {"image": "x", "ports": ["8080:80"]}
    with pytest.raises(InvalidRequest, match=r"web\.ports is not supported while app has"):
        read({"services": {"web": web, "app": {"image": "x", "network_mode": "host"}}})


def test_a_shared_network_brings_its_owners_names(read):
    services = {
        "a": {"image": "x", "network_mode": "service:b"},
        "b": {"image": "x", "network_mode": "service:c"},
        "c": {"image": "x", "hostname": "own", "extra_hosts": ["old:10.0.0.1"]},
    }
    found = read({"services": services}).services.values()
    assert {(each.hostname, each.extra_hosts) for each in found} == {
        ("own", (("old", "10.0.0.1"),))
    }


@pytest.mark.parametrize(
    ("written", "meant"), [("", None), (":", "0"), (":7", "0:7"), ("app:", "app"), ("1:2", "1:2")]
)
def test_a_user_whose_variables_are_unset_is_as_under_docker(read, written, meant):
    project = read({"services": {"web": {"image": "x", "user": written}}})
    assert project.services["web"].user == meant
