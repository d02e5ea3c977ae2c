"""What an `Egress` means for a name."""

from collections.abc import Sequence

from aenv_broker.egress import Egress, names_among, ranges_among


class Policy:
    def __init__(self, egress: Egress) -> None:
        self.egress = egress
        self.otherwise_open = egress.otherwise_open
        self.allowed_ranges, self.denied_ranges = map(ranges_among, (egress.allow, egress.deny))
        self._allowed, self._denied = map(names_among, (egress.allow, egress.deny))

    def allows(self, name: str) -> bool:
        return _matches(name, self._allowed)

    def denies(self, name: str) -> bool:
        return _matches(name, self._denied)

    def may_resolve(self, name: str, aliases: Sequence[str] = ()) -> bool:
        """An allowed name may lead anywhere. No other may lead through a denied one."""
        if self.allows(name):
            return True
        denied = (self.denies(each) and not self.allows(each) for each in (name, *aliases))
        return self.otherwise_open and not any(denied)


def _matches(name: str, patterns: frozenset[str]) -> bool:
    labels = name.split(".")
    parents = (".".join(labels[start:]) for start in range(1, len(labels)))
    return name in patterns or any(f"*.{parent}" in patterns for parent in parents)
