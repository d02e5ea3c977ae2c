"""How much a cache may hold, on a disk that snapshots and running guests need more."""

import shutil
from dataclasses import dataclass
from pathlib import Path


@dataclass(frozen=True)
class Allowance:
    folder: Path
    capacity: int
    reserve: int
    share: float
    """Of what would be free beyond the reserve, if the cache were empty."""

    def given(self, used: int) -> float:
        try:
            spare = shutil.disk_usage(self.folder).free + used - self.reserve
        except OSError:
            return 0
        return max(0, min(self.capacity, spare * self.share))
