"""aenv flower."""

import os

from aenv_broker.home import Home
from aenv_broker.settings import load_settings
from aenv_client import _stack
from aenv_client.cli.arguments import Config, new_app

app = new_app()


@app.command(rich_help_panel="The stack")
def flower(config: Config = None) -> None:
    """Run Flower for a fleet whose Redis is elsewhere. It needs FLOWER_BASIC_AUTH=USER:PASSWORD."""
    argv, environment = _stack.command("flower", Home.from_environment(), load_settings(config))
    os.execve(argv[0], argv, environment)
