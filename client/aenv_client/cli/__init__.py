"""The `aenv` command. Scripts run it again and again, so it loads as little as it can."""

import gc
import sys
from importlib import import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from typer import Typer

_HELP = "Forkable microVM sandboxes for agentic reinforcement learning."
# Each is MODULE, or MODULE:NAME for a `Typer` that is not named `app`.
_GROUPS = (
    *("stack", "gateway", "nodes:monitoring", "bench", "sandboxes", "tree", "commands", "rollout"),
    *("audit", "report", "snapshots:history", "templates:pull_and_build"),
)
_SCRIPTED_GROUPS = ("commands", "sandboxes", "stack")
"""For one of their commands, no other group is imported."""
_NOUNS = {
    "snapshot": "snapshots",
    "template": "templates",
    "job": "jobs",
    "batch": "batches",
    "node": "nodes",
    "store": "store",
    "guest": "guest",
}


def main() -> None:
    gc.disable()  # imports make little garbage, so looking for it only slows them
    app = _app_for(sys.argv[1] if sys.argv[1:] else "")
    gc.freeze()
    gc.enable()

    from aenv_broker.errors import AenvError
    from aenv_client.cli.display import complain

    try:
        app(prog_name="aenv")
    except AenvError as error:
        complain(error)
        sys.exit(1)


def _app_for(word: str) -> "Typer":
    from aenv_client.cli.arguments import new_app

    app = new_app(_HELP, completion=True)
    for group in map(_load, _SCRIPTED_GROUPS):
        commands = group.registered_commands
        if any(word == (each.name or getattr(each.callback, "__name__", "")) for each in commands):
            app.add_typer(group)
            return app
    for name in _GROUPS:
        app.add_typer(_load(name))
    for noun, name in _NOUNS.items():
        app.add_typer(_load(name), name=noun)
    return app


def _load(name: str) -> "Typer":
    module, _, attribute = name.partition(":")
    group: Typer = getattr(import_module(f"{__name__}.{module}"), attribute or "app")
    return group
