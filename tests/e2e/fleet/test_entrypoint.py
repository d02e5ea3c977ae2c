"""An image's ENTRYPOINT, CMD and HEALTHCHECK, run once in its template's boot."""

import pytest

from aenv_client import errors
from tests.rigs import oci
from tests.rigs.guest import sh, sh_each
from tests.rigs.projects import pull

pytestmark = pytest.mark.only("qemu")

SCRIPT = """#!/bin/sh
[ "$1" != fail ] || { echo "no such mode" >&2; exit 7; }
echo "$(cat /proc/sys/kernel/random/uuid) $MODE $(id -un) $PWD $*" > /tmp/began
(sleep 1; [ "$MODE" = sick ] || touch /tmp/healthy) &
echo serving; exec sleep 9999
"""


@pytest.fixture(autouse=True)
def server(fleet, tmp_path):
    check = {"Test": ["CMD-SHELL", "ls /tmp/healthy"], "Interval": 10**9, "Retries": 3}
    program = {"entrypoint": ["/start"], "cmd": ["usual"], "healthcheck": check}
    start = oci.layer(oci.file("start", SCRIPT, mode=0o755))
    template = pull(fleet, tmp_path, "server", oci.busybox_image(start, workdir="/srv", **program))
    yield template
    template.delete().get()


def test_it_runs_on_request_and_once_for_all_the_sandboxes(fleet, server):
    assert (server.info.entrypoint, server.info.cmd) == (("/start",), ("usual",))
    assert sh(fleet.create(server).get(), "ls /tmp") == ""
    boxes = [fleet.create(server, entrypoint=True, env={"MODE": "a"}).get() for _ in range(2)]
    first, second = sh_each(boxes, "ls /tmp/healthy > /dev/null; cat /tmp/began")
    assert first == second and first.split()[1:] == ["a", "root", "/srv", "usual"]
    assert next(iter(boxes[0].process("entrypoint").stream())).data == b"serving\n"

    options = {"cmd": ["x", "y"], "env": {"MODE": "sick"}, "user": "nobody", "healthcheck": False}
    other = fleet.create(server, entrypoint=True, **options).get()
    assert sh(other, "cat /tmp/began").split()[1:] == ["sick", "nobody", "/srv", "x", "y"]


def test_one_that_fails_or_is_never_healthy_says_so_with_its_output(fleet, server):
    with pytest.raises(errors.ServiceFailed, match=r"exited with 7.*\nno such mode"):
        fleet.create(server, entrypoint=True, cmd=["fail"]).get()
    with pytest.raises(errors.ServiceFailed, match=r"(?s)not healthy.*/tmp/healthy.*\nserving"):
        fleet.create(server, entrypoint=True, env={"MODE": "sick"}).get()
    with pytest.raises(errors.InvalidRequest, match="ask for that too"):
        fleet.create(server, cmd=["x"])


@pytest.mark.long
def test_a_program_with_no_check_is_not_frozen_while_it_is_still_busy(fleet, tmp_path):
    script = "timeout 40 sh -c 'while :; do :; done'; touch /tmp/ready; exec sleep 9999"
    slow = pull(fleet, tmp_path, "slow", oci.busybox_image(cmd=["sh", "-c", script]))
    (tmp_path / "compose.yaml").write_text("services: {main: {image: slow}}")
    project = fleet.build_compose(tmp_path / "compose.yaml", name="slow-project")
    boxes = [fleet.create(slow, entrypoint=True).get(), fleet.create(project.get()).get()]
    assert sh_each(boxes, "ls /tmp") == ["ready", "ready"]
    for template in (slow, project.get()):
        template.delete().get()
