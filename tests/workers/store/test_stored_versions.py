"""What the first release stored must go on opening."""

from aenv_workers.store.buckets.folder import FolderBucket
from aenv_workers.store.extents import BLOCK, Extents
from aenv_workers.store.formats import Filesystem, Template, WorkingSet
from aenv_workers.store.repository import Repository, filesystem_key, template_folder
from tests.rigs.paths import RELEASED
from tests.rigs.reading import chain_of, read, reader_of


def test_a_snapshot_opens(staging):
    repository = Repository(FolderBucket(RELEASED / "repository"))
    manifest = repository.manifest("snap-1")
    assert (manifest.device_state, manifest.defaults.user) == (b"\xff\xfe devices", "root")
    disk = read(chain_of(reader_of(staging, repository), manifest.disk), 0, manifest.disk_bytes)
    assert disk == b"".join(byte * BLOCK for byte in (b"a", b"\0", b"b", b"\0"))


def test_the_rest_of_the_repository_opens():
    repository = Repository(FolderBucket(RELEASED / "repository"))
    assert [(use.name, use.snapshot) for use in repository.namings()] == [("ready", "snap-1")]
    assert repository.manifest("snap-1").snapshot.name == "ready"
    assert repository.manifest("paused-1").sandbox.portable
    template = repository.get(Template, f"{template_folder('app:1')}/x86_64")
    assert (template.id, template.startup.start, template.vcpu) == (
        "tpl-c3528d0b9a41a475",
        "serve",
        2,
    )
    assert repository.get(Filesystem, filesystem_key("a step")) == template.image.filesystem
    working_set = repository.get(WorkingSet, "working-sets/snap-1.disk")
    assert Extents.from_bytes(working_set.blocks).blocks().tolist() == [0, 2]
    assert repository.sweep().layers == {"layer-1"}
