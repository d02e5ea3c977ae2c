"""Runs inside the lab, and there runs the scripts that the host sends, each in its own thread.

Messages are lines of JSON on a virtio-serial port. No installed package is importable.
"""

import json
import os
import signal
import subprocess
import threading
import time
from contextlib import suppress
from pathlib import Path
from tempfile import TemporaryFile

import steady


def run(request: dict) -> dict:
    # Files rather than pipes, whose end a daemon could put off for ever.
    with (
        TemporaryFile(dir="/run") as stdout,
        TemporaryFile(dir="/run") as stderr,
    ):
        script = subprocess.Popen(
            ["/bin/bash", "-c", request["script"]],
            stdin=subprocess.DEVNULL,
            stdout=stdout,
            stderr=stderr,
            env=request["env"],
            cwd=request["cwd"],
            start_new_session=True,
        )
        timed_out = threading.Event()

        def expire() -> None:
            timed_out.set()
            with suppress(ProcessLookupError):
                os.killpg(script.pid, signal.SIGKILL)

        # A timer, because waiting with a timeout polls, and polling is dear under emulation.
        timer = threading.Timer(request["timeout"], expire)
        timer.start()
        script.wait()
        timer.cancel()

        stdout.seek(0)
        stderr.seek(0)
        return {
            "returncode": script.returncode,
            "timed_out": timed_out.is_set(),
            "stdout": stdout.read().decode(errors="replace"),
            "stderr": stderr.read().decode(errors="replace"),
        }


def main() -> None:
    steady.pin_static_keys()
    steady.move_to_other_cpus()

    (device,) = Path("/dev").glob("vport*")
    port = os.open(device, os.O_RDWR)
    incoming, outgoing = os.fdopen(port, "rb"), os.fdopen(port, "wb", closefd=False)
    sending = threading.Lock()

    def send(message: dict) -> None:
        with sending:
            outgoing.write(json.dumps(message).encode() + b"\n")
            outgoing.flush()

    def answer(request: dict) -> None:
        try:
            reply = run(request)
        except (OSError, ValueError) as error:
            reply = {"error": f"cannot start the script: {error}"}
        send({"id": request["id"], **reply})

    send({"ready": True})
    # The emulated RTC only gave the kernel whole seconds.
    time.clock_settime(time.CLOCK_REALTIME, json.loads(incoming.readline())["now"])
    for line in incoming:
        threading.Thread(target=answer, args=[json.loads(line)]).start()


if __name__ == "__main__":
    main()
