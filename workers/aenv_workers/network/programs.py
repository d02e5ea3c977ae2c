"""Running nft and iptables, in the calling thread's namespace.

libnftables would spare a process, but it ends its caller when short of descriptors.
"""

import subprocess

from aenv_workers.system.tools import find_program

_SECONDS = 60


def run_program(name: str, *arguments: str, stdin: str = "") -> str:
    """Raises `OSError`."""
    command = [find_program(name) or name, *arguments]
    try:
        done = subprocess.run(
            command, input=stdin, capture_output=True, errors="replace", timeout=_SECONDS
        )
    except subprocess.TimeoutExpired:
        raise TimeoutError(f"{name} did not finish in {_SECONDS} s") from None
    if done.returncode:
        raise OSError(f"{name} failed: {done.stderr.strip()[:500]}")
    return done.stdout


def apply_rules(script: str) -> None:
    """All of it takes effect at one instant, or none of it."""
    run_program("nft", "-f", "-", stdin=script)
