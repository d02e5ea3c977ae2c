"""Other firewalls on the host. A packet must pass them all, so their drops apply to guests too."""

import json
import shlex
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from aenv_workers.network.addresses import LINK_PREFIX
from aenv_workers.network.footprint import Footprint
from aenv_workers.network.programs import find_program, run_program

_DOCKERS_HOOK = "DOCKER-USER"
_LINKS = f"{LINK_PREFIX}+"


def pass_docker(footprint: Footprint) -> None:
    """Docker drops what it does not know, and offers a chain for exceptions."""
    for program, rules in _iptables():
        if f"-N {_DOCKERS_HOOK}" not in rules or any(footprint.name in rule for rule in rules):
            continue
        # After the operator's own rules, which so apply to guests as they do to containers.
        chain = [rule for rule in rules if rule.startswith(f"-A {_DOCKERS_HOOK} ")]
        place = len(chain) + (chain[-1:] != [f"-A {_DOCKERS_HOOK} -j RETURN"])
        for direction in ("-i", "-o"):
            rule = direction, _LINKS, "-m", "comment", "--comment", footprint.name, "-j", "ACCEPT"
            run_program(program, "-w", "-I", _DOCKERS_HOOK, str(place), *rule)


def leave_docker(footprint: Footprint) -> None:
    for program, rules in _iptables():
        for rule in rules:
            if rule.startswith(f"-A {_DOCKERS_HOOK} ") and footprint.name in rule:
                run_program(program, "-w", "-D", *shlex.split(rule)[1:])


def why_blocked() -> str | None:
    """A firewall that drops forwarded packets, and has no word about ours, with the remedy."""
    for program, rules in _iptables():
        drops = "-P FORWARD DROP" in rules or any(
            rule.startswith(("-A FORWARD -j DROP", "-A FORWARD -j REJECT")) for rule in rules
        )
        if drops and f"-N {_DOCKERS_HOOK}" not in rules and not any(_LINKS in r for r in rules):
            allow = (f"{program} -I FORWARD {way} {_LINKS} -j ACCEPT" for way in ("-i", "-o"))
            return f"{program} drops forwarded packets: run `{'; '.join(allow)}`"
    for entry in json.loads(run_program("nft", "--json", "list", "chains"))["nftables"]:
        chain = entry.get("chain", {})
        if chain.get("hook") != "forward" or chain["family"] not in ("ip", "inet"):
            continue
        family, table, name = chain["family"], chain["table"], chain["name"]
        is_iptables = (family, table, name) == ("ip", "filter", "FORWARD")
        if is_iptables and find_program("iptables-nft"):
            continue
        if table != "firewalld" and chain.get("policy") != "drop":
            continue
        if LINK_PREFIX in run_program("nft", "list", "table", family, table):
            continue
        if table == "firewalld":
            trust = f"firewall-cmd --permanent --zone=trusted --add-interface={_LINKS}"
            return f"firewalld rejects forwarded packets: run `{trust}; firewall-cmd --reload`"
        return (
            f"the nftables chain `{family} {table} {name}` drops forwarded packets: add the rules "
            f'`iifname "{LINK_PREFIX}*" accept` and `oifname "{LINK_PREFIX}*" accept` to it'
        )
    return None


def _iptables() -> Iterator[tuple[str, list[str]]]:
    """The filter table of each kind of iptables that is in use."""
    programs = ["iptables-nft"]
    with suppress(OSError):  # listing the legacy table would bring it into being
        if "filter" in Path("/proc/thread-self/net/ip_tables_names").read_text().split():
            programs.append("iptables-legacy" if find_program("iptables-legacy") else "iptables")
    for program in filter(find_program, programs):
        try:
            rules = run_program(program, "-w", "-S").splitlines()
        except OSError:  # the table has rules that only nft can read
            continue
        yield program, rules
