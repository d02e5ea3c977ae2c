"""Making, finding and undoing what the kernel holds for a slot. It all blocks."""

import errno
import itertools
import os
import secrets
from contextlib import ExitStack
from dataclasses import dataclass

from aenv_broker.egress import Egress
from aenv_broker.errors import NoCapacity
from aenv_broker.settings import Settings
from aenv_workers.network import links
from aenv_workers.network.addresses import UPLINK, Footprint, Pair
from aenv_workers.network.gate import Gate, Lookups
from aenv_workers.network.namespace import Namespace
from aenv_workers.network.protected import Protected
from aenv_workers.network.relay import Relay
from aenv_workers.network.resolver import Resolver
from aenv_workers.system.files import open_fd
from aenv_workers.system.tap import TAP

_COUNTERS_BYTES = 4096


@dataclass(frozen=True, eq=False)
class SlotParts:
    namespace: Namespace
    resolver: Resolver
    pair: Pair | None
    gate: Gate | None
    undo: ExitStack
    counters: int
    """The namespace's /proc/net/dev."""
    relay: Relay | None = None

    @property
    def servers(self) -> list[Resolver | Relay]:
        return [self.resolver, self.relay] if self.relay else [self.resolver]

    def is_unused(self) -> bool:
        """Only a guest's frames can leave anything in a slot: connections, lookups or a trace."""
        received = os.pread(self.counters, _COUNTERS_BYTES, 0).partition(f"{TAP}:".encode())[2]
        return received.split()[:4] == [b"0"] * 4  # bytes, packets, errors, drops


class SlotFactory:
    def __init__(self, settings: Settings, footprint: Footprint) -> None:
        self.protected: Protected | None = None
        """While there is none, slots get no uplink."""
        self._settings = settings
        self._footprint = footprint
        self._numbers = itertools.count(secrets.randbits(32))  # so workers seldom try each other's

    def make(self, egress: Egress) -> SlotParts:
        with ExitStack() as undo:
            namespace = Namespace.new()
            undo.callback(namespace.close)
            with namespace.entered():
                links.make_tap()
            return self._complete(namespace, None, egress, undo)

    def find(self, pid: int, egress: Egress) -> SlotParts:
        with ExitStack() as undo:
            namespace = Namespace(f"/proc/{pid}/ns/net")
            undo.callback(namespace.close)
            with namespace.entered():
                if not links.exists(TAP):
                    raise OSError(errno.ENODEV, f"process {pid} is not in a slot's namespace")
                pair = links.uplink_pair()
            return self._complete(namespace, pair, egress, undo)

    def _complete(
        self, namespace: Namespace, found: Pair | None, egress: Egress, undo: ExitStack
    ) -> SlotParts:
        megabytes = self._settings.limits.network_mb_per_second
        bytes_per_second = megabytes and megabytes * 2**20
        with namespace.entered():
            resolver = Resolver()
            undo.callback(resolver.close)
            counters = undo.enter_context(open_fd("/proc/thread-self/net/dev", os.O_RDONLY))
            if not (protected := self.protected):
                if found:
                    links.delete(UPLINK)
                links.make_dead_end()
                return SlotParts(namespace, resolver, None, None, undo.pop_all(), counters)
            if relay := Relay(bytes_per_second) if protected.proxy else None:
                undo.callback(relay.close)

        pair = found or self._claim(namespace)
        undo.callback(links.delete, pair.link)
        file = self._footprint.folder / pair.link
        lookups = Lookups(file)
        gate = Gate(namespace, lookups, egress, protected)
        undo.callback(gate.close)
        undo.callback(links.forget_connections, pair.slot)  # while the address is still ours
        if found:
            lookups.load()
        else:
            file.write_bytes(b"")
        gate.install(pair, self._settings.network.max_connections)
        if not found:
            links.bring_up_host_end(pair)
            with namespace.entered():
                links.bring_up_uplink(pair, bytes_per_second)
        return SlotParts(namespace, resolver, pair, gate, undo.pop_all(), counters, relay)

    def _claim(self, namespace: Namespace) -> Pair:
        addresses, first = self._settings.network.address_range, next(self._numbers)
        for number in range(first, first + addresses.num_addresses // 2):
            pair = Pair.within(addresses, number)
            if links.claim(pair, self._footprint.group, namespace):
                return pair
        raise NoCapacity(f"every address of network.address_range {addresses} is in use")
