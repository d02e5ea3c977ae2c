"""What a machine needs from, and inherits from, the snapshot that it starts as."""

from aenv_broker.egress import Egress
from aenv_broker.errors import IncompatibleSnapshot
from aenv_workers.sandboxes.host import Host
from aenv_workers.storage.block_calls import Lineage
from aenv_workers.storage.formats import Manifest
from aenv_workers.storage.repository import BOOTED, FORKED, PAUSED, TAKEN


def require_compatible(host: Host, state: Manifest) -> None:
    if state.platform != host.vmm.platform:
        raise IncompatibleSnapshot(
            f"{state.id} was made by {state.platform}, and this node runs {host.vmm.platform}"
        )


def was_used(state: Manifest) -> bool:
    """It is of a sandbox, so its guest may have been left in no state to start."""
    return state.purpose in (TAKEN, PAUSED, FORKED)


def grant_egress(host: Host, asked: Egress | None, *, has_nic: bool) -> Egress:
    """The policy that a request means for a machine that exists, or is saved."""
    egress = host.networks.way_out.grant(asked)
    if asked and egress.needs_network and host.settings.network.enabled and not has_nic:
        raise IncompatibleSnapshot("it began on a node without root, and so has no network card")
    return egress


def require_network(host: Host, kept: Egress | None, *, has_nic: bool) -> None:
    """For a policy that is carried over. A machine with no network card has nothing to lose."""
    if has_nic:
        host.networks.way_out.grant(kept)


def lineage_of(state: Manifest) -> Lineage:
    """Only what is restored again and again is worth a working set of its own."""
    if state.purpose in (TAKEN, BOOTED):
        return Lineage(snapshot=state.id, origin=state.origin)
    return Lineage(origin=state.origin if state.purpose == PAUSED else None)


def descendant_of(state: Manifest) -> Manifest:
    origin = lineage_of(state).snapshot or state.origin
    return state.model_copy(
        update={"origin": origin, "template": None, "snapshot": None, "sandbox": None}
    )
