"""What earlier releases stored must go on opening. Never regenerate a `version_N` folder."""

from pathlib import Path

from aenv_broker.models import SandboxInfo, SnapshotInfo
from aenv_workers.storage.extents import BLOCK
from aenv_workers.storage.layers import LayerReader
from aenv_workers.storage.repository import Repository
from aenv_workers.storage.stack import Stack

VERSION_1 = Path(__file__).with_name("version_1")


def test_a_version_1_snapshot_opens(staging):
    repository = Repository(VERSION_1)
    manifest = repository.manifest("snap-1")
    assert (manifest.device_state, manifest.defaults.user) == (b"\xff\xfe devices", "root")

    stack, disk = Stack.empty(LayerReader(staging, repository)), bytearray(manifest.disk_bytes)
    for layer in manifest.disk:
        stack = stack.under(layer)
    stack.read_into(memoryview(disk), 0)
    assert disk == b"".join(byte * BLOCK for byte in (b"a", b"\0", b"b", b"\0"))


def test_version_1_records_open():
    sandbox = SandboxInfo.model_validate_json((VERSION_1 / "sandbox.json").read_bytes())
    snapshot = SnapshotInfo.model_validate_json((VERSION_1 / "snapshot.json").read_bytes())
    assert (sandbox.state, sandbox.saved_as, snapshot.name) == ("paused", snapshot.id, "ready")
