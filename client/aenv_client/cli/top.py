"""aenv top"""

import sys
import time
from collections.abc import Iterator
from contextlib import suppress
from typing import Annotated

import typer

from aenv_broker.usage import NodeLoad, Usage
from aenv_client._fleet import Fleet
from aenv_client.cli import display
from aenv_client.cli.arguments import Json, new_app

app = new_app()

_HEADINGS = ("ID", "STATE", "VCPU", "CPU %", "MEMORY MIB", "DISK MIB")
_FIRST_INTERVAL = 0.5


@app.command(rich_help_panel="The stack")
def top(
    interval: Annotated[float, typer.Option(metavar="S", min=0.1, help="Between updates.")] = 2,
    once: Annotated[bool, typer.Option("--once", help="As in a pipe: print and exit.")] = False,
    as_json: Json = False,
) -> None:
    """Watch what each node and sandbox uses, beside what it has been given."""
    with Fleet.connect() as fleet:
        if as_json:
            return display.print_json(fleet.usage().get())
        tables = _tables(fleet, interval)
        if once or not sys.stdout.isatty():
            return display.print_table(_HEADINGS, next(tables))
        with suppress(KeyboardInterrupt):
            display.show_live(_HEADINGS, tables)
        return None


def _tables(fleet: Fleet, interval: float) -> Iterator[list[tuple[object, ...]]]:
    loads, taken_at, pause = fleet.usage().get(), time.monotonic(), _FIRST_INTERVAL
    while True:
        before = {box.id: box.cpu_seconds for load in loads for box in load.sandboxes}
        time.sleep(pause)
        loads, now = fleet.usage().get(), time.monotonic()
        yield [row for load in loads for row in _rows(load, before, now - taken_at)]
        taken_at, pause = now, interval


def _rows(load: NodeLoad, before: dict[str, float], seconds: float) -> Iterator[tuple[object, ...]]:
    """The node, then its sandboxes, the busiest first."""
    percent = {
        box.id: 100 * max(0, box.cpu_seconds - before.get(box.id, box.cpu_seconds)) / seconds
        for box in load.sandboxes
    }
    free = f"{load.available_memory_bytes >> 20} of {load.host_memory_bytes >> 20} MiB free"
    yield load.node, free, *_figures(load, sum(percent.values()))
    for box in sorted(load.sandboxes, key=lambda b: (-round(percent[b.id]), -b.memory_used_bytes)):
        yield box.id, box.state, *_figures(box, percent[box.id])


def _figures(usage: Usage, percent: float) -> tuple[object, ...]:
    memory = f"{usage.memory_used_bytes >> 20}/{usage.memory_bytes >> 20}"
    disk = f"{usage.disk_used_bytes >> 20}/{usage.disk_bytes >> 20}"
    return usage.vcpu, f"{percent:.0f}", memory, disk
