"""The `aenv` command."""

import sys

from aenv_broker.errors import AenvError
from aenv_client.cli import (
    bench,
    commands,
    display,
    flower,
    gateway,
    jobs,
    nodes,
    rollout,
    sandboxes,
    snapshots,
    stack,
    store,
    templates,
    top,
    tree,
)
from aenv_client.cli.arguments import new_app

app = new_app("Forkable microVM sandboxes for agentic reinforcement learning.", completion=True)
for group in (stack, gateway, flower, top, bench, sandboxes, tree, commands, rollout):
    app.add_typer(group.app)
app.add_typer(snapshots.history)
app.add_typer(templates.making)
app.add_typer(snapshots.app, name="snapshot")
app.add_typer(templates.app, name="template")
app.add_typer(jobs.app, name="job")
app.add_typer(nodes.app, name="node")
app.add_typer(store.app, name="store")


def main() -> None:
    try:
        app(prog_name="aenv")
    except AenvError as error:
        display.complain(error)
        sys.exit(1)
