"""E2B's network rules, as an egress policy."""

from typing import Any

from aenv_broker.egress import Egress, names_among, ranges_among
from aenv_broker.errors import InvalidRequest
from aenv_gateway.control.bodies import EgressRules

_EVERYWHERE = "0.0.0.0/0"
_EVERYWHERE_IN_IPV6 = "::/0"  # which guests do not have


def egress_of(rules: EgressRules, allow_internet_access: bool | None) -> Egress:
    """To E2B, an allow list alone closes nothing."""
    deny = [entry for entry in rules.deny_out or () if entry != _EVERYWHERE_IN_IPV6]
    egress = Egress(
        allow=rules.allow_out or (),
        deny=deny,
        default="closed" if allow_internet_access is False else "open",
    )
    if not names_among(egress.allow):
        return egress
    if egress.otherwise_open and not egress.deny:
        raise InvalidRequest(f"names in allowOut restrict nothing until denyOut has {_EVERYWHERE}")
    servers = map(str, ranges_among(Egress(allow=rules.dns_servers or ()).allow))
    return Egress(allow=(*egress.allow, *servers), deny=egress.deny, default=egress.default)


def as_written(rules: EgressRules) -> dict[str, Any]:
    return rules.model_dump(include=set(EgressRules.model_fields), by_alias=True, exclude_none=True)
