"""A shell in a sandbox that lasts from one command to the next."""

from aenv_broker.errors import SandboxKilled, SandboxPaused
from aenv_broker.models import ExecResult
from aenv_client._transport.session import Session, unchanged
from aenv_client.operation import ContextHandle, Operation
from aenv_tasks import catalog
from aenv_tasks.catalog import DEFAULT_OUTPUT_BYTES, ShellRequest


class Shell(ContextHandle):
    """Its folder, variables, functions and jobs outlive pauses and this client, and each fork has
    a copy. As a context manager, it is closed on the way out."""

    _ignored_on_exit = (SandboxKilled, SandboxPaused)

    def __init__(self, session: Session, node: str, request: ShellRequest) -> None:
        self.id = request.shell
        self._session = session
        self._node = node
        self._address = {"sandbox": request.sandbox, "shell": request.shell}

    def __repr__(self) -> str:
        return f"<Shell {self.id} in {self._address['sandbox']}>"

    def run(
        self,
        command: str,
        *,
        timeout: float = 600,
        stdin: bytes | str = b"",
        max_output: int = DEFAULT_OUTPUT_BYTES,
    ) -> Operation[ExecResult]:
        """Run a command, or a whole script, after those that the shell already has.

        At `timeout`, which includes that wait, the rest of the command is abandoned and the
        processes that it started are killed. Earlier commands' jobs run on.
        """
        request = catalog.RUN.request.checked(
            **self._address,
            command=command,
            timeout=timeout,
            stdin=stdin.encode() if isinstance(stdin, str) else stdin,
            max_output=max_output,
        )
        return self._session.submit(
            catalog.RUN, request, self._node, unchanged, extra_seconds=request.timeout
        )

    def close(self) -> Operation[None]:
        """Kill it and all that it has started, in this sandbox alone."""
        request = ShellRequest(**self._address)
        return self._session.submit(catalog.CLOSE_SHELL, request, self._node, lambda _: None)

    def _exit(self, failed: bool) -> Operation[None]:
        return self.close()
