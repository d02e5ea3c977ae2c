"""Waiting for something that gives no signal of its own."""

import time


def eventually(check, seconds=60, interval=0.1):
    """Return `check()` once it is true."""
    deadline = time.monotonic() + seconds
    while not (outcome := check()):
        assert time.monotonic() < deadline, f"still {outcome!r} after {seconds} s"
        time.sleep(interval)
    return outcome
