"""Where a stack keeps its state, and how a client finds the stack or learns why it did not run."""

import os
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Literal

from pydantic import ValidationError

from aenv_broker.errors import AenvError, FleetConflict, SetupError, os_errors_as
from aenv_broker.keys import new_key
from aenv_broker.models import Fault
from aenv_broker.schema import Model
from aenv_broker.syscalls import try_lock


class StackInfo(Model):
    """What a running stack writes down about itself."""

    format: Literal[1] = 1
    pid: int
    ready: bool
    redis_url: str
    redis_pid: int | None
    flower_url: str | None
    flower_user: str
    flower_password: str
    nodes: list[str]
    api_url: str | None = None
    api_key: str | None = None
    """Only if it is configured. Else it is the home's first key."""
    base_template: str | None = None
    """The gateway's default for E2B's SDKs."""


class Home:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.stack_file = path / "stack.json"
        self.lock_file = path / "stack.lock"
        """Locked for as long as the stack's supervisor lives."""
        self.refusal_file = path / "refusal.json"
        """Why the last stack would not run."""
        self.logs = path / "logs"
        self.key_file = path / "api.key"

    @classmethod
    def from_environment(cls) -> "Home":
        return cls(_folder("AENV_HOME", "XDG_STATE_HOME", ".local/state"))

    def first_key(self) -> str | None:
        """The API key that the first gateway to start here made."""
        with suppress(FileNotFoundError, NotADirectoryError):
            return self.key_file.read_text().strip()
        return None

    def ensure_first_key(self) -> str:
        """Gateways that start together all get the same one."""
        with os_errors_as(SetupError, f"cannot keep a key in {self.path}"):
            if not self.key_file.exists():
                self.path.mkdir(mode=0o700, parents=True, exist_ok=True)
                with tempfile.NamedTemporaryFile("w", dir=self.path) as draft:
                    print(new_key(), file=draft, flush=True)
                    os.fsync(draft.fileno())
                    with suppress(FileExistsError):
                        self.key_file.hardlink_to(draft.name)
            return self.key_file.read_text().strip()

    def running_stack(self) -> StackInfo | None:
        with suppress(FileNotFoundError, NotADirectoryError), self.lock_file.open() as lock:
            if not try_lock(lock, shared=True):
                return StackInfo.model_validate_json(self.stack_file.read_bytes())
        return None


def local_host(listen: str) -> str:
    """Where this machine reaches a server that listens on that address."""
    return {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(listen, listen)


def local_url(listen: str, port: int, *, tls: bool = False) -> str:
    host, scheme = local_host(listen), "https" if tls else "http"
    return f"{scheme}://[{host}]:{port}" if ":" in host else f"{scheme}://{host}:{port}"


def cache_from_environment() -> Path:
    return _folder("AENV_CACHE", "XDG_CACHE_HOME", ".cache")


@contextmanager
def noting_refusal(file: Path) -> Iterator[None]:
    """A process that has no place in a fleet tells the one that started it, through a file."""
    file.unlink(missing_ok=True)
    try:
        yield
    except FleetConflict as error:
        with suppress(OSError):  # it is in the log too
            file.write_text(Fault.of(error).model_dump_json())
        raise


def read_refusal(file: Path) -> AenvError | None:
    with suppress(OSError, ValidationError):
        return Fault.model_validate_json(file.read_bytes()).as_error()
    return None


def _folder(variable: str, xdg_variable: str, xdg_default: str) -> Path:
    parent = Path(os.environ.get(xdg_variable) or Path.home() / xdg_default)
    return Path(os.environ.get(variable) or parent / "aenv").expanduser().resolve()
