"""A node's own table on the host: NAT, and a second guard of the host and of other guests."""

from contextlib import suppress
from pathlib import Path

from aenv_broker.settings import NetworkSettings
from aenv_workers.network.addresses import LINK_PREFIX
from aenv_workers.network.footprint import Footprint
from aenv_workers.network.programs import apply_rules, run_program
from aenv_workers.network.slot_rules import as_set

_USUAL_TABLE = 262_144
_LINGER_SECONDS = 120


def install(footprint: Footprint, settings: NetworkSettings) -> None:
    group, opened = footprint.group, settings.open_ranges
    unless_opened = f"ip daddr != {as_set(opened)}" if opened else ""
    apply_rules(f"""
        {_removal(footprint)}
        table inet {footprint.name} {{
            counter probes {{}}
            chain probed {{
                type filter hook postrouting priority srcnat - 1
                iifname "{footprint.name}" counter name probes drop
            }}
            chain refuse {{
                meta l4proto tcp reject with tcp reset
                reject with icmpx type admin-prohibited
            }}
            chain input {{
                type filter hook input priority filter - 1
                iifgroup {group} meta nfproto != ipv4 drop
                iifgroup {group} fib daddr . iif type local goto refuse
                iifgroup {group} {unless_opened} goto refuse
            }}
            chain forward {{
                type filter hook forward priority filter - 1
                iifname "{LINK_PREFIX}*" oifname "{LINK_PREFIX}*" goto refuse
                oifgroup {group} ct state != {{ established, related }} drop
                iifgroup {group} ct state invalid drop
                iifgroup {group} ct state new limit rate over {_new_connections()} goto refuse
            }}
            chain leaving_as {{
                type nat hook postrouting priority srcnat
                iifgroup {group} masquerade
            }}
        }}
    """)


def are_installed(footprint: Footprint) -> bool:
    with suppress(OSError):
        return "masquerade" in run_program(
            "nft", "list", "chain", "inet", footprint.name, "leaving_as"
        )
    return False


def remove(footprint: Footprint) -> None:
    apply_rules(_removal(footprint))


def _new_connections() -> str:
    """Closed ones linger in the host's table, where all guests together may take half the room."""
    room = _USUAL_TABLE
    with suppress(OSError):  # until the first rule has loaded the module
        room = int(Path("/proc/sys/net/netfilter/nf_conntrack_max").read_text()) or room
    return f"{max(1, room // 4 // _LINGER_SECONDS)}/second burst {room // 4} packets"


def _removal(footprint: Footprint) -> str:
    return f"add table inet {footprint.name}\ndelete table inet {footprint.name}\n"
