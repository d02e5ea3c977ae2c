"""Extra drives, and the kernel's modules, which come from a drive too."""

import pytest

from aenv_client import Drive, errors
from tests.rigs import debian, oci
from tests.rigs.guest import sh, sh_each
from tests.rigs.projects import pull

DOCKER = """
mkdir -p /image/bin /run && cp /bin/busybox /image/bin
containerd > /dockerd.log 2>&1 &  # dockerd would not wait long enough for an emulated one
until [ -S /run/containerd/containerd.sock ]; do sleep 1; done
dockerd --containerd /run/containerd/containerd.sock > /dockerd.log 2>&1 &
until grep -q 'API listen' /dockerd.log || ! kill -0 $!; do sleep 1; done
tar -C /image -c . | docker import - tiny > /dev/null || { cat /dockerd.log >&2; exit 1; }
docker run -d --name web -p 8080:80 tiny /bin/busybox httpd -f -h /bin > /dev/null
"""


@pytest.fixture
def images(fleet, tmp_path):
    pull(fleet, tmp_path, "tools", oci.busybox_image())
    pull(fleet, tmp_path, "dataset:3", oci.image(oci.layer(oci.file("rows/a.csv", "1,2"))))
    yield
    for template in fleet.templates().get():
        template.delete().get()


@pytest.mark.long_in_lab
def test_drives_are_part_of_every_fork_snapshot_and_reboot(fleet, target, images):
    drives = {
        "/data": Drive("dataset:3", read_only=True),
        "/copy": Drive("dataset:3"),
        "/copy/rows/new": Drive(size_mb=128),
    }
    box = fleet.create("tools", drives=drives).get()
    assert sh(box, "cat /data/rows/a.csv /copy/rows/a.csv; ls -A /copy/rows/new") == "1,21,2"
    assert b"Read-only" in box.exec("touch /data/b").get().stderr
    assert b"No space" in box.exec("fallocate -l 129M /copy/rows/new/big").get().stderr
    sh(box, "rm /copy/rows/new/big; echo parent > /copy/rows/a.csv")
    sh(box, "echo nobody > /copy/rows/new/b", user="nobody")

    child, other = *box.fork().get(), fleet.create("tools", drives=drives).get()
    sh(child, "echo child > /copy/rows/a.csv; sync; echo 3 > /proc/sys/vm/drop_caches")
    snapshot = child.snapshot().get()
    snapshot.uploaded().get()
    fleet.delete_template("dataset:3").get()
    for each in (child, other):
        assert sh(each, "cat /copy/rows/a.csv") == ("child" if each is child else "1,2")
        each.kill().get()
    fleet.store.gc().get()
    restored = fleet.create(snapshot).get()
    box.pause(disk_only=True).get()
    box.resume().get()
    read = "cat /copy/rows/a.csv /copy/rows/new/b /data/rows/a.csv"
    assert sh_each([box, restored], read) == ["parent\nnobody\n1,2", "child\nnobody\n1,2"]
    with pytest.raises(errors.InvalidRequest, match="is a snapshot"):
        fleet.create(snapshot, drives={"/more": Drive()}).get()


@pytest.mark.only("qemu")
def test_an_impossible_mount_is_refused_by_name(fleet, images):
    for path in ("data", "/", "/proc/x", "/a/../sys", "/dev"):
        with pytest.raises(errors.InvalidRequest, match="nothing can be mounted at"):
            fleet.create("tools", drives={path: Drive()})
    with pytest.raises(errors.InvalidRequest, match="read_only"):
        fleet.create("tools", drives={"/a": Drive(read_only="no")})
    with pytest.raises(errors.NotFound, match="nosuch"):
        fleet.create("tools", drives={"/a": Drive("nosuch")}).get()
    with pytest.raises(errors.MountFailed, match="/a needs a size_mb of"):
        fleet.create("tools", drives={"/a": Drive("base", size_mb=128)}).get()
    with pytest.raises(errors.MountFailed, match="at /etc/passwd: a file is in the way"):
        fleet.create("tools", drives={"/etc/passwd": Drive()}).get()
    nested = {"/a": Drive("dataset:3", read_only=True), "/a/b/c": Drive()}
    with pytest.raises(errors.MountFailed, match="at /a/b/c: it is missing from a read-only drive"):
        fleet.create("tools", drives=nested).get()


@pytest.mark.long_in_lab
def test_modules_load_on_demand_in_an_image_that_has_none(fleet, images, tmp_path):
    pull(fleet, tmp_path, "net", oci.busybox_image(debian.unpacked("nftables", "kmod")))
    box = fleet.create("net").get()
    wanted = {"overlay", "loop", "tun", "bridge", "veth", "nf_tables", "fuse", "dummy"}
    loaded = lambda box: set(sh(box, "cut -d' ' -f1 /proc/modules").split())  # noqa: E731
    assert not wanted & loaded(box)
    (child,) = box.fork().get()
    assert sh(
        child,
        """
        cd /tmp; mkdir lower upper work merged; echo below > lower/file
        mount -t overlay overlay -o lowerdir=lower,upperdir=upper,workdir=work merged
        cat merged/file
        truncate -s 1M disk; losetup -f disk; blockdev --getsize64 /dev/loop0
        tunctl -t tap7 > /dev/null; ip link add br7 type bridge; ip link add type veth
        /usr/sbin/nft add table inet mine; /usr/sbin/nft list ruleset | head -1
        : < /dev/fuse; /usr/sbin/modprobe dummy
        """,
    ).splitlines() == ["below", "1048576", "table inet mine {"]
    built_in = set(sh(box, "ls /sys/module").split())
    assert wanted <= loaded(child) | built_in and not wanted & loaded(box)


@pytest.mark.long
@pytest.mark.only("qemu")
def test_docker_runs_in_a_guest_and_survives_a_fork(fleet, images, tmp_path):
    links = oci.layer(oci.symlink("usr/sbin/iptables", "iptables-nft"))
    pull(fleet, tmp_path, "docker", oci.busybox_image(debian.unpacked("docker.io"), links))
    box = fleet.create("docker", memory_mb=1024).get()
    sh(box, DOCKER)
    children = box.fork(2).get()
    for number, child in enumerate(children):
        sh(child, f"docker exec web /bin/busybox sh -c 'echo {number} > /bin/index.html'")
    assert sh_each(children, "wget -qO- 127.0.0.1:8080") == ["0", "1"]
    assert sh(children[0], "docker run --rm tiny /bin/busybox wget -qO- 172.17.0.2") == "0"
    assert sh(box, "docker info -f '{{.Driver}}'") == "overlay2"
