"""What earlier releases stored must go on opening. Never regenerate a `version_N` folder."""

from pathlib import Path

import pytest

from aenv_broker.models import SandboxInfo, SnapshotInfo
from aenv_workers.storage.buckets.folder import FolderBucket
from aenv_workers.storage.extents import BLOCK, Extents
from aenv_workers.storage.formats import Filesystem, Template, WorkingSet
from aenv_workers.storage.repository import Repository, filesystem_key, template_folder
from tests.support.reading import read, reader_of, stack_of

VERSION_1, VERSION_2 = (Path(__file__).with_name(f"version_{n}") for n in (1, 2))


@pytest.mark.parametrize("folder", [VERSION_1, VERSION_2], ids=["1", "2"])
def test_a_snapshot_opens(staging, folder):
    repository = Repository(FolderBucket(folder))
    manifest = repository.manifest("snap-1")
    assert (manifest.device_state, manifest.defaults.user) == (b"\xff\xfe devices", "root")
    disk = read(stack_of(reader_of(staging, repository), manifest.disk), 0, manifest.disk_bytes)
    assert disk == b"".join(byte * BLOCK for byte in (b"a", b"\0", b"b", b"\0"))


def test_the_rest_of_a_version_2_repository_opens():
    repository = Repository(FolderBucket(VERSION_2))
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


def test_version_1_records_open():
    sandbox = SandboxInfo.model_validate_json((VERSION_1 / "sandbox.json").read_bytes())
    snapshot = SnapshotInfo.model_validate_json((VERSION_1 / "snapshot.json").read_bytes())
    assert (sandbox.state, sandbox.saved_as, snapshot.name) == ("paused", snapshot.id, "ready")
