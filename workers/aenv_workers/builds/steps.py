"""The instructions that change files, with every variable filled in, and their cache keys.

A step's `repr` is what its key covers, so a field that must not cause a miss is left out of it.
"""

from dataclasses import dataclass, field

from blake3 import blake3

from aenv_tasks.catalog import SpawnRequest
from aenv_workers.store.formats import Layers

_KEY_VERSION = 2  # raise it when the same step gives other files than it did

Variables = tuple[tuple[str, str], ...]


@dataclass(frozen=True)
class Bind:
    """What a step has mounted. Nothing that it writes there is kept."""

    source: str | None
    """None for an empty folder."""
    target: str
    writable: bool
    origin: str = field(repr=False)
    """A stage or an image. Empty for the context."""


@dataclass(frozen=True)
class Run:
    argv: tuple[str, ...]
    env: Variables
    user: str
    cwd: str
    """Empty for the user's home."""
    script: tuple[str, str] | None = None
    """The path and text of a program that exists only during the step."""
    caches: tuple[str, ...] = ()
    """Folders where Docker would mount one."""
    proxies: Variables = field(default=(), repr=False)
    binds: tuple[Bind, ...] = ()


@dataclass(frozen=True)
class Copy:
    patterns: tuple[str, ...]
    heredocs: tuple[tuple[str, str], ...]
    """The name and text of each."""
    destination: str
    into_folder: bool
    owner: str
    mode: str
    unpacks: bool
    origin: str = field(repr=False)
    """A stage or an image. Empty for the context."""
    urls: tuple[str, ...] = ()
    checksum: str = ""
    proxies: Variables = field(default=(), repr=False)


@dataclass(frozen=True)
class MakeFolder:
    path: str
    user: str


@dataclass(frozen=True)
class AddUser:
    name: str


Step = Run | Copy | MakeFolder | AddUser


def step_key(parent: Layers, disk_bytes: int, step: Step, inputs: str | Layers = "") -> str:
    """`inputs` stands for what a copy reads: its digest, or the filesystem that it lies in."""
    recipe = ascii((_KEY_VERSION, parent, disk_bytes, step, inputs))
    return f"step-{blake3(recipe.encode()).hexdigest()}"


def require_runnable(argv: list[str], env: dict[str, str], user: str | None = None) -> None:
    """Linux limits the size of a command and its variables."""
    SpawnRequest.checked(sandbox="build", command=argv, env=env, user=user, timeout=None)
