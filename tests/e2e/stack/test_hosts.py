"""The README's commands on clean hosts."""

import os
import platform
import re
import shutil

import pytest

from tests.rigs import oci
from tests.rigs.container import Container
from tests.rigs.registry import running_registry

pytestmark = [pytest.mark.long, pytest.mark.timeout(4 * 3600)]

_SOME_TESTS = (
    "-k 'not firecracker' tests/workers/vmm/test_qemu_launch.py tests/e2e/fleet/test_fork.py "
    "tests/e2e/fleet/test_confinement.py tests/e2e/deployment/test_declarations.py"
)
_ARGUMENTS = os.environ.get("CLEAN_HOST_TESTS", _SOME_TESTS)
"""For scripts/test.sh. Empty runs all that CI does."""


@pytest.fixture
def new_host(tmp_path):
    if os.geteuid() != 0:
        pytest.skip("a container needs root")
    yield lambda release, user="root": Container(tmp_path / "host", release, user)
    shutil.rmtree(tmp_path / "host", ignore_errors=True)


def assert_rollout_ran(output, forks):
    rows = re.findall(r"(\d\.\d{3}) +│ (yes|no) ", output)
    assert [kept for _, kept in rows] == ["yes"] * forks, output
    assert "1.000" in dict(rows) and len(dict(rows)) > 1


def assert_has_redis_but_no_service(host):
    ping = """
        .venv/bin/redis-server --port 0 --unixsocket /tmp/redis --save '' >/dev/null &
        for _ in $(seq 600); do [ -S /tmp/redis ] && break; sleep 0.1; done
        .venv/bin/python -c 'import redis; print(redis.Redis(unix_socket_path="/tmp/redis").ping())'
    """
    assert host.output(ping) == "True\n"
    assert not [*host.folder.glob("etc/init.d/redis*"), *host.folder.glob("lib/systemd/*/redis*")]


def assert_skopeo_pulls(host, folder):
    with running_registry(folder / "registry") as registry:
        image = registry.push("tools:1", oci.busybox_image())
        host.output(
            f".venv/bin/skopeo copy --src-tls-verify=false docker://{image} dir:/tmp/pulled"
        )
    assert (host.folder / "tmp/pulled/manifest.json").exists()


def test_the_readmes_commands_pass_on_debian_13(new_host):
    host = new_host("trixie")
    assert_rollout_ran(host.output("scripts/dev.sh"), 16)
    assert_has_redis_but_no_service(host)
    assert re.search(r"\d+ passed", host.output(f"scripts/test.sh {_ARGUMENTS}"))


def test_a_user_with_sudo_runs_a_node_without_root(new_host):
    host = new_host("trixie", "someone")
    allow = "echo 'someone ALL=NOPASSWD: ALL' >/etc/sudoers.d/someone"
    host.output(f"apt-get update && apt-get install --yes sudo && {allow}", user="root")
    assert_rollout_ran(host.output("scripts/dev.sh --forks 2"), 2)

    host.output("sudo rm /etc/mtab")
    assert "ln -s /proc/self/mounts" in host.run("scripts/dev.sh --forks 2").stdout


def test_a_user_without_sudo_is_told_what_to_ask_for(new_host, tmp_path):
    host = new_host("bookworm", "someone")
    refused = host.run("scripts/setup.sh")
    assert refused.returncode == 1, refused.stdout
    request = re.search(r"Have root run: (.*)", refused.stdout)[1]
    host.output(f"apt-get update && {request} --yes --no-install-recommends", user="root")
    assert "Have root" not in host.output("scripts/setup.sh")
    assert_has_redis_but_no_service(host)
    assert_skopeo_pulls(host, tmp_path)
    assert host.output("scripts/setup.sh") == ""

    # It seems to have KVM, and its proxy is down.
    output = host.output(
        """
        mknod /dev/kvm c 1 3
        echo 'flags : vmx' >/tmp/cpuinfo && mount --bind /tmp/cpuinfo /proc/cpuinfo
        runuser -u someone -- env https_proxy=http://127.0.0.1:1 no_proxy= scripts/setup.sh
        """,
        user="root",
    )
    assert "Firecracker could not be installed" in output and "Traceback" not in output

    host.output("touch .venv/bin/{firecracker,jailer,stale} && echo >>pyproject.toml")
    host.output("scripts/setup.sh && cd .venv/bin && ls firecracker jailer && test ! -e stale")


def test_programs_that_are_too_old_are_replaced_or_named(new_host, tmp_path):
    """Debian 11's Python, Redis, skopeo and QEMU are all too old, as Ubuntu 22.04's are."""
    host = new_host("bullseye")
    done = host.run("scripts/setup.sh")
    assert done.returncode == 1, done.stdout
    last_line = done.stdout.splitlines()[-1]
    assert "QEMU 7.2 or later" in last_line and f"qemu-system-{platform.machine()}" in last_line
    assert "worker" in host.output(".venv/bin/aenv --help")
    assert host.output("cat .venv/made-with") == "newest\n"
    assert "v=6." not in host.output(".venv/bin/redis-server --version")
    assert_has_redis_but_no_service(host)
    assert_skopeo_pulls(host, tmp_path)
    # Ubuntu 22.04's keyring is older than Debian 12, and its mmdebstrap has --skip=update.
    host.output("sed -i '/^ *run_update(/d' /usr/bin/mmdebstrap")
    host.output("rm /usr/share/keyrings/debian-archive-* /etc/apt/trusted.gpg.d/*")
    host.output(".venv/bin/aenv guest export /tmp/guest.zip && test -s /tmp/guest.zip")
    refused = host.run("PYTHON=/usr/bin/python3 scripts/setup.sh")
    assert refused.returncode == 1 and "PYTHON must name Python 3.11" in refused.stdout
