"""One slot's policy, kept in step with its rules. Changes block, and may come from any thread."""

import threading
from collections.abc import Sequence
from ipaddress import IPv4Address, IPv4Network

from aenv_broker.egress import Egress
from aenv_workers.network.addresses import Pair
from aenv_workers.network.lookups import Lookups
from aenv_workers.network.namespace import Namespace, set_sysctl
from aenv_workers.network.policy import Policy
from aenv_workers.network.programs import apply_rules
from aenv_workers.network.protected import Protected
from aenv_workers.network.slot_rules import Verdicts, frame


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
            self._enforce(self.policy, self.protected, frame(pair, max_connections))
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

    def close(self) -> None:
        with self._changing:
            self._closed = True
            self._lookups.discard()

    def _enforce(self, policy: Policy, protected: Protected, preamble: str = "") -> None:
        verdicts = Verdicts(
            protected,
            allowed=self._lookups.addresses(policy.allows).union(policy.allowed_ranges),
            denied=self._lookups.addresses(policy.denies).union(policy.denied_ranges),
            otherwise_open=policy.otherwise_open,
        )
        if verdicts != self._in_force and not self._closed:
            with self._namespace.entered():
                apply_rules(preamble + verdicts.script())
        self.policy, self.protected, self._in_force = policy, protected, verdicts
