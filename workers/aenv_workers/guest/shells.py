"""Shells that last. envd gives each command its streams and its timeout: see envd/shell.h.

The shell is an interactive one, because only that outlives a syntax error and an interrupt.
"""

import errno
import posixpath
from contextlib import suppress

from aenv_broker.errors import AenvError, IllegalState, NotFound, ShellEnded
from aenv_broker.models import ExecResult
from aenv_tasks.catalog import ExecRequest, OpenShellRequest, RunRequest, ShellRequest, SpawnRequest
from aenv_workers.guest.commands import GuestCommands, milliseconds
from aenv_workers.guest.protocol import Failure, Field, Op, too_old_for

_OPENING_SECONDS = 60
_OWN_OUTPUT_BYTES = 4096  # prompts, or why it did not start

# `command` keeps an error in the script from costing the shell the rest of its input.
_RUN = r"\command . {folder}/script <{folder}/stdin >|{folder}/stdout 2>|{folder}/stderr"
_REPORT = r"\__aenv_report"
# The report mends whatever a command may have done to the next one's run, and keeps `$?`.
# bash runs the ERR trap just before `set -e` would make it exit.
_PRELUDE = r"""
__aenv_abandon() { command trap - INT; command kill -INT $$; }
__aenv_report() {
    set -- "$1" "${__aenv_failed:-$?}"
    unset -f command
    unset __aenv_failed
    command set +e
    command trap __aenv_abandon URG
    command printf '%s %s\n' "$1" "$2" >>FOLDER/status
    command return "$2"
}
if [ -n "${BASH_VERSION-}" ]; then
    __aenv_fail() { case $BASHPID:$- in $$:*e*) __aenv_failed=$1; set +e; __aenv_abandon; esac; }
    trap '{ __aenv_fail $?; } 2>/dev/null' ERR
    set -E +H +o history +o emacs
    unset HISTFILE
    readonly -f __aenv_abandon __aenv_report __aenv_fail
fi
"""


class GuestShells:
    def __init__(self, commands: GuestCommands) -> None:
        self._commands = commands

    async def open(self, request: OpenShellRequest) -> None:
        """Each step can be repeated."""
        with suppress(NotFound):  # first, so that an envd without shells starts nothing
            await self.check(request)
        shell, folder = request.shell, f"/dev/.{request.shell}"
        program = request.program or await self._usual_program()
        if request.program:
            await self._require_shell(program, request)
        options = ["--norc", "--noediting"] if posixpath.basename(program) == "bash" else []
        process = SpawnRequest(
            **request.model_dump(include={"sandbox", "env", "cwd", "user"}),
            command=[program, *options, "-i"],
            timeout=None,
            stdin=True,
            overflow="drop",
            max_output=_OWN_OUTPUT_BYTES,
            tag="shell",
        )
        prelude = RunRequest(
            sandbox=request.sandbox,
            shell=shell,
            command=_PRELUDE.replace("FOLDER", folder),
            timeout=_OPENING_SECONDS,
        )
        await self._commands.spawn(shell, process)
        try:
            user, run = request.user or self._commands.defaults.user, _RUN.format(folder=folder)
            await self._call(Op.ADOPT_SHELL, shell, user, folder, run, _REPORT)
            await self.run(f"{shell}-prelude", prelude)
            await self.check(request)
        except ShellEnded:
            said = (await self._commands.read(shell, 0, 0, "exit")).data[-_OWN_OUTPUT_BYTES:]
            reason = said.decode(errors="replace").strip()
            raise ShellEnded(f"{program} did not start as a shell: {reason}") from None
        except AenvError:
            await self.close(request)
            raise

    async def check(self, request: ShellRequest) -> None:
        await self._call(Op.CHECK_SHELL, request.shell)

    async def run(self, command: str, request: RunRequest) -> ExecResult:
        script, limits = f"{request.command}\n", (milliseconds(request.timeout), request.max_output)
        fields = (command, script.encode(), request.stdin, *limits)
        await self._call(Op.RUN_IN_SHELL, request.shell, *fields)
        return await self._commands.result(command, request.max_output)

    async def close(self, request: ShellRequest) -> None:
        with suppress(NotFound):
            await self._commands.kill(request.shell)

    async def _require_shell(self, program: str, request: OpenShellRequest) -> None:
        """Another interpreter would take the prelude for its own, and never answer."""
        trial = ExecRequest(
            **request.model_dump(include={"sandbox", "env", "cwd", "user"}),
            command=[program, "-c", "command set +e"],
            timeout=_OPENING_SECONDS,
            max_output=_OWN_OUTPUT_BYTES,
        )
        if (result := await self._commands.run(f"{request.shell}-trial", trial)).exit_code:
            reason = result.stderr.decode(errors="replace").strip()
            raise ShellEnded(f"{program} did not start as a shell: {reason}")

    async def _usual_program(self) -> str:
        lacks_bash = (await self._commands.link.call(Op.STAT, "root", "/bin/bash")).error
        return "/bin/sh" if lacks_bash else "/bin/bash"

    async def _call(self, operation: Op, shell: str, *fields: Field) -> None:
        reply = await self._commands.link.call(operation, shell, *fields)
        match reply.error:
            case errno.ENOSYS:
                raise too_old_for("shells")
            case Failure.NO_COMMAND:
                raise NotFound(f"the guest has no shell {shell!r}")
            case Failure.SHELL_ENDED:
                raise ShellEnded(f"{shell} has exited or was killed: open another")
            case Failure.SHELL_BUSY:
                raise IllegalState(f"{shell} has too many commands waiting")
        reply.or_raise(f"refused {operation.name}")
