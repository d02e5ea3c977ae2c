"""A handle on a snapshot."""

from aenv_broker.models import SnapshotInfo
from aenv_client._transport.session import Session, unchanged
from aenv_client.operation import Operation
from aenv_tasks import catalog
from aenv_tasks.catalog import StoredSnapshotRequest


class Snapshot:
    """Pass it, its id or its name to `Fleet.create` to restore it."""

    def __init__(self, session: Session, info: SnapshotInfo) -> None:
        self.id = info.id
        self.name = info.name
        self.info = info
        """As it was when this handle was made."""
        self._session = session
        self._request = StoredSnapshotRequest(snapshot=info.id)

    def __repr__(self) -> str:
        return f"<Snapshot {self.id}>"

    def uploaded(self) -> Operation[SnapshotInfo]:
        """Ends when the snapshot is in the repository."""
        return self._session.submit(catalog.AWAIT_UPLOAD, self._request, self.info.node, unchanged)

    def delete(self) -> Operation[SnapshotInfo]:
        """Sandboxes that were restored from it carry on."""
        task = catalog.DELETE_SNAPSHOT
        return self._session.submit(task, self._request, self.info.node, unchanged)
