"""The nftables rules inside a slot's namespace, where nothing done to the host's can loosen them.

Only parsed addresses and numbers are written into a script. Names never are.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import lru_cache
from ipaddress import IPv4Network, collapse_addresses

from aenv_broker.egress import OpenRange
from aenv_workers.network.addresses import GATEWAY, GUEST, RELAY_PORT, STAND_INS, UPLINK, Pair
from aenv_workers.network.protected import Protected
from aenv_workers.system.tap import TAP

MAX_RELAYED = 512
"""A guest's connections through a proxy, each of which takes some of the worker's memory."""

_TABLE = "inet aenv"
_MEANT = "ct original ip daddr"
_NEW_CONNECTIONS = "200/second burst 2000 packets"  # closed ones linger in the host's table
_TO_THE_RESOLVER = "500/second burst 500 packets"


def frame(pair: Pair, max_connections: int, protected: Protected) -> str:
    """What never changes. Until `Verdicts` are added, it lets nothing through."""
    table = f"""
        add table {_TABLE}
        delete table {_TABLE}
        table {_TABLE} {{
            chain refuse {{
                meta l4proto tcp reject with tcp reset
                reject with icmpx type admin-prohibited
            }}
            chain outbound {{ goto refuse; }}
            chain inbound {{ goto refuse; }}
            chain arriving {{
                type filter hook prerouting priority raw
                meta nfproto != ipv4 drop
                ip hdrlength != 5 drop
                iifname "{TAP}" ip saddr != {GUEST} drop
            }}
            chain input {{
                type filter hook input priority filter; policy drop
                iifname != "{TAP}" drop
                ip daddr {GATEWAY} meta l4proto {{ tcp, udp }} th dport 53 goto resolver
                goto refuse
            }}
            chain resolver {{
                limit rate {_TO_THE_RESOLVER} accept
                drop
            }}
            chain output {{
                type filter hook output priority filter; policy drop
                oifname "{TAP}" accept
                ct state related accept
            }}
            chain forward {{
                type filter hook forward priority filter; policy drop
                iifname "{TAP}" oifname "{UPLINK}" goto leaving
                iifname != "{UPLINK}" drop
                meta l4proto icmp ct state related accept
                ct state established ct direction reply jump inbound
                ct state established ct direction reply accept
            }}
            chain leaving {{
                jump outbound
                goto passing
            }}
            chain passing {{
                ct state established,related accept
                ct state != new goto refuse
                meta l4proto != {{ tcp, udp, icmp }} goto refuse
                icmp type != echo-request goto refuse
                tcp flags & (syn | ack | fin | rst) != syn goto refuse
                limit rate over {_NEW_CONNECTIONS} goto refuse
                ct count over {max_connections} goto refuse
                accept
            }}
            chain leaving_as {{
                type nat hook postrouting priority srcnat
                oifname "{UPLINK}" snat ip to {pair.slot}
            }}
        }}
    """
    return table + _diversion(protected.opened) if protected.proxy else table


def _diversion(opened: tuple[OpenRange, ...]) -> str:
    """Only what the operator has opened is forwarded. Other TCP goes to the relay's port."""
    direct = "\n".join(f"{as_match(each)} return" for each in opened)
    return f"""
        table {_TABLE} {{
            chain diverting {{
                type nat hook prerouting priority dstnat
                iifname != "{TAP}" return
                ip daddr {GATEWAY} return
                {direct}
                meta l4proto tcp dnat ip to {GATEWAY}:{RELAY_PORT}
            }}
            chain only_opened {{
                {direct}
                goto refuse
            }}
            chain relayed {{ goto refuse; }}
            chain relaying {{
                jump relayed
                ct state new ct count over {MAX_RELAYED} goto refuse
                goto passing
            }}
        }}
        insert rule {_TABLE} leaving jump only_opened
        insert rule {_TABLE} input iifname "{TAP}" ct status dnat goto relaying
        insert rule {_TABLE} output ct status dnat ct state established jump relayed
        # The reset by which that rule tells the relay.
        insert rule {_TABLE} input iifname "lo" ct status dnat ct state related accept
    """


@dataclass(frozen=True)
class Verdicts:
    """Every packet is judged, not only a connection's first, so a change cuts what it forbids."""

    protected: Protected
    allowed: frozenset[IPv4Network]
    denied: frozenset[IPv4Network]
    otherwise_open: bool

    def script(self) -> str:
        script = self._direct("outbound", "daddr", "dport")
        script += self._direct("inbound", "saddr", "sport")
        return script + self._relayed() if self.protected.proxy else script

    def _direct(self, chain: str, peer: str, port: str) -> str:
        protected, if_closed = self.protected, f"{chain}_closed"
        exceptions = [f"{as_match(each, peer, port)} return" for each in protected.opened]
        rules = [
            f"ip {peer} {protected.guests} goto refuse",
            f"ip {peer} {as_set(protected.closed)} jump {if_closed}",
            *self._policy(f"ip {peer}"),
        ]
        if (proxy := protected.proxy) and proxy.addresses:
            its_own = f"ip {peer} {as_set(proxy.addresses)} tcp {port} {proxy.port}"
            rules.insert(0, f"{its_own} goto refuse")
        return _replacing(if_closed, [*exceptions, "goto refuse"]) + _replacing(chain, rules)

    def _relayed(self) -> str:
        """What is opened never comes here, so the proxy is no way to any closed address."""
        closed = f"{_MEANT} != {STAND_INS} {_MEANT} {as_set(self.protected.closed)} goto refuse"
        return _replacing("relayed", [closed, *self._policy(_MEANT)])

    def _policy(self, peer: str) -> Iterator[str]:
        if self.allowed:
            yield f"{peer} {as_set(self.allowed)} return"
        if self.denied:
            yield f"{peer} {as_set(self.denied)} goto refuse"
        if not self.otherwise_open:
            yield "goto refuse"


def _replacing(chain: str, rules: list[str]) -> str:
    added = "".join(f"add rule {_TABLE} {chain} {rule}\n" for rule in rules)
    return f"add chain {_TABLE} {chain}\nflush chain {_TABLE} {chain}\n{added}"


def as_match(opened: OpenRange, peer: str = "daddr", port: str = "dport") -> str:
    if not opened.ports:
        return f"ip {peer} {opened.addresses}"
    ports = "-".join(map(str, dict.fromkeys(opened.ports)))
    return f"ip {peer} {opened.addresses} meta l4proto {{ tcp, udp }} th {port} {ports}"


@lru_cache(maxsize=64)  # the closed ranges are the same for every slot
def as_set(ranges: tuple[IPv4Network, ...] | frozenset[IPv4Network]) -> str:
    return "{ " + ", ".join(map(str, collapse_addresses(ranges))) + " }"
