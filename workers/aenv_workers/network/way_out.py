"""Whether guests have the way out that they are meant to, and so which work the node takes."""

import math

from aenv_broker.egress import Egress
from aenv_broker.errors import NoNetwork
from aenv_broker.schema import Model
from aenv_broker.settings import NetworkSettings
from aenv_workers.network.protected import Protected

_CLOSED = Egress(default="closed")


class HostNetwork(Model):
    """What the lead worker has found, and tells the others."""

    revision: int = 0
    provides_nic: bool = False
    protected: Protected | None = None
    """While there is none, slots get no uplink."""
    is_expected: bool = False
    """The host has shown that it has a network to give, or is not meant to."""
    nameservers_are_silent: bool = False
    fault: str | None = None
    """Why there is no way out now. A node whose networks are turned off never has a fault."""
    last_fault: tuple[float, str] | None = None
    """With the monotonic time at which it was last seen."""


class WayOut:
    def __init__(self, settings: NetworkSettings) -> None:
        self.host = HostNetwork()
        self._configured = settings.default_egress
        self._usual = Egress(default=self._configured)

    @property
    def fault(self) -> str | None:
        return self.host.fault

    @property
    def default_egress(self) -> Egress:
        """For work that names no policy. Such work still runs on a laptop without root."""
        return self._usual if self.host.is_expected else _CLOSED

    def grant(self, asked: Egress | None) -> Egress:
        """The policy that a request means on this node. Raises `NoNetwork`."""
        egress = asked.given(self._configured) if asked else self.default_egress
        if egress.needs_network:
            self.require()
        return egress

    def require(self, since: float = math.inf) -> None:
        """Raises `NoNetwork` if there is a fault, or has been one since that monotonic time."""
        if self.fault:
            raise NoNetwork(
                f"it needs a network, and its node has none to give: {self.fault}. "
                "Work whose egress is closed still runs there"
            )
        if (last := self.host.last_fault) and last[0] >= since:
            raise NoNetwork(f"its node was without a network for a time: {last[1]}")
