"""A guest made from an image sees what a container would."""

import struct
import tarfile

import pytest

from aenv_client import errors
from tests.rigs import oci
from tests.rigs.guest import sh
from tests.rigs.oci import entry, file, folder, hardlink, layer, opaque, symlink, whiteout
from tests.rigs.registry import running_registry

NET_RAW = struct.pack("<5I", 0x02000001, 1 << 13, 0, 0, 0)


@pytest.fixture(scope="module")
def registry(tmp_path_factory):
    with running_registry(tmp_path_factory.mktemp("registry")) as registry:
        yield registry


@pytest.fixture(autouse=True)
def no_templates_left(fleet):
    yield
    for template in fleet.templates().get():
        template.delete().get()


def run(box, *argv, **options):
    result = box.exec(list(argv), **options).get()
    assert result.exit_code == 0, result
    return result.stdout.decode().strip()


@pytest.mark.only("qemu")
def test_an_image_from_a_registry_is_as_docker_would_give_it(fleet, registry):
    lower = layer(
        *(file(f"gone/{name}") for name in ("by-file", "by-link", "kept")),
        file("hidden/old"),
        file("etc/passwd", "root:x:0:0::/root:/bin/sh\napp:x:1234:4321::/home/app:/bin/sh\n"),
        file("run/lock/from-the-image"),
    )
    upper = layer(
        file("empty"),
        whiteout("gone/by-file"),
        whiteout("gone/by-link", link_to="empty"),
        file("hidden/new"),
        opaque("hidden"),
        folder("private", 0o2750, uid=100_000, gid=5),
        file("setuid", "x", mode=0o4755, uid=7, gid=8),
        hardlink("twin", "setuid", mode=0o4755, uid=7, gid=8),
        symlink("link", "/setuid"),
        entry("pipe", tarfile.FIFOTYPE),
        file(
            "able/cat",
            oci.busybox().read_bytes(),
            mode=0o755,
            xattrs={"security.capability": NET_RAW},
        ),
        file("../../escaped", "inside"),
        compression="zstd",
    )
    image = oci.busybox_image(lower, upper, env=["GREETING=a b=c"], user="app", workdir="/srv/app")
    foreign = oci.image(layer(file("wrong")), architecture=oci.OTHER_ARCHITECTURE)
    reference = registry.push("team/app:1", oci.Index((foreign, image)))
    box = fleet.create(reference, disk_mb=300).get()

    assert (
        sh(box, 'echo "$GREETING" $HOME $(id -u):$(id -g) $PWD')
        == "a b=c /home/app 1234:4321 /srv/app"
    )
    assert sh(box, "ls -A /gone /hidden /run/lock").split() == [
        *("/gone:", "kept", "/hidden:", "new", "/run/lock:", "from-the-image")
    ]
    assert sh(box, "stat -c '%A %u:%g %h %Y' /private /twin /pipe").splitlines() == [
        f"drwxr-s--- 100000:5 2 {oci.MTIME}",
        f"-rwsr-xr-x 7:8 2 {oci.MTIME}",
        f"prw-r--r-- 0:0 1 {oci.MTIME}",
    ]
    assert sh(box, "readlink /link; cat /escaped").split() == ["/setuid", "inside"]
    assert "CapPrm:\t0000000000002000" in run(box, "/able/cat", "/proc/self/status")
    assert sh(box, "cat /sys/block/vda/vda1/size") == str(300 << 11)
    assert 270 < int(sh(box, "df -m / | tail -1").split()[1]) <= 300 == box.info.disk_mb
    assert fleet.template(reference).get().info.source == reference


@pytest.mark.long_in_lab
def test_an_image_without_a_shell_runs_from_a_layout_on_the_client(fleet, tmp_path):
    image = oci.shell_less_image(env=["A=1"], user="1000:2000", workdir="/app")
    source = f"oci:{oci.write_layout(tmp_path / 'a layout', image)}"
    box = fleet.create(source).get()
    assert [run(box, *argv) for argv in (["pwd"], ["id", "-u"], ["id", "-g"])] == [
        "/app",
        "1000",
        "2000",
    ]
    assert "A=1" in run(box, "env").split()
    no_shell = box.exec("echo hi").get()
    assert (no_shell.exit_code, b"/bin/sh" in no_shell.stderr) == (127, True)
    box.write_file("/app/note", "kept", user="root").get()
    assert run(box.fork().get()[0], "cat", "note") == "kept"


@pytest.mark.long
@pytest.mark.only("qemu")
def test_names_and_tags_follow_pulls_and_deleting_one_harms_no_sandbox(fleet, registry, tmp_path):
    versions = [oci.busybox_image(layer(file("version", version))) for version in "12"]
    archive = oci.write_docker_archive(tmp_path / "saved.tar", versions[0])
    saved = fleet.pull(f"docker-archive:{archive}", name="app").get()
    reference = registry.push("moving:tag", versions[0])
    assert (saved.name, fleet.pull(reference).get().info.id) == ("app:latest", saved.info.id)

    registry.push("moving:tag", versions[1])
    box = fleet.create(reference).get()  # which does not ask the registry again
    newer = fleet.pull(reference, name="app").get()
    assert newer.tag("app:2").get().info.id == newer.info.id != saved.info.id
    assert {"app:2", "app:latest", reference} < {each.name for each in fleet.templates().get()}

    for template in fleet.templates().get():
        template.delete().get()
    with pytest.raises(errors.NotFound, match="app:2"):
        fleet.template("app:2").get()
    assert fleet.store.gc().get().layers > 0
    assert sh(box, "echo 3 > /proc/sys/vm/drop_caches; cat /version") == "1"
    box.snapshot().get().uploaded().get()
    assert fleet.store.verify().get().clean


@pytest.mark.only("qemu")
def test_what_is_wrong_with_an_image_is_named(fleet, registry, tmp_path):
    foreign = registry.push("foreign:1", oci.busybox_image(architecture=oci.OTHER_ARCHITECTURE))
    with running_registry(tmp_path / "private", login=("me", "secret")) as private:
        cases = {
            f"{registry.host}/absent:1": (errors.ImageNotFound, "absent:1"),
            foreign: (errors.WrongArchitecture, oci.OTHER_ARCHITECTURE),
            private.push("app:1", oci.busybox_image()): (errors.ImageDenied, private.host),
            f"oci:{tmp_path}/absent": (errors.ImageNotFound, "absent"),
            "Not/A Reference": (errors.InvalidRequest, "Not/A Reference"),
        }
        for source, (error, cause) in cases.items():
            with pytest.raises(error, match=cause) as failure:
                fleet.create(source).get()
            assert failure.value.blame == "caller"
    assert fleet.sandboxes().get() == fleet.templates().get() == []


@pytest.mark.long
@pytest.mark.only("qemu")
def test_a_template_holds_its_running_service(fleet, registry, tmp_path):
    (tmp_path / "Dockerfile").write_text(f"FROM {registry.push('web:1', oci.busybox_image())}\n")
    serve = "mkdir /www; head -c 8 /dev/urandom | md5sum > /www/id; exec httpd -f -p 80 -h /www"
    fetch = "wget -qO- http://localhost/id"
    template = fleet.build(tmp_path, name="web", start=serve, ready=fetch, memory_mb=200).get()
    first, second = (fleet.create(source).get() for source in (template, "web"))
    assert sh(first, fetch) == sh(second, fetch) != ""
    assert first.info.resources.memory_mb == 200

    failures = {
        "exited with 3: oops": fleet.build(
            tmp_path, name="web", start="echo oops; exit 3", ready="false"
        ),
        "not ready in 1 s": fleet.build(tmp_path, name="web", ready="false", ready_timeout=1),
    }
    for cause, building in failures.items():
        with pytest.raises(errors.BuildFailed, match=cause):
            building.get()
    assert fleet.template("web").get().info.id == template.info.id
