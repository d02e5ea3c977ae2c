"""One slot's policy, kept in step with its rules. Changes block, and may come from any thread."""

import threading
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from ipaddress import IPv4Address, IPv4Network
from pathlib import Path

from aenv_broker.egress import Egress, matches, names_among, ranges_among
from aenv_workers.network.addresses import STAND_INS, Pair
from aenv_workers.network.namespace import Namespace, set_sysctl
from aenv_workers.network.programs import apply_rules
from aenv_workers.network.protected import Protected
from aenv_workers.network.slot_rules import Verdicts, frame

MAX_LOOKUPS = 1024


class Policy:
    """What an `Egress` means for a name."""

    def __init__(self, egress: Egress) -> None:
        self.egress = egress
        self.otherwise_open = egress.otherwise_open
        self.allowed_ranges, self.denied_ranges = map(ranges_among, (egress.allow, egress.deny))
        self._allowed, self._denied = map(names_among, (egress.allow, egress.deny))

    def allows(self, name: str) -> bool:
        return matches(name, self._allowed)

    def denies(self, name: str) -> bool:
        return matches(name, self._denied)

    def may_resolve(self, name: str, aliases: Sequence[str] = ()) -> bool:
        """An allowed name may lead anywhere. No other may lead through a denied one."""
        if self.allows(name):
            return True
        denied = (self.denies(each) and not self.allows(each) for each in (name, *aliases))
        return self.otherwise_open and not any(denied)


class Lookups:
    """The addresses that a guest was last given for each name. A file keeps them for a restart."""

    def __init__(self, file: Path) -> None:
        self._file = file
        self._oldest_first: dict[tuple[str, IPv4Address], None] = {}
        self._lines = 0
        self._noting = threading.Lock()  # the event loop reads while a thread adds

    def load(self) -> None:
        with suppress(FileNotFoundError):
            for line in self._file.read_text().splitlines():
                self._lines += 1
                with suppress(ValueError):  # cut short by a full disk
                    address, name, _end = line.split(" ")
                    self._note(name, IPv4Address(address))

    def add(self, name: str, addresses: Iterable[IPv4Address]) -> None:
        with self._noting:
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

    def names(self, address: IPv4Address) -> list[str]:
        """The latest first."""
        with self._noting:
            return [name for name, at in reversed(self._oldest_first) if at == address]

    def discard(self) -> None:
        self._file.unlink(missing_ok=True)

    def _note(self, name: str, address: IPv4Address) -> bool:
        is_new = self._oldest_first.pop((name, address), True) is not None
        self._oldest_first[name, address] = None
        if len(self._oldest_first) > MAX_LOOKUPS:
            del self._oldest_first[next(iter(self._oldest_first))]
        return is_new


class Gate:
    def __init__(
        self, namespace: Namespace, lookups: Lookups, egress: Egress, protected: Protected
    ) -> None:
        self.policy = Policy(egress)
        self.protected = protected
        self._namespace = namespace
        self._lookups = lookups
        self._in_force: Verdicts | None = None
        self._changing = threading.Lock()
        self._closed = False

    def install(self, pair: Pair, max_connections: int) -> None:
        with self._changing:
            self._enforce(self.policy, self.protected, frame(pair, max_connections, self.protected))
            with self._namespace.entered():
                # Or a late retransmission would count as invalid, and reset a healthy connection.
                set_sysctl("netfilter/nf_conntrack_tcp_be_liberal", 1)

    def set_egress(self, egress: Egress) -> None:
        with self._changing:
            self._enforce(Policy(egress), self.protected)

    def protect(self, protected: Protected) -> None:
        with self._changing:
            self._enforce(self.policy, protected)

    def admit(self, name: str, addresses: Sequence[IPv4Address]) -> None:
        """Note an answer. If the policy allows the name, its addresses are open on return."""
        with self._changing:
            if not self._closed:
                self._lookups.add(name, addresses)
                allowed = self._in_force.allowed if self._in_force else frozenset()
                if self.policy.allows(name) and not allowed.issuperset(map(IPv4Network, addresses)):
                    self._enforce(self.policy, self.protected)

    def names_of(self, address: IPv4Address) -> list[str]:
        """Those that the guest was given it for, and may still look up. It does not block."""
        names = filter(self.policy.may_resolve, self._lookups.names(address))
        return [name for name in names if not self.protected.is_a_service(name)]

    def close(self) -> None:
        with self._changing:
            self._closed = True
            self._lookups.discard()

    def _enforce(self, policy: Policy, protected: Protected, preamble: str = "") -> None:
        # What a stand-in leads to is unknown, so it may be in a denied range.
        unknown = [STAND_INS] if policy.denied_ranges and protected.proxy else []
        verdicts = Verdicts(
            protected,
            allowed=self._lookups.addresses(policy.allows).union(policy.allowed_ranges),
            denied=self._lookups.addresses(policy.denies).union(policy.denied_ranges, unknown),
            otherwise_open=policy.otherwise_open,
        )
        if verdicts != self._in_force and not self._closed:
            with self._namespace.entered():
                apply_rules(preamble + verdicts.script())
        self.policy, self.protected, self._in_force = policy, protected, verdicts
