"""Keeping the host's udev off our devices. From systemd 257 it would parse what guests wrote."""

import os
import time
from contextlib import suppress
from pathlib import Path

from aenv_workers.system.files import replace_file

# deploy/udev has a copy. The names are those of the numbers that disks.py picks from.
RULE = """\
# Guests write to aenv's ublk devices, so nothing on the host should look inside them.
SUBSYSTEM=="block", KERNEL=="ublkb9[0-9][0-9][0-9][0-9][0-9]", OPTIONS:="nowatch", \\
  ENV{UDEV_DISABLE_PERSISTENT_STORAGE_RULES_FLAG}="1", ENV{DM_UDEV_DISABLE_OTHER_RULES_FLAG}="1", \\
  ENV{UDISKS_IGNORE}="1", ENV{SYSTEMD_READY}="0"
"""
RULE_FILE = "10-aenv-ublk.rules"

_RUNTIME, _LASTING = Path("/run/udev"), Path("/etc/udev")
_HOSTS_PID_NAMESPACE = 0xEFFFFFFC
_RELOAD_SECONDS = 3.5  # udev looks for new rules before an event, but at most once in 3 s


def why_exposed() -> str | None:
    """None if udev has the rule, or can be given it. Otherwise the reason, with the remedy."""
    if _has_rule(_LASTING) or _has_rule(_RUNTIME):
        return None
    if not _RUNTIME.is_dir():
        if not _is_in_container():
            return None  # the host runs no udev
        problem = f"this container does not see the host's {_RUNTIME}"
    elif os.access(_RUNTIME, os.W_OK):
        return None
    else:
        problem = f"{_RUNTIME} is not writable"
    return (
        f"udev could probe guests' disks, and {problem}: let the node write a rule there, or put "
        f"deploy/udev/{RULE_FILE} in the host's {_LASTING}/rules.d, and let the node see that"
    )


def keep_off() -> None:
    """On return the rule is in force, until the host reboots."""
    if _has_rule(_LASTING) or not _RUNTIME.is_dir():
        return
    file = _RUNTIME / "rules.d" / RULE_FILE
    if not _has_rule(_RUNTIME):
        file.parent.mkdir(exist_ok=True)
        replace_file(file, RULE.encode())
        file.chmod(0o644)
    age = max(0, time.time() - file.stat().st_mtime)  # another node may have just written it
    time.sleep(max(0, _RELOAD_SECONDS - age))


def _has_rule(folder: Path) -> bool:
    with suppress(OSError):
        return (folder / "rules.d" / RULE_FILE).read_bytes() == RULE.encode()
    return False


def _is_in_container() -> bool:
    """It then has processes or a /dev of its own."""
    mounts = (line.split() for line in Path("/proc/self/mounts").read_text().splitlines())
    has_hosts_dev = any(mount[1:3] == ["/dev", "devtmpfs"] for mount in mounts)
    return not has_hosts_dev or Path("/proc/self/ns/pid").stat().st_ino != _HOSTS_PID_NAMESPACE
