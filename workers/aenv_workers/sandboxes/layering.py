"""The layers that a live machine stands on, which grow with each capture."""

from datetime import UTC, datetime

from aenv_workers.storage.formats import Layers, Manifest
from aenv_workers.storage.store import SnapshotStore


class Layering:
    """They are pinned until `pins` is released."""

    def __init__(self, store: SnapshotStore, state: Manifest) -> None:
        self.state = state
        self.pins = store.pin(state.layers)
        self.sealed_bytes = 0
        self._staging = store.staging
        self._unreported_bytes = 0

    def add_memory(self, layer: str) -> None:
        self._extend(memory=(*self.state.memory, layer))

    def set_disk(self, layers: Layers) -> None:
        self.sealed_bytes += self._extend(disk=layers)

    def as_snapshot(self, snapshot: str, device_state: bytes) -> Manifest:
        added, self._unreported_bytes = self._unreported_bytes, 0
        facts = {"id": snapshot, "created_at": datetime.now(UTC), "device_state": device_state}
        self.state = self.state.model_copy(update={**facts, "added_bytes": added})
        return self.state

    def _extend(self, **stacks: Layers) -> int:
        """Returns the size of what is new."""
        before, self.state = self.state, self.state.model_copy(update=stacks)
        self.pins.add(new := set(self.state.layers).difference(before.layers))
        self._unreported_bytes += (added := sum(map(self._staging.data_size, new)))
        return added
