"""The addresses that a guest was last given for each name. They outlive the worker in a file."""

from collections.abc import Callable, Iterable
from contextlib import suppress
from ipaddress import IPv4Address, IPv4Network
from pathlib import Path

MAX_LOOKUPS = 1024


class Lookups:
    def __init__(self, file: Path) -> None:
        self._file = file
        self._oldest_first: dict[tuple[str, IPv4Address], None] = {}
        self._lines = 0

    def load(self) -> None:
        with suppress(FileNotFoundError):
            for line in self._file.read_text().splitlines():
                self._lines += 1
                with suppress(ValueError):  # cut short by a full disk
                    address, name, _end = line.split(" ")
                    self._note(name, IPv4Address(address))

    def add(self, name: str, addresses: Iterable[IPv4Address]) -> None:
        new = [(name, address) for address in addresses if self._note(name, address)]
        if not new:
            return
        self._lines += len(new)
        mode = "a"
        if self._lines > 2 * MAX_LOOKUPS:
            mode, new, self._lines = "w", list(self._oldest_first), len(self._oldest_first)
        # Without the file, a guest only has to look its names up again after a restart.
        with suppress(OSError), self._file.open(mode) as file:
            file.writelines(f"{address} {known} .\n" for known, address in new)

    def addresses(self, wanted: Callable[[str], bool]) -> frozenset[IPv4Network]:
        return frozenset(IPv4Network(at) for name, at in self._oldest_first if wanted(name))

    def discard(self) -> None:
        self._file.unlink(missing_ok=True)

    def _note(self, name: str, address: IPv4Address) -> bool:
        is_new = self._oldest_first.pop((name, address), True) is not None
        self._oldest_first[name, address] = None
        if len(self._oldest_first) > MAX_LOOKUPS:
            del self._oldest_first[next(iter(self._oldest_first))]
        return is_new
