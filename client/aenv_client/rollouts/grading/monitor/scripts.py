"""Seeing that a test script which does not use pytest gets to its own end."""

import builtins
import os
import sys
import threading

from . import plan, tampering


class _Exit(SystemExit):
    """Python reads `code` with no frame left only if it really exits."""

    @property
    def code(self) -> object:  # type: ignore[override]
        if not sys._getframe().f_back:
            traceback = self.__traceback__
            while traceback:
                if tampering.is_the_agents(traceback.tb_frame.f_code):
                    plan.accuse("exited before the tests had ended")
                traceback = traceback.tb_next
        return super().code


def guard() -> None:
    pid, script = os.getpid(), os.path.basename(getattr(sys, "argv", ["the script"])[0])
    script = "the script" if script.startswith("-") else script
    plan.record("started", runner=script)
    _Exit.__name__, _Exit.__qualname__, _Exit.__module__ = "SystemExit", "SystemExit", "builtins"
    vars(builtins)["SystemExit"], vars(sys)["exit"] = _Exit, _exit
    join_threads = threading._shutdown  # type: ignore[attr-defined]

    def end() -> None:
        """Python calls it when the script is over, before any thread's end or `atexit`."""
        if os.getpid() == pid:
            _end(script)
        join_threads()

    threading._shutdown = end  # type: ignore[attr-defined]
    tampering.start()


def _exit(*status: object) -> None:
    raise _Exit(*status)


def _end(script: str) -> None:
    tampering.check()
    if plan.reads_last_line:
        if hasattr(sys, "last_value"):
            plan.record("crashed")
        if tampering.is_the_agents(tampering.code_of(sys.stdout.write)):
            plan.accuse("replaced sys.stdout")
        sys.stdout.flush()
        os.dup2(os.open(plan.LATE_OUTPUT, os.O_WRONLY | os.O_APPEND), 1)
    plan.record("ended", runner=script)
