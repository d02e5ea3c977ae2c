"""aenv snapshot ..., and the commands that look back to a snapshot."""

from typing import Annotated

import typer

from aenv_client.cli import display
from aenv_client.cli.arguments import (
    DiskOnly,
    Json,
    Lifetime,
    Node,
    OnTimeout,
    SandboxId,
    SnapshotName,
    SnapshotNames,
    new_app,
)
from aenv_client.fleet import Fleet

history = new_app()
app = new_app("Save sandboxes, and start new ones from what was saved.")


@app.command()
def create(
    sandbox: SandboxId,
    name: Annotated[str | None, typer.Option(help="Moves here from any older snapshot.")] = None,
    wait: Annotated[bool, typer.Option("--wait", help="Until it is in the repository.")] = False,
    disk_only: DiskOnly = False,
    as_json: Json = False,
) -> None:
    """Snapshot a running sandbox, and print the snapshot's id."""
    with Fleet.connect() as fleet:
        box = fleet.sandbox(sandbox).get()
        snapshot = display.follow(box.snapshot(name, disk_only=disk_only), "snapshotting")
        info = display.follow(snapshot.uploaded(), "uploading") if wait else snapshot.info
    display.print_json(info) if as_json else print(info.id)


@app.command()
def restore(
    snapshot: SnapshotName,
    timeout: Lifetime = 600,
    on_timeout: OnTimeout = "pause",
    node: Node = None,
    as_json: Json = False,
) -> None:
    """Start a new sandbox from a snapshot, and print its id."""
    with Fleet.connect() as fleet:
        source = fleet.snapshot(snapshot).get()
        creation = fleet.create(source, timeout=timeout or None, on_timeout=on_timeout, node=node)
        box = display.follow(creation, "restoring")
    display.print_json(box.info) if as_json else print(box.id)


@app.command("list")
def list_snapshots(as_json: Json = False) -> None:
    """List the snapshots."""
    with Fleet.connect() as fleet:
        infos = [snapshot.info for snapshot in fleet.snapshots().get()]
    headings = ("ID", "NAME", "SANDBOX", "AGE", "ADDED MIB", "IN")
    rows = (
        (
            *(info.id, info.name, info.sandbox, display.distance(info.created_at)),
            *(f"{info.added_bytes / (1 << 20):.1f}", info.durability),
        )
        for info in infos
    )
    display.print_json_or_table(as_json, infos, headings, rows)


@app.command()
def rm(snapshots: SnapshotNames) -> None:
    """Delete snapshots. Sandboxes that were restored from them carry on."""
    with Fleet.connect() as fleet:
        display.for_each(snapshots, lambda name: fleet.snapshot(name).get().delete().get())


@history.command(rich_help_panel="Sandboxes")
def rollback(sandbox: SandboxId, snapshot: SnapshotName) -> None:
    """Put a sandbox back to a snapshot. It keeps its id."""
    with Fleet.connect() as fleet:
        display.follow(fleet.sandbox(sandbox).get().rollback(snapshot), "rolling back")


@history.command(rich_help_panel="Sandboxes")
def diff(
    sandbox: SandboxId,
    snapshot: SnapshotName,
    folder: Annotated[str, typer.Argument(help="Only what is under this.")] = "/",
) -> None:
    """List the files that have changed since a snapshot."""
    with Fleet.connect() as fleet:
        changes = display.follow(fleet.sandbox(sandbox).get().diff(snapshot, folder), "comparing")
    # So that a backslash in a name is not taken for one of the table's escapes.
    rows = ((each.kind, each.path.replace("\\", "\\\\")) for each in changes)
    display.print_table(("CHANGE", "PATH"), rows)
