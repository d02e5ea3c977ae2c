"""What differs between Firecracker releases: which are safe to use, and how their API is spelt."""

import re
from typing import NamedTuple, Self

from aenv_broker.errors import SetupError


class Version(NamedTuple):
    major: int
    minor: int
    patch: int

    @classmethod
    def parse(cls, text: str) -> Self:
        """Read the output of `firecracker --version` or `jailer --version`, or a bare version."""
        match = re.search(r"^(?:Firecracker |Jailer )?v?(\d+)\.(\d+)\.(\d+)", text, re.MULTILINE)
        if match is None:
            raise SetupError(
                f"found no Firecracker version in {text[:200]!r}: install Firecracker {RECOMMENDED}"
            )
        return cls(*map(int, match.groups()))

    def __str__(self) -> str:
        return f"{self.major}.{self.minor}.{self.patch}"

    def refusal(self) -> str | None:
        """Why we will not use this release, and what to do about it. None if it is fine."""
        for first, fixed, flaw in _FLAWS:
            if first <= self < fixed:
                return f"Firecracker {self} {flaw}: install {RECOMMENDED}"
        return None

    def load_fields(self) -> dict[str, bool]:
        """Fields of `PUT /snapshot/load` that track dirty pages, which a snapshot forgets to do."""
        return {"track_dirty_pages" if self >= (1, 13) else "enable_diff_snapshots": True}

    def balloon_fields(self) -> dict[str, bool]:
        """Fields of `PUT /balloon` that let a guest hand back the memory it frees."""
        return {"free_page_reporting": True} if self >= (1, 14) else {}


RECOMMENDED = Version(1, 15, 1)

# The first release with a flaw, the first without it, and the flaw.
_FLAWS = (
    ((0, 0, 0), (1, 12, 0), "is older than 1.12, the oldest that aenv can drive"),
    ((1, 12, 0), (1, 12, 1), "lets a slow disk starve vsock and the other devices"),
    ((1, 14, 0), (1, 14, 2), "corrupts diff snapshots of guests with more than 3 GiB"),
    ((1, 16, 0), (1, 16, 2), "hangs every new vsock connection after a pause and resume"),
)
