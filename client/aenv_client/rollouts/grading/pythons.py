"""Getting the monitor into every Python of a grader's sandbox, however the command starts one."""

import base64
import marshal
import os
import posixpath
from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cache
from importlib import resources

from aenv_client.rollouts.grading.monitor import plan
from aenv_client.rollouts.grading.submission import ROOT
from aenv_client.sandbox import Sandbox

_LIBRARY = f"{plan.FOLDER}/lib"
CACHE = f"{_LIBRARY}/{plan.PACKAGE}/__pycache__"
_STARTER = (
    "import sys; sys.version_info >= (3, 6) and "
    f"(sys.path.append({_LIBRARY!r}), __import__({plan.PACKAGE!r}), sys.path.pop())\n"
)
_SEARCH = r"""printf '%s\n' "$PYTHONPATH"
find / -xdev -maxdepth 10 -type d \( -name site-packages -print -o -name dist-packages -print \
  -o -path '*/lib/python*/*' -o -path /usr/share -o -path /etc -o -path /var/lib/dpkg \
  -o \( -path '/usr/lib/*' ! -path '/usr/lib/py*' \) -o -name include -o -name pkgs \
  -o -name node_modules -o -name .git -o -name __pycache__ \) -prune"""
_SEARCH_SECONDS = 300
_COMPILE = r"""import binascii, marshal, sys, _frozen_importlib_external as importer
header = importer.MAGIC_NUMBER + b"\1" + bytes(11)  # of a hash-based file that is never checked
for path, source in marshal.loads(sys.stdin.buffer.read()).items():
    compiled = header + marshal.dumps(compile(source, path, "exec"))
    print(importer.cache_from_source(path), binascii.b2a_base64(compiled).decode(), end="")"""
_MARSHAL_VERSION = 4
"""That of Python 3.4 and later."""


@dataclass(frozen=True)
class Pythons:
    """Those of the untouched set-up."""

    site_folders: tuple[str, ...]
    search_path: str
    """The image's `PYTHONPATH`."""
    bytecode: Mapping[str, bytes] | None = None
    """The monitor's cache files, for the Python that comes first in the `PATH`."""

    @classmethod
    async def of(cls, box: Sandbox) -> "Pythons":
        found = await box.exec(["/bin/sh", "-c", _SEARCH], user=ROOT, timeout=_SEARCH_SECONDS)
        search_path, *folders = os.fsdecode(found.stdout).split("\n")
        return cls(tuple(filter(None, folders)), search_path)

    async def with_bytecode(self, box: Sandbox, env: Mapping[str, str] | None) -> "Pythons":
        """Compiling the monitor would be half of its cost. No agent may have touched `box`."""
        done = await box.exec(
            ["/bin/sh", "-c", 'exec python3 -IS -c "$0"', _COMPILE],
            stdin=marshal.dumps(_monitor(), _MARSHAL_VERSION),
            env=env,
            user=ROOT,
            timeout=_SEARCH_SECONDS,
        )
        lines = (line.partition(b" ") for line in done.stdout.splitlines())
        files = {os.fsdecode(path): text for path, _, text in lines if done.exit_code == 0}
        caches = (path for path in files if path.startswith(f"{CACHE}/"))
        return replace(self, bytecode={path: base64.b64decode(files[path]) for path in caches})

    def files(self, told: Mapping[str, object]) -> list[tuple[str, bytes, int]]:
        """Each with its content and its mode. `told` sets the variables of `monitor.plan`."""
        starters = (f"{folder}/00-aenv.pth" for folder in self.site_folders)
        return [
            *((path, source, 0o644) for path, source in _monitor().items()),
            *((path, code, 0o644) for path, code in (self.bytecode or {}).items()),
            *((path, _STARTER.encode(), 0o644) for path in starters),
            (plan.PLAN, marshal.dumps(dict(told), _MARSHAL_VERSION), 0o644),
            (plan.LOG, b"", 0o666),
            (plan.LATE_OUTPUT, b"", 0o666),
        ]

    def reaching_new_ones(self, env: Mapping[str, str]) -> dict[str, str]:
        """For a command that makes an environment. Not for all, as scripts read this variable."""
        entries = (_LIBRARY, env.get("PYTHONPATH", self.search_path))
        return {**env, "PYTHONPATH": ":".join(filter(None, entries))}


@cache
def _monitor() -> dict[str, bytes]:
    def place(name: str) -> str:
        return posixpath.join(_LIBRARY, "" if name == "sitecustomize.py" else plan.PACKAGE, name)

    files = resources.files(plan.__package__ or "").iterdir()
    return {place(file.name): file.read_bytes() for file in files if file.name.endswith(".py")}
