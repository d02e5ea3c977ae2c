"""aenv store ..."""

from typing import Annotated

import typer

from aenv_client.cli import display
from aenv_client.cli.arguments import Json, new_app
from aenv_client.fleet import Fleet

app = new_app("Look after the repository that holds snapshots and templates.")


@app.command()
def du(as_json: Json = False) -> None:
    """Show what takes the space: in all, and what nothing else shares."""
    with Fleet.connect() as fleet:
        usage = display.follow(fleet.store.usage(), "measuring")
    rows: list[tuple[str, ...]] = [
        (item.kind, item.name, _mib(item.total_bytes), _mib(item.own_bytes)) for item in usage.items
    ]
    rows.append(("unreferenced", "-", _mib(usage.unreferenced_bytes), "-"))
    rows.append(("repository", usage.location, _mib(usage.total_bytes), "-"))
    for node in usage.nodes:
        rows.append(("staging", node.node, _mib(node.staged_bytes), "-"))
        rows.append(("cache", node.node, _mib(node.cached_bytes), "-"))
    display.print_json_or_table(as_json, usage, ("KIND", "NAME", "MIB", "OWN MIB"), rows)


@app.command()
def verify(as_json: Json = False) -> None:
    """Read everything back and check it. Exits with 1 if anything is damaged or missing."""
    with Fleet.connect() as fleet:
        found = display.follow(fleet.store.verify(), "verifying")
    if as_json:
        display.print_json(found)
    elif found.clean:
        print(f"clean: {found.items} items, {found.layers} layers, {found.chunks} chunks")
    else:
        display.print_table(("DAMAGED", "PROBLEM"), ((d.item, d.problem) for d in found.damage))
    raise typer.Exit(not found.clean)


@app.command()
def gc(
    caches: Annotated[
        bool, typer.Option("--caches", help="Booted templates and cached steps too.")
    ] = False,
    as_json: Json = False,
) -> None:
    """Delete what nothing needs. It is safe while the fleet is busy."""
    with Fleet.connect() as fleet:
        done = display.follow(fleet.store.gc(caches=caches), "collecting")
    summary = f"deleted {done.layers} layers, and freed {_mib(done.freed_bytes)} MiB"
    display.print_json(done) if as_json else print(summary)


def _mib(size: int) -> str:
    return f"{size / (1 << 20):.1f}"
