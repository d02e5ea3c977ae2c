"""aenv tree: which sandboxes and snapshots came from which."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Annotated

import typer

from aenv_broker.errors import NotFound
from aenv_broker.models import SandboxInfo, SnapshotInfo
from aenv_broker.text import one_line
from aenv_client.cli import display
from aenv_client.cli.arguments import Json, new_app
from aenv_client.fleet import Fleet

app = new_app()


@dataclass
class _Member:
    id: str
    kind: str
    detail: str = ""
    parent: str | None = None
    wanted: bool = False
    """Shown for its own sake, and not only as an ancestor."""
    children: list["_Member"] = field(default_factory=list)


@app.command(rich_help_panel="Sandboxes")
def tree(
    root: Annotated[
        str | None, typer.Argument(metavar="[ID]", help="Only what came from this.")
    ] = None,
    ended: Annotated[bool, typer.Option("--all", "-a", help="Killed and failed ones too.")] = False,
    as_json: Json = False,
) -> None:
    """Show the lineage of sandboxes and snapshots."""
    with Fleet.connect() as fleet:
        sandboxes = [box.info for box in fleet.sandboxes(ended=True).get()]
        snapshots = [snapshot.info for snapshot in fleet.snapshots().get()]
    members = _family(sandboxes, snapshots, ended=ended)
    root = next((each.id for each in snapshots if root and each.name == root), root)
    if root and root not in members:
        raise NotFound(f"no sandbox or snapshot here is {root!r}, or came from it")
    roots = [members[root]] if root else [m for m in members.values() if m.wanted and not m.parent]
    if as_json:  # flat, as a lineage can be deeper than a JSON parser allows
        rows = ({k: getattr(m, k) for k in ("id", "kind", "parent")} for _, m in _walk(roots))
        return display.print_json(list(rows))
    for branches, member in _walk(roots):
        print(one_line(f"{branches}{member.id}  {member.detail}".rstrip()))
    return None


def _family(
    sandboxes: Sequence[SandboxInfo], snapshots: Sequence[SnapshotInfo], *, ended: bool
) -> dict[str, _Member]:
    members: dict[str, _Member] = {}
    infos: list[SandboxInfo | SnapshotInfo] = [*sandboxes, *snapshots]
    for info in sorted(infos, key=lambda each: each.created_at):
        if isinstance(info, SnapshotInfo):
            detail = f"snapshot {info.name or ''}"
            members[info.id] = _Member(info.id, "snapshot", detail, info.sandbox or None, True)
        else:
            detail, wanted = f"{info.state} on {info.node}", ended or not info.state.is_final
            members[info.id] = _Member(
                info.id, "sandbox", detail, info.parent or info.source, wanted
            )
    for member in list(members.values()):
        if member.parent:  # a template, or something whose record has gone
            members.setdefault(member.parent, _Member(member.parent, "source"))
    for member in [each for each in members.values() if each.wanted]:
        while member.parent and not (member := members[member.parent]).wanted:
            member.wanted = True
    for member in members.values():
        if member.parent and member.wanted:
            members[member.parent].children.append(member)
    return members


def _walk(roots: Sequence[_Member]) -> Iterator[tuple[str, _Member]]:
    waiting = [("", "", root) for root in reversed(roots)]
    while waiting:
        branches, indent, member = waiting.pop()
        yield branches, member
        for place, child in enumerate(reversed(member.children)):
            branch, below = ("├─ ", "│  ") if place else ("└─ ", "   ")
            waiting.append((indent + branch, indent + below, child))
