"""aenv guest ..."""

from pathlib import Path
from typing import Annotated

import typer

from aenv_broker.home import Home
from aenv_broker.settings import load_settings
from aenv_client import _stack
from aenv_client.cli import display
from aenv_client.cli.arguments import Config, new_app

app = new_app("Carry the guests' kernel, envd and `base` to a fleet that cannot make its own.")


@app.command()
def export(
    file: Path,
    afresh: Annotated[
        bool, typer.Option("--afresh", help="Make them anew, with Debian's latest fixes.")
    ] = False,
    config: Config = None,
) -> None:
    """Write the fleet's guest files to a file. This host makes any that the repository lacks."""
    role = "export-new-guest" if afresh else "export-guest"
    with display.busy("exporting, which takes minutes if the files must be made"):
        _stack.run_role(role, Home.from_environment(), load_settings(config), str(file.absolute()))


@app.command("import")
def import_(file: Path, config: Config = None) -> None:
    """Put exported guest files in the repository. Nodes take them up when they next start."""
    home, settings = Home.from_environment(), load_settings(config)
    with display.busy("importing"):
        warning = _stack.run_role("import-guest", home, settings, str(file.absolute()))
    if warning:
        display.note(warning)
