"""How the things that a node puts on its host are known to be that node's."""

import hashlib
import os
from dataclasses import dataclass
from pathlib import Path

from aenv_workers.layout import NodeLayout


@dataclass(frozen=True)
class Footprint:
    folder: Path
    """It exists from before the first change to the host until after the last is undone."""
    group: int
    """Of its links."""

    @classmethod
    def of(cls, layout: NodeLayout) -> "Footprint":
        digest = hashlib.sha256(os.fsencode(layout.folder.resolve())).digest()
        return cls(layout.folder / "network", int.from_bytes(digest[:4]) >> 2 | 1 << 30)

    @property
    def name(self) -> str:
        """Of its table, and on its rules in other firewalls."""
        return f"aenv-{self.group:08x}"
