"""E2B's network rules, as an egress policy."""

from typing import Any

from aenv_broker.egress import Default, Egress, names_among, ranges_among
from aenv_broker.errors import InvalidRequest
from aenv_gateway.control.bodies import EgressRules, NetworkUpdate

_EVERYWHERE = "0.0.0.0/0"
_EVERYWHERE_IN_IPV6 = "::/0"  # which guests do not have


def egress_at_start(rules: EgressRules, allow_internet_access: bool | None) -> Egress | None:
    """Programs pass on `true` as a default of their own, so it opens nothing that is closed."""
    if allow_internet_access is None and not (rules.allow_out or rules.deny_out):
        return None
    return egress_of(rules, "closed" if allow_internet_access is False else "node")


def egress_after(update: NetworkUpdate) -> Egress:
    defaults: dict[bool | None, Default] = {True: "open", False: "closed", None: "node"}
    return egress_of(update, defaults[update.allow_internet_access])


def egress_of(rules: EgressRules, default: Default) -> Egress:
    """To E2B, an allow list alone closes nothing. Here it opens nothing else, either."""
    deny = [entry for entry in rules.deny_out or () if entry != _EVERYWHERE_IN_IPV6]
    allow = rules.allow_out or ()
    if default == "node" and _EVERYWHERE in allow:
        default = "open"  # so that names resolve too
    egress = Egress(allow=allow, deny=deny, default=default)
    if not names_among(egress.allow):
        return egress
    if egress.otherwise_open and not egress.deny:
        raise InvalidRequest(f"names in allowOut restrict nothing until denyOut has {_EVERYWHERE}")
    servers = map(str, ranges_among(Egress(allow=rules.dns_servers or ()).allow))
    return Egress(allow=(*egress.allow, *servers), deny=egress.deny, default=egress.default)


def as_written(rules: EgressRules) -> dict[str, Any]:
    return rules.model_dump(include=set(EgressRules.model_fields), by_alias=True, exclude_none=True)
