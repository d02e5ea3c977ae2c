"""The `aenv` command."""

import sys

from aenv_broker.errors import AenvError
from aenv_client.cli import commands, display, sandboxes, snapshots, stack
from aenv_client.cli.arguments import new_app

app = new_app("Forkable microVM sandboxes for agentic reinforcement learning.", completion=True)
for group in (stack, sandboxes, commands):
    app.add_typer(group.app)
app.add_typer(snapshots.app, name="snapshot")


def main() -> None:
    try:
        app(prog_name="aenv")
    except AenvError as error:
        display.complain(error)
        sys.exit(1)
