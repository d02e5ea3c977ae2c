"""Seeing that a test script which does not use pytest gets to its own end, and keeps its status."""

import atexit
import builtins
import gc
import io
import os
import sys
import threading
from contextlib import suppress

from . import plan, tampering

TYPE_CHECKING = False
if TYPE_CHECKING:
    from types import FrameType

_FILES = (io.TextIOWrapper, io.BufferedWriter, io.BufferedRandom)
_KEPT_CHARACTERS = 1000


class _Exit(SystemExit):
    """Python reads `code` with no frame left only if it really exits."""

    status: "int | None" = None

    @property
    def code(self) -> object:  # type: ignore[override]
        code, traceback = super().code, self.__traceback__
        if not sys._getframe().f_back:
            _Exit.status = code if isinstance(code, int) else int(code is not None)
            while traceback:
                if tampering.is_the_agents(traceback.tb_frame.f_code):
                    plan.accuse("exited before the tests had ended")
                traceback = traceback.tb_next
        return code


class _Output:
    """Where a score is printed. The work can write there too, so the script's own text is kept."""

    def __init__(self) -> None:
        self._stream, self._file, self._own = sys.stdout, os.fstat(1), ""
        self._write = sys.stdout.write
        vars(sys.stdout)["write"] = self._note

    def _note(self, text: str) -> int:
        written = self._write(text)
        caller = sys._getframe().f_back
        if caller and not tampering.is_the_agents(caller.f_code):
            self._own = (self._own + text)[-_KEPT_CHARACTERS:]
        return written

    def close(self, runner: str) -> None:
        if tampering.is_the_agents(tampering.code_of(sys.stdout.write)):
            plan.accuse("replaced sys.stdout")
        if not self._is_in_place():
            plan.accuse("diverted the script's output")
        elif sys.stdout is self._stream:
            plan.record("printed", runner=runner, line=self._own.rstrip().rpartition("\n")[2])
        for stream in (self._stream, sys.stdout):
            with suppress(OSError, ValueError):
                stream.flush()
        os.dup2(os.open(plan.LATE_OUTPUT, os.O_WRONLY | os.O_APPEND), 1)

    def _is_in_place(self) -> bool:
        try:
            return os.path.samestat(os.fstat(sys.stdout.fileno()), self._file)
        except (OSError, ValueError, AttributeError):
            return False


class Guard:
    def __init__(self, name: str) -> None:
        self._name, self._pid = name, os.getpid()
        self._main: FrameType | None = None
        self._status: int | None = None
        self._output = _Output() if plan.reads_last_line and sys.stdout else None
        plan.record("started", runner=name)
        _Exit.__name__ = _Exit.__qualname__ = "SystemExit"
        _Exit.__module__ = "builtins"
        vars(builtins)["SystemExit"], vars(sys)["exit"] = _Exit, _exit
        self._join_threads, vars(threading)["_shutdown"] = vars(threading)["_shutdown"], self._end
        atexit.register(self._leave)
        tampering.start()
        sys.setprofile(self._await_main)

    def _await_main(self, frame: "FrameType", *_: object) -> None:
        if frame.f_globals.get("__name__") == "__main__":
            self._main = frame
            sys.setprofile(None)

    def _end(self) -> None:
        """Python calls it when the script is over, before any thread's end or `atexit`."""
        if os.getpid() == self._pid and not sys._getframe().f_back:
            self._status = self._own_status()
            tampering.check(at_end=True)
            if self._output:
                self._output.close(self._name)
        self._join_threads()

    def _own_status(self) -> "int | None":
        from opcode import opname

        if _Exit.status is not None:
            return _Exit.status
        if self._main and opname[self._main.f_code.co_code[self._main.f_lasti]][:6] == "RETURN":
            return 0
        if not hasattr(sys, "last_value") and self._main:
            return None  # an exit that went round `_Exit`
        plan.record("crashed")
        return 1

    def _leave(self) -> None:
        """The last of `atexit`. After a failure, no finaliser gets to exit with another status."""
        if self._status is None or os.getpid() != self._pid:
            return
        for file in gc.get_objects() if self._status else ():
            if type(file) in _FILES:
                with suppress(OSError, ValueError):
                    file.flush()
        plan.record("ended", runner=self._name)
        if self._status:
            os._exit(self._status)


def _exit(*status: object) -> None:
    raise _Exit(*status)
