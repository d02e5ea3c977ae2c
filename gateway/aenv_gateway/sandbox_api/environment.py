"""What a command started by an E2B SDK takes for granted in its sandbox."""

import asyncio
from contextlib import suppress

from aenv_broker.errors import FileError, GuestDiskFull, NotFound
from aenv_client import Sandbox
from aenv_gateway.notes import Notes

_BASH = "/bin/bash"
_ID = "E2B_SANDBOX_ID"


def variables_of(box: Sandbox) -> dict[str, str]:
    template = Notes.of(box.info).template or box.info.source
    return {"E2B_SANDBOX": "true", "E2B_TEMPLATE_ID": template, _ID: box.id}


async def prepare(box: Sandbox, program: str) -> str:
    """Returns the program to run, as an image need not have bash."""
    program, _ = await asyncio.gather(_available(box, program), _write_variables(box))
    return program


async def _available(box: Sandbox, program: str) -> str:
    try:
        if program == _BASH:
            await box.stat(_BASH, user="root")
    except NotFound:
        return "/bin/sh"
    return program


async def _write_variables(box: Sandbox) -> None:
    """At the first command, so that creating and forking need not enter the guest."""
    with suppress(NotFound, FileError):
        if await box.read_file(_file_for(_ID), user="root", max_bytes=256) == box.id.encode():
            return
    with suppress(NotFound, FileError, GuestDiskFull):
        for name, value in variables_of(box).items():  # the id last, as it stands for all
            await box.write_file(_file_for(name), value, user="root")


def _file_for(variable: str) -> str:
    return f"/run/e2b/.{variable}"
