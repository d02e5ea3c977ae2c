"""Whether the node's guests have the way out that they are meant to, and so which work it takes."""

import logging
import math
import time
from contextlib import suppress
from pathlib import Path

from aenv_broker.egress import Egress
from aenv_broker.errors import NoNetwork
from aenv_broker.settings import NetworkSettings

log = logging.getLogger(__name__)

_CLOSED = Egress(default="closed")


class WayOut:
    def __init__(self, settings: NetworkSettings, proof: Path) -> None:
        self.fault: str | None = None
        """Why there is none now. A node whose networks are turned off never has a fault."""
        self._configured = settings.default_egress
        self._proof = proof
        self._is_expected = not settings.enabled or proof.exists()
        self._last_fault = -math.inf, ""

    @property
    def default_egress(self) -> Egress:
        """For work that names no policy. Such work still runs on a laptop without root."""
        return Egress(default=self._configured) if self._is_expected else _CLOSED

    def expect(self) -> None:
        """The host has shown that it has a network to give. Later workers remember that."""
        if not self._is_expected:
            with suppress(OSError):  # on a full disk only this one does
                self._proof.touch()
        self._is_expected = True

    def note(self, fault: str | None) -> None:
        if fault and fault != self.fault:
            log.warning("guests have no way out: %s", fault)
        elif self.fault and not fault:
            log.info("guests have a way out again")
        if lasting := fault or self.fault:
            self._last_fault = time.monotonic(), lasting
        self.fault = fault

    def grant(self, asked: Egress | None) -> Egress:
        """The policy that a request means on this node. Raises `NoNetwork`."""
        egress = asked.given(self._configured) if asked else self.default_egress
        if egress.needs_network:
            self.require()
        return egress

    def require(self, since: float = math.inf) -> None:
        """Raises `NoNetwork` if there is a fault, or has been one since that monotonic time."""
        seen_at, last = self._last_fault
        if self.fault:
            raise NoNetwork(
                f"it needs a network, and its node has none to give: {self.fault}. "
                "Work whose egress is closed still runs there"
            )
        if seen_at >= since:
            raise NoNetwork(f"its node was without a network for a time: {last}")
