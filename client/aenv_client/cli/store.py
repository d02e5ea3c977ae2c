"""aenv store ..."""

import re
from typing import Annotated

import typer

from aenv_broker.errors import InvalidRequest
from aenv_client.cli import display
from aenv_client.cli.arguments import Json, new_app
from aenv_client.fleet import Fleet

app = new_app("Look after the repository that holds snapshots and templates.")
_SECONDS = {"d": 24 * 3600, "h": 3600, "m": 60, "s": 1}


@app.command()
def du(as_json: Json = False) -> None:
    """Show what takes the space: in all, and what nothing else shares."""
    with Fleet.connect() as fleet:
        usage = display.follow(fleet.store.usage(), "measuring")
    rows: list[tuple[str, ...]] = [
        (item.kind, item.name, _mib(item.total_bytes), _mib(item.own_bytes)) for item in usage.items
    ]
    if timed_out := sum(bool(item.timed_out_at) for item in usage.items):
        rows.append(("timed out", f"{timed_out} of the paused", "-", _mib(usage.timed_out_bytes)))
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
    """Compact, and delete what nothing needs. The fleet also does so by itself."""
    with Fleet.connect() as fleet:
        done = display.follow(fleet.store.gc(caches=caches), "collecting")
    summary = f"deleted {done.layers} layers, and freed {_mib(done.freed_bytes)} MiB"
    display.print_json(done) if as_json else print(summary)


@app.command()
def prune(
    older_than: Annotated[
        str, typer.Option(metavar="AGE", help="Such as 7d, 12h, 30m or 0s, since its timeout.")
    ],
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Only list them.")] = False,
    as_json: Json = False,
) -> None:
    """Kill the sandboxes that their timeouts paused long ago, and print their ids."""
    if not (age := re.fullmatch(r"([0-9]{1,9}(?:\.[0-9]+)?)([dhms])", older_than)):
        raise InvalidRequest("--older-than takes a number and a unit, such as 7d, 12h, 30m or 0s")
    with Fleet.connect() as fleet:
        pruning = fleet.store.prune(float(age[1]) * _SECONDS[age[2]], dry_run=dry_run)
        infos = display.follow(pruning, "pruning")
    if as_json:
        display.print_json(infos)
    else:
        print("".join(f"{info.id}\n" for info in infos), end="")


def _mib(size: int) -> str:
    return f"{size / (1 << 20):.1f}"
