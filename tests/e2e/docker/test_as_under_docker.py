"""The same probe must see the same under Docker and under aenv."""

import re
import subprocess

import pytest

from tests.e2e.docker.differences import ALLOWED, unexplained
from tests.rigs.guest import sh
from tests.rigs.paths import CHECKOUT

_COMPOSE = """
services:
  main:
    image: {image}
    user: app
    mem_limit: 128m
    command: [sh, -c, "/probe /seen/service; exec sleep inf"]
    healthcheck: {{test: grep -q huge /seen/service, interval: 1s, retries: 300}}
"""


def facts(report):
    if hostname := re.search(r"^system hostname\t(\S+)", report, re.MULTILINE):
        report = re.sub(rf"(?<=\s){hostname[1]}\b", "<hostname>", report)
    return dict(line.split("\t") for line in report.splitlines())


@pytest.fixture(scope="session")
def compare(probe):
    alone = ["unshare", "--net", "--ipc", probe, "--host"]
    host = facts(subprocess.check_output(alone, text=True, timeout=60))

    def compare(docker, aenv, place):
        assert {"can ping", "file /etc/passwd", "limit stack size"} < facts(docker).keys()
        assert unexplained(facts(docker), facts(aenv), host, place) == {}

    return compare


def output(box, *argv, **options):
    result = box.exec(list(argv), **options).get()
    assert result.exit_code == 0, result
    return result.stdout.decode()


@pytest.mark.parametrize("user", ["root", "app"])
def test_a_build_step(pair, compare, user):
    theirs = pair.docker.output("exec", pair.container, "cat", f"/seen/{user}")
    compare(theirs, output(pair.box, "cat", f"/seen/{user}"), "build")


@pytest.mark.parametrize("user", ["root", "app", "app:others", "4321"])
def test_a_sandbox(pair, compare, user):
    theirs = pair.docker.output("exec", "--user", user, pair.container, "/probe")
    compare(theirs, output(pair.box, "/probe", user=user), "sandbox")


@pytest.mark.parametrize("user", ["root", "app"])
def test_a_fork_with_input_in_a_folder_of_roots(pair, compare, user):
    options = "--interactive", "--workdir=/root", "--env=HOME=", f"--user={user}"
    theirs = pair.docker.output("exec", *options, pair.container, "/probe", input="text")
    (child,) = pair.box.fork().get()
    ours = output(child, "/probe", user=user, stdin="text", cwd="/root", env={"HOME": ""})
    child.kill().get()
    compare(theirs, ours, "fork")


def test_a_terminal(pair, compare):
    theirs = pair.docker.output("exec", "--tty", "--user=app", pair.container, "/probe")
    ours = pair.box.spawn(["/probe"], user="app", terminal=(24, 80)).get().wait().get()
    compare(theirs, ours.stdout.decode(), "terminal")


@pytest.mark.long
def test_a_compose_service(pair, compare, tmp_path):
    (file := tmp_path / "compose.yaml").write_text(_COMPOSE.format(image=pair.image))
    compose = "compose", "--file", file, "--project-name", pair.image
    pair.docker.output(*compose, "up", "--wait")
    box = pair.fleet.create(pair.fleet.build_compose(file, name="services").get()).get()
    for user, argv in [
        ("app", ["cat", "/seen/service"]),
        ("root", ["/probe"]),
        ("app", ["/probe"]),
    ]:
        container = f"{pair.image}-main-1"
        theirs = pair.docker.output("exec", "--user", user, container, *argv)
        compare(theirs, output(box, *argv, user=user), "service")


@pytest.mark.parametrize(
    "script",
    [
        "exit 42",
        "kill -KILL $$",
        "kill -TERM $$",
        "absent",
        "/etc/passwd",
        "yes | head -n 1",
        "read first; cat /dev/stdin",
        "echo out > /dev/stdout; echo err > /dev/stderr",
        "echo x > /dev/full",
        "grep -l worker /proc/[0-9]*/comm",
    ],
)
def test_how_a_script_ends(pair, script):
    argv, text = ["sh", "-c", script], "one\ntwo\n"
    theirs = pair.docker.run("exec", "-i", "--user=app", pair.container, *argv, input=text)
    ours = pair.box.exec(argv, user="app", stdin=text).get()
    assert (ours.exit_code, ours.stdout.decode(), ours.stderr.decode()) == (
        theirs.returncode,
        theirs.stdout,
        theirs.stderr,
    )


def test_the_most_input_arrives_whole(pair):
    assert output(pair.box, "wc", "-c", stdin=bytes(1 << 20)).strip() == str(1 << 20)


def test_only_a_login_names_its_user(pair):
    script = 'echo "$USER,$LOGNAME,$AENV_LOGIN"'
    assert sh(pair.box, script, user="app") == ",,"
    assert sh(pair.box, script, user="app", env={"AENV_LOGIN": "1"}) == "app,app,"


def test_a_container_engine_would_find_its_controllers_and_modules(pair):
    (box,) = pair.box.fork().get()
    script = """
        cd /sys/fs/cgroup; echo +cpu +cpuset +io +memory +pids > cgroup.subtree_control
        mkdir engine; echo $$ > engine/cgroup.procs; cat /proc/self/cgroup
        grep -q /overlay.ko /dev/.system/lib/modules/$(uname -r)/modules.dep
        [ ! -d /lib ] || [ -f /lib/modules/$(uname -r)/modules.dep ]
    """
    assert sh(box, script) == "0::/engine"


def test_the_hostname_resolves_and_in_a_fork_too(pair):
    sudo = "sudo true; " if pair.image == "debian" else ""
    script = f'set -e; {sudo}hostname -f; {pair.resolve} "$(hostname)" > /dev/null'
    (child,) = pair.box.fork().get()
    (grandchild,) = child.fork().get()
    for box in pair.box, child, grandchild:
        result = box.exec(script, user="app" if sudo else "root").get()
        assert (result.exit_code, result.stdout.decode(), result.stderr) == (0, f"{box.id}\n", b"")


def test_a_fork_adds_its_name_to_a_long_hosts_file(pair):
    (parent,) = pair.box.fork().get()
    sh(parent, "seq 9000 | sed 's/^/0.0.0.0 blocked-/' >> /etc/hosts")
    (child,) = parent.fork().get()
    assert sh(child, "hostname -f; grep -c blocked /etc/hosts").split() == [child.id, "9000"]


def test_a_build_step_resolves_localhost_though_the_images_hosts_file_is_empty(pair):
    assert "localhost" in output(pair.box, "cat", "/seen/localhost")


def test_the_docs_list_every_difference():
    page = (CHECKOUT / "docs/docker.md").read_text()
    assert [heading for heading in ALLOWED if f"\n| {heading} |" not in page] == []
