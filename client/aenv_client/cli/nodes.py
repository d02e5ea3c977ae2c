"""aenv node ..."""

from contextlib import suppress
from typing import Annotated

import typer

from aenv_broker.errors import AenvError
from aenv_broker.models import NodeInfo
from aenv_client._fleet import Fleet
from aenv_client.cli import display
from aenv_client.cli.arguments import Json, new_app

app = new_app("List the nodes, and empty one for maintenance.")


def _node_ids(incomplete: str) -> list[str]:
    with suppress(AenvError), Fleet.connect() as fleet:
        return [node.id for node in fleet.nodes().get() if node.id.startswith(incomplete)]
    return []


NodeId = Annotated[str, typer.Argument(metavar="ID", autocompletion=_node_ids)]


def _state_of(node: NodeInfo) -> str:
    return "draining" if node.draining else "no network" if node.network_fault else "ready"


@app.command("list")
def list_nodes(as_json: Json = False) -> None:
    """List the running nodes."""
    with Fleet.connect() as fleet:
        nodes = fleet.nodes().get()
    if as_json:
        return display.print_json(nodes)
    return display.print_table(
        ("ID", "STATE", "MICROVMS", "MIB", "VMM", "LABELS"),
        (
            (
                *(node.id, _state_of(node)),
                *(f"{node.microvms}/{node.max_microvms}", node.allocated_mb, node.platform.vmm),
                ",".join(map("=".join, node.labels.items())) or None,
            )
            for node in nodes
        ),
    )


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
