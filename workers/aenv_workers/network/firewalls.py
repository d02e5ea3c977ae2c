"""The host's firewalls: the node's own table, and the others that a packet must also pass.

The node's table does NAT, and is a second guard of the host and of other guests. It also
lowers the segment size that each end of a connection offers, so that neither needs ICMP to learn of
a narrow path, and a guest need not know which host it is on.
"""

import json
import shlex
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from aenv_broker.egress import OpenRange
from aenv_broker.settings import NetworkSettings
from aenv_workers.network.addresses import LINK_PREFIX, Footprint
from aenv_workers.network.programs import apply_rules, run_program
from aenv_workers.network.protected import ProxyGuard
from aenv_workers.network.slot_rules import as_match, as_set
from aenv_workers.system.tools import find_program

_USUAL_CONNTRACK_MAX = 262_144
_LINGER_SECONDS = 120
_TCP_HEADERS_BYTES = 40
_NAMED_TARGETS = 8
_DOCKER_CHAIN = "DOCKER-USER"
_LINKS = f"{LINK_PREFIX}+"


def install_table(footprint: Footprint, settings: NetworkSettings) -> None:
    group, opened = footprint.group, map(OpenRange.parse, settings.open_ranges)
    exceptions = "\n".join(f"iifgroup {group} {as_match(each)} accept" for each in opened)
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
            chain clamp {{
                tcp option maxseg size set {settings.mtu - _TCP_HEADERS_BYTES}
            }}
            chain input {{
                type filter hook input priority filter - 1
                iifgroup {group} meta nfproto != ipv4 drop
                iifgroup {group} fib daddr . iif type local goto refuse
                {exceptions}
                iifgroup {group} goto refuse
            }}
            chain forward {{
                type filter hook forward priority filter - 1
                iifname "{LINK_PREFIX}*" oifname "{LINK_PREFIX}*" goto refuse
                oifgroup {group} ct state != {{ established, related }} drop
                iifgroup {group} ct state invalid drop
                iifgroup {group} ct state new limit rate over {_new_connections()} goto refuse
            }}
            chain segments {{
                type filter hook forward priority mangle
                iifgroup {group} tcp flags & syn == syn tcp option maxseg size set rt mtu goto clamp
                oifgroup {group} tcp flags & syn == syn tcp option maxseg size set rt mtu goto clamp
            }}
            chain leaving_as {{
                type nat hook postrouting priority srcnat
                iifgroup {group} masquerade
            }}
        }}
    """)


def clamp_to_proxy(footprint: Footprint, proxy: ProxyGuard | None) -> None:
    """Guests' bytes then travel in the node's own connections, whose path may be as narrow."""
    if not (proxy and proxy.addresses):
        return
    script = ""
    for hook, way, end in (("output", "oif", "d"), ("input", "iif", "s")):
        chain = f"inet {footprint.name} proxy_{hook}"
        its_own = f"ip {end}addr {as_set(proxy.addresses)} tcp {end}port {proxy.port}"
        script += f"""
            add chain {chain} {{ type filter hook {hook} priority mangle; }}
            flush chain {chain}
            add rule {chain} {way} != lo {its_own} tcp flags & syn == syn goto clamp
        """
    apply_rules(script)


def has_table(footprint: Footprint) -> bool:
    with suppress(OSError):
        return "masquerade" in run_program(
            "nft", "list", "chain", "inet", footprint.name, "leaving_as"
        )
    return False


def remove_table(footprint: Footprint) -> None:
    apply_rules(_removal(footprint))


def pass_docker(footprint: Footprint) -> None:
    """Docker drops what it does not know, and offers a chain for exceptions."""
    for program, rules in _iptables():
        if f"-N {_DOCKER_CHAIN}" not in rules or any(footprint.name in rule for rule in rules):
            continue
        # After the operator's own rules, which so apply to guests as they do to containers.
        chain = [rule for rule in rules if rule.startswith(f"-A {_DOCKER_CHAIN} ")]
        place = len(chain) + (chain[-1:] != [f"-A {_DOCKER_CHAIN} -j RETURN"])
        for direction in ("-i", "-o"):
            rule = direction, _LINKS, "-m", "comment", "--comment", footprint.name, "-j", "ACCEPT"
            run_program(program, "-w", "-I", _DOCKER_CHAIN, str(place), *rule)


def leave_docker(footprint: Footprint) -> None:
    for program, rules in _iptables():
        for rule in rules:
            if rule.startswith(f"-A {_DOCKER_CHAIN} ") and footprint.name in rule:
                run_program(program, "-w", "-D", *shlex.split(rule)[1:])


def why_blocked() -> str | None:
    """A firewall that drops forwarded packets, and has no word about ours, with the remedy."""
    for program, rules in _iptables():
        drops = "-P FORWARD DROP" in rules or any(
            rule.startswith(("-A FORWARD -j DROP", "-A FORWARD -j REJECT")) for rule in rules
        )
        if drops and f"-N {_DOCKER_CHAIN}" not in rules and not any(_LINKS in r for r in rules):
            return f"{program} drops forwarded packets: {_iptables_remedy(program)}"
    for chain in _forward_chains():
        family, table, name = chain["family"], chain["table"], chain["name"]
        if table != "firewalld" and chain.get("policy") != "drop":
            continue
        if LINK_PREFIX in run_program("nft", "list", "table", family, table):
            continue
        if table == "firewalld":
            trust = f"firewall-cmd --permanent --zone=trusted --add-interface={_LINKS}"
            return f"firewalld rejects forwarded packets: run `{trust}; firewall-cmd --reload`"
        return (
            f"the nftables chain {family} {table} {name} drops forwarded packets: "
            f"{_nftables_remedy(chain)}"
        )
    return None


def suspects() -> str:
    """For when packets are lost and no policy says so, as with a CNI's rules. Has the remedy."""
    found = []
    for program, rules in _iptables():
        ends = (rule.partition(" -j ")[2] for rule in rules if rule.startswith("-A FORWARD "))
        targets = [end.split()[0] for end in ends if end and end != "ACCEPT"]
        if targets:
            listed = ", ".join(list(dict.fromkeys(targets))[:_NAMED_TARGETS])
            found.append(f"{program} sends them to {listed}: {_iptables_remedy(program)}")
    for chain in _forward_chains():
        name = " ".join(chain[key] for key in ("family", "table", "name"))
        found.append(f"the nftables chain {name} sees them: {_nftables_remedy(chain)}")
    if _has_legacy_table() and not any(map(find_program, ("iptables-legacy", "iptables"))):
        found.append("the host has iptables rules that the node cannot read: install iptables")
    usual = f"check its routes, and that its firewall accepts the links {LINK_PREFIX}*"
    return f"the host does not forward guests' packets: {'; or '.join(found) or usual}"


def _iptables_remedy(program: str) -> str:
    allow = (f"{program} -I FORWARD {way} {_LINKS} -j ACCEPT" for way in ("-i", "-o"))
    return f"run `{'; '.join(allow)}`"


def _nftables_remedy(chain: dict[str, str]) -> str:
    where = " ".join(chain[key] for key in ("family", "table", "name"))
    allow = (f'insert rule {where} {way}ifname "{LINK_PREFIX}*" accept' for way in "io")
    return f"run `nft {shlex.quote('; '.join(allow))}`"


def _forward_chains() -> Iterator[dict[str, str]]:
    """Other firewalls' own, apart from the one that iptables tells of."""
    for entry in json.loads(run_program("nft", "--json", "list", "chains"))["nftables"]:
        chain = entry.get("chain", {})
        if chain.get("hook") != "forward" or chain["family"] not in ("ip", "inet"):
            continue
        where = chain["family"], chain["table"], chain["name"]
        is_iptables = where == ("ip", "filter", "FORWARD") and find_program("iptables-nft")
        if not (is_iptables or chain["table"].startswith(f"{LINK_PREFIX}-")):
            yield chain


def _new_connections() -> str:
    """Closed ones linger in the host's table, where all guests together may take half the room."""
    room = _USUAL_CONNTRACK_MAX
    with suppress(OSError):  # until the first rule has loaded the module
        room = int(Path("/proc/sys/net/netfilter/nf_conntrack_max").read_text()) or room
    return f"{max(1, room // 4 // _LINGER_SECONDS)}/second burst {room // 4} packets"


def _removal(footprint: Footprint) -> str:
    return f"add table inet {footprint.name}\ndelete table inet {footprint.name}\n"


def _has_legacy_table() -> bool:
    """Listing it would bring it into being."""
    with suppress(OSError):
        return "filter" in Path("/proc/thread-self/net/ip_tables_names").read_text().split()
    return False


def _iptables() -> Iterator[tuple[str, list[str]]]:
    """The filter table of each kind of iptables that is in use."""
    programs = ["iptables-nft"]
    if _has_legacy_table():
        programs.append("iptables-legacy" if find_program("iptables-legacy") else "iptables")
    for program in filter(find_program, programs):
        try:
            rules = run_program(program, "-w", "-S").splitlines()
        except OSError:  # the table has rules that only nft can read
            continue
        yield program, rules
