"""The nftables rules inside a slot's namespace, where nothing done to the host's can loosen them.

Only parsed addresses and numbers are written into a script. Names never are.
"""

from dataclasses import dataclass
from functools import lru_cache
from ipaddress import IPv4Network, collapse_addresses

from aenv_broker.egress import OpenRange
from aenv_workers.network.addresses import GATEWAY, GUEST, UPLINK, Pair
from aenv_workers.network.protected import Protected
from aenv_workers.system.tap import TAP

_TABLE = "inet aenv"
_NEW_CONNECTIONS = "200/second burst 2000 packets"  # closed ones linger in the host's table
_TO_THE_RESOLVER = "500/second burst 500 packets"


def frame(pair: Pair, max_connections: int) -> str:
    """What never changes. Until `Verdicts` are added, it lets nothing through."""
    return f"""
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


@dataclass(frozen=True)
class Verdicts:
    """Every packet is judged, not only a connection's first, so a change cuts what it forbids."""

    protected: Protected
    allowed: frozenset[IPv4Network]
    denied: frozenset[IPv4Network]
    otherwise_open: bool

    def script(self) -> str:
        return self._chain("outbound", "daddr", "dport") + self._chain("inbound", "saddr", "sport")

    def _chain(self, chain: str, peer: str, port: str) -> str:
        protected, if_closed = self.protected, f"{chain}_closed"
        exceptions = [f"{as_match(each, peer, port)} return" for each in protected.opened]
        rules = [
            f"ip {peer} {protected.guests} goto refuse",
            f"ip {peer} {as_set(protected.closed)} jump {if_closed}",
        ]
        if self.allowed:
            rules.append(f"ip {peer} {as_set(self.allowed)} return")
        if self.denied:
            rules.append(f"ip {peer} {as_set(self.denied)} goto refuse")
        if not self.otherwise_open:
            rules.append("goto refuse")
        return _replacing(if_closed, [*exceptions, "goto refuse"]) + _replacing(chain, rules)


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
