"""The layers under a machine, which grow with each capture and shrink with each compaction."""

from datetime import UTC, datetime

from aenv_workers.store.formats import Layers, Manifest
from aenv_workers.store.snapshots import SnapshotStore


class MachineLayers:
    """They are pinned in `pins`, as are those that its VMM may still read."""

    def __init__(self, store: SnapshotStore, state: Manifest) -> None:
        self.state = state
        self.pins = store.pin(state.layers)
        self.sealed_bytes = 0
        self.began_changed = not set(state.disk).issubset(state.template_layers)
        """Whether its disk had been written to before its VMM started."""
        self.remapped: Layers = ()
        """The chain of memory that its VMM was last given, after the first."""
        self._kept_to_the_end = state.memory
        self._staging = store.staging
        self._unreported_bytes = 0

    def keep_to_the_end(self, layers: Layers) -> None:
        self.pins.add(layers)
        self._kept_to_the_end += layers

    def add_memory(self, layer: str) -> None:
        self._extend(memory=(*self.state.memory, layer))

    def set_disk(self, layers: Layers) -> None:
        self.sealed_bytes += self._extend(disk=layers)

    def as_snapshot(self, snapshot: str, device_state: bytes) -> Manifest:
        added, self._unreported_bytes = self._unreported_bytes, 0
        facts = {"id": snapshot, "created_at": datetime.now(UTC), "device_state": device_state}
        self.state = self.state.model_copy(update={**facts, "added_bytes": added})
        return self.state

    @property
    def in_use(self) -> set[str]:
        return {*self.state.layers, *self._kept_to_the_end, *self.remapped}

    def _extend(self, **chains: Layers) -> int:
        """Returns the size of what is new."""
        pinned = self.pins.layers
        new = [layer for chain in chains.values() for layer in chain if layer not in pinned]
        own = *self.state.own_layers, *new
        self.state = self.state.model_copy(update={**chains, "own_layers": own})
        self.pins.add(new)
        self._unreported_bytes += (added := sum(map(self._staging.data_size, new)))
        return added
