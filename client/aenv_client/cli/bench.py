"""aenv bench."""

from pathlib import Path
from typing import Annotated, Literal

import typer

from aenv_broker.home import Home
from aenv_broker.settings import load_settings
from aenv_client import _stack
from aenv_client.cli.arguments import Config, new_app
from aenv_tasks.benchmarking import BenchOptions

app = new_app()
_USUAL = BenchOptions()


@app.command(rich_help_panel="The stack")
def bench(
    groups: Annotated[
        list[str] | None,
        typer.Argument(
            metavar="[GROUP...]", help=f"Of {', '.join(_USUAL.groups)}. By default all."
        ),
    ] = None,
    vmm: Annotated[
        Literal["firecracker", "qemu"] | None, typer.Option(help="By default node.vmm.")
    ] = None,
    rounds: Annotated[int, typer.Option(help="Samples of the slowest measures.")] = _USUAL.rounds,
    memory: Annotated[
        int, typer.Option(metavar="MIB", help="Of each guest, which fills half.")
    ] = _USUAL.memory_mb,
    disk: Annotated[int, typer.Option(metavar="MIB", help="To write.")] = _USUAL.disk_mb,
    forks: Annotated[int, typer.Option(help="Children of each fork.")] = _USUAL.forks,
    depth: Annotated[int, typer.Option(help="Snapshots in the long chain.")] = _USUAL.depth,
    crowd: Annotated[int, typer.Option(help="Sandboxes on the crowded node.")] = _USUAL.crowd,
    settle: Annotated[
        float, typer.Option(metavar="S", help="The longest wait for a quiet host, for each sample.")
    ] = _USUAL.settle_seconds,
    json: Annotated[Path | None, typer.Option(metavar="FILE", help="Save every sample.")] = None,
    plot: Annotated[Path | None, typer.Option(metavar="FILE", help="Draw the ratios.")] = None,
    config: Config = None,
) -> None:
    """Time a private stack beside the bare VMM, on this host."""
    options = BenchOptions.checked(
        groups=groups or _USUAL.groups,
        rounds=rounds,
        memory_mb=memory,
        disk_mb=disk,
        forks=forks,
        depth=depth,
        crowd=crowd,
        settle_seconds=settle,
        json_file=json,
        plot_file=plot,
    )
    settings = _stack.private(load_settings(config), keep_repository=False).changed("node", vmm=vmm)
    _stack.become("bench", Home.from_environment(), settings, options.model_dump_json())
