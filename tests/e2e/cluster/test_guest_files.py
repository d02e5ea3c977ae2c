"""Nodes that cannot make guest files run those of their fleet."""

import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest

from aenv_workers.system.tools import find_program
from tests.rigs import debian
from tests.rigs.guest import sh
from tests.rigs.paths import CHECKOUT
from tests.rigs.targets import prepare_cache

_GUEST = "uname -r; md5sum /var/lib/dpkg/status /etc/shadow"
_PRIVATE_STACK = """
from aenv_client import Fleet
with Fleet.local() as fleet:
    print(fleet.create(memory_mb=256).get().exec("printf ran").get().stdout.decode())
"""
_ENTER = """
root=$1; shift
mount --bind "$root" "$root"
for each in /dev /sys $SHARED; do mkdir -p "$root$each"; mount --rbind $each "$root$each"; done
mkdir -p "$root/proc" "$root/old"; mount -t proc proc "$root/proc"
cd "$root"; pivot_root . old; umount -l /old; cd "$AENV_HOME"
for tool in apt-get cc gcc dpkg-deb mmdebstrap; do if command -v $tool; then exit 1; fi; done
exec "$@"
"""


def without_tools(node):
    """It finds only what runs guests, and its cache is empty."""
    (programs := node.home / "bin").mkdir()
    for folder in Path("/usr/bin"), Path(sys.executable).parent:
        for program in (*folder.glob("qemu-system-*"), *folder.glob("fusermount3")):
            (programs / program.name).unlink(missing_ok=True)
            (programs / program.name).symlink_to(program)
    node.env |= {"PATH": str(programs), "AENV_CACHE": str(node.home / "cache")}
    return node


def in_a_container(node):
    """Its root has only the packages that run guests."""
    qemu = "qemu-system-arm" if Path("/usr/bin/qemu-system-aarch64").exists() else "qemu-system-x86"
    packages = qemu, "busybox-static", "dash", "fuse3", "libstdc++6", "mount", "python3"
    (root := node.home.with_name("root")).mkdir()
    subprocess.run(["tar", "-xC", root], input=debian.unpacked(*packages).tar, check=True)
    for unwanted in root.glob("usr/bin/dpkg*"):
        unwanted.unlink()
    (root / "tmp").mkdir(exist_ok=True)
    shared = {CHECKOUT, Path(sys.prefix).resolve(), Path(sys.base_prefix), node.home} - {
        Path("/usr")
    }
    node.env |= {"SHARED": " ".join(map(str, shared)), "AENV_CACHE": str(node.home / "cache")}
    node.env["PATH"] = debian.PATH.removeprefix("PATH=")
    node.prefix = ["unshare", "--mount", "--uts", "--ipc", "sh", "-ec", _ENTER, "sh", root]
    return node


def forks_base(fleet, node, **shape):
    with fleet.create("base", node=node.id, **shape).get() as box:
        sh(box, "echo inherited > /dev/shm/file")
        with box.fork().get()[0] as child:
            assert (child.info.node, sh(child, "cat /dev/shm/file")) == (node.id, "inherited")
            return sh(child, _GUEST)


@pytest.mark.parametrize(
    "bare", [without_tools, pytest.param(in_a_container, marks=pytest.mark.long)]
)
def test_a_node_with_no_apt_no_compiler_and_no_cache_joins_and_forks(root, cluster, fleet, bare):
    further = bare(cluster.new_node())
    further.launch()
    further.await_exit()
    assert "`aenv guest import`" in further.home.with_suffix(".log").read_text()

    first = cluster.add_node()
    theirs = forks_base(fleet, first)
    fleet.store.gc(caches=True).get()  # so that the other must boot for itself
    first.stop()
    further.start()
    assert forks_base(fleet, further, memory_mb=192) == theirs
    assert sum(file.stat().st_size for file in further.home.glob("cache/*/*")) < 100 << 20


@pytest.mark.long
def test_a_fleet_that_can_make_nothing_runs_on_an_exported_file(cluster, fleet, tmp_path):
    prepare_cache()
    maker, node = cluster.new_node(), without_tools(cluster.new_node())
    (maker.home / "agentenv.yaml").unlink()
    maker.output("guest", "export", file := tmp_path / "guest.zip")

    with zipfile.ZipFile(file) as whole, zipfile.ZipFile(tmp_path / "part.zip", "w") as part:
        part.writestr(name := next(n for n in whole.namelist() if "/base-v" in n), whole.read(name))
    shutil.copy(file, tmp_path / "cut.zip")
    with (tmp_path / "cut.zip").open("r+b") as cut:
        cut.truncate(1 << 20)
    for name, cause in {
        "part": b"no guest files for",
        "cut": b"not a zip",
        "no": b"No such",
    }.items():
        assert cause in node.aenv("guest", "import", tmp_path / f"{name}.zip").stderr
    assert not list(cluster.bucket.list("packs"))

    node.output("guest", "import", file)
    node.start()
    assert forks_base(fleet, node)
    assert fleet.store.verify().get().clean

    node.stop()
    (node.home / "agentenv.yaml").unlink()
    (node.home / "bin/redis-server").symlink_to(find_program("redis-server"))
    command = sys.executable, "-c", _PRIVATE_STACK
    private = subprocess.run(command, env=node.env, cwd=node.home, capture_output=True, timeout=600)
    assert private.stdout == b"ran\n", private.stderr
