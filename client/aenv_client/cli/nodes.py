"""aenv node ..., and aenv top."""

import sys
import time
from collections.abc import Iterator
from contextlib import suppress
from typing import Annotated

import typer

from aenv_broker.models import NodeInfo
from aenv_broker.reports import NodeLoad, Usage
from aenv_client.cli import display
from aenv_client.cli.arguments import Json, completer, new_app
from aenv_client.fleet import Fleet

app = new_app("List the nodes, and empty one for maintenance.")
monitoring = new_app()

_TOP_HEADINGS = ("ID", "STATE", "VCPU", "CPU %", "MEMORY MIB", "DISK MIB")
_FIRST_INTERVAL = 0.5


_node_ids = completer(lambda fleet: (node.id for node in fleet.nodes().get()))
NodeId = Annotated[str, typer.Argument(metavar="ID", autocompletion=_node_ids)]


@app.command("list")
def list_nodes(as_json: Json = False) -> None:
    """List the running nodes."""
    with Fleet.connect() as fleet:
        nodes = fleet.nodes().get()
    headings = ("ID", "STATE", "MICROVMS", "MIB", "VMM", "LABELS")
    rows = (
        (
            *(node.id, _state_of(node)),
            *(f"{node.microvms}/{node.max_microvms}", node.allocated_mb, node.platform.vmm),
            ",".join(map("=".join, node.labels.items())) or None,
        )
        for node in nodes
    )
    display.print_json_or_table(as_json, nodes, headings, rows)


@app.command()
def drain(node: NodeId, as_json: Json = False) -> None:
    """Give a node no new sandboxes, and move those it has. Exits with 1 if any stays."""
    with Fleet.connect() as fleet:
        drained = display.follow(fleet.drain(node), "draining")
    if as_json:
        display.print_json(drained)
    else:
        display.print_table(("ID", "NODE"), drained.moved.items())
        for sandbox, fault in drained.left.items():
            display.note(f"{sandbox} did not move: {fault.message} [{fault.code}]")
    raise typer.Exit(bool(drained.left))


@app.command()
def undrain(node: NodeId) -> None:
    """Let a node be given sandboxes again."""
    with Fleet.connect() as fleet:
        fleet.undrain(node).get()


@monitoring.command(rich_help_panel="The stack")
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
            return display.print_table(_TOP_HEADINGS, next(tables))
        with suppress(KeyboardInterrupt):
            display.show_live(_TOP_HEADINGS, tables)
        return None


def _state_of(node: NodeInfo) -> str:
    return "draining" if node.draining else "no network" if node.network_fault else "ready"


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
