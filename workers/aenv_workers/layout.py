"""The files of one node."""

from dataclasses import dataclass
from pathlib import Path

from aenv_broker.home import Home


@dataclass(frozen=True)
class NodeLayout:
    folder: Path

    @classmethod
    def of(cls, home: Home, node: str) -> "NodeLayout":
        return cls(home.path / "nodes" / node)

    @property
    def lock_file(self) -> Path:
        return self.folder / "node.lock"

    @property
    def refusal_file(self) -> Path:
        """Why the node has no place in its fleet. It is not started again."""
        return self.folder / "refusal.json"

    @property
    def networked_file(self) -> Path:
        """It exists once the node's guests have had a way out."""
        return self.folder / "networked"

    @property
    def keeper_socket(self) -> Path:
        return self.folder / "keeper.sock"

    @property
    def block_socket(self) -> Path:
        return self.folder / "blocks.sock"

    @property
    def exports(self) -> Path:
        """The FUSE mount."""
        return self.folder / "exports"

    @property
    def devices(self) -> Path:
        """The ublk devices."""
        return self.folder / "devices"

    @property
    def cache(self) -> Path:
        return self.folder / "cache"

    @property
    def work(self) -> Path:
        """What clients have sent for pulls and builds, and the scratch of those."""
        return self.folder / "work"

    @property
    def records(self) -> Path:
        """Its sandboxes' records, for the next worker."""
        return self.folder / "records"

    @property
    def tops(self) -> Path:
        return self.folder / "tops"

    @property
    def staging(self) -> Path:
        return self.folder / "staging"

    @property
    def vms(self) -> Path:
        """A folder for each VMM process: its sockets, or its jail."""
        return self.folder / "vms"
