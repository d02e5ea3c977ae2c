"""What a request needs before it goes to aenv's code interpreter."""

from starlette.types import Scope

from aenv_broker.errors import FileError, GuestError, NotFound
from aenv_client import Sandbox
from aenv_gateway.errors import Unauthorized
from aenv_gateway.sandbox_api.processes import variables_of
from aenv_tasks.recipes import INTERPRETER_VARIABLES

_WITHOUT_TOKEN = (b"/contexts", b"/health")  # the SDKs send none with these
_WRITE = 'umask 077; cat /proc/$$/environ > "$0.$$" && mv "$0.$$" "$0"'
_WRITE_SECONDS = 60
_MAX_BYTES = 8 << 20


async def prepare(box: Sandbox, scope: Scope, *, is_trusted: bool) -> None:
    """It was started before the sandbox existed, so it has to be told the sandbox's variables."""
    try:
        known = await box.read_file(INTERPRETER_VARIABLES, user="root", max_bytes=_MAX_BYTES)
    except (NotFound, FileError):
        return  # the port is some other server's
    # The sandbox's id is in the address of any public port, and must not be enough to run code.
    is_harmless = scope.get("method") == "OPTIONS" or scope["raw_path"].startswith(_WITHOUT_TOKEN)
    if not (is_trusted or is_harmless):
        raise Unauthorized("Running code needs the sandbox's X-Access-Token")
    if f"E2B_SANDBOX_ID={box.id}".encode() not in known.split(b"\0"):
        argv = ["/bin/sh", "-c", _WRITE, INTERPRETER_VARIABLES]
        done = await box.exec(argv, env=variables_of(box), user="root", timeout=_WRITE_SECONDS)
        if done.exit_code:
            why = done.stderr[-200:].decode(errors="replace")
            raise GuestError(f"the interpreter could not be given the sandbox's variables: {why}")
