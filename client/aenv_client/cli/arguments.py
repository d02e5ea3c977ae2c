"""Arguments that several commands share, and their completion."""

from contextlib import suppress
from pathlib import Path
from typing import Annotated, Literal

import typer

from aenv_broker.egress import Egress
from aenv_broker.errors import AenvError, InvalidRequest
from aenv_client.fleet import Fleet


def new_app(help_text: str | None = None, *, completion: bool = False) -> typer.Typer:
    return typer.Typer(
        help=help_text,
        add_completion=completion,
        no_args_is_help=True,
        pretty_exceptions_enable=False,  # they would print variables, passwords among them
        context_settings={"help_option_names": ["-h", "--help"]},
    )


def _sandbox_ids(incomplete: str) -> list[str]:
    with suppress(AenvError), Fleet.connect() as fleet:
        return [box.id for box in fleet.sandboxes().get() if box.id.startswith(incomplete)]
    return []


def _snapshot_names(incomplete: str) -> list[str]:
    with suppress(AenvError), Fleet.connect() as fleet:
        names = (snapshot.name or snapshot.id for snapshot in fleet.snapshots().get())
        return [name for name in names if name.startswith(incomplete)]
    return []


SandboxId = Annotated[str, typer.Argument(metavar="ID", autocompletion=_sandbox_ids)]
SandboxIds = Annotated[list[str], typer.Argument(metavar="ID...", autocompletion=_sandbox_ids)]
SnapshotName = Annotated[
    str, typer.Argument(help="Its id or name.", autocompletion=_snapshot_names)
]
SnapshotNames = Annotated[
    list[str], typer.Argument(help="Ids or names.", autocompletion=_snapshot_names)
]

Json = Annotated[bool, typer.Option("--json", help="Print JSON.")]
Config = Annotated[Path | None, typer.Option(metavar="FILE", help="An agentenv.yaml to use.")]
User = Annotated[
    str | None, typer.Option("--user", "-u", help="The guest's user; by default the image's.")
]
Lifetime = Annotated[float, typer.Option(metavar="S", help="Seconds to run for; 0 for no limit.")]
NewLifetime = Annotated[float | None, typer.Option(metavar="S", help="Seconds to run for.")]
OnTimeout = Annotated[
    Literal["pause", "pause_disk", "kill"], typer.Option(help="What happens at the timeout.")
]
Cpu = Annotated[int | None, typer.Option(help="Virtual CPUs.")]
Memory = Annotated[int | None, typer.Option(metavar="MIB", help="Memory in MiB.")]
DiskOnly = Annotated[bool, typer.Option("--disk-only", help="Leave its memory out.")]
Disk = Annotated[int | None, typer.Option(metavar="MIB", help="The disk's size in MiB.")]
Node = Annotated[str | None, typer.Option(metavar="ID", help="The node to run it on.")]
Labels = Annotated[
    list[str] | None, typer.Option("--label", metavar="NAME=VALUE", help="Its node must have this.")
]
Wait = Annotated[float, typer.Option(metavar="S", help="Seconds to wait for room.")]
EgressDefault = Annotated[
    Literal["open", "closed"] | None, typer.Option("--egress", help="For what no list names.")
]
Allow = Annotated[list[str] | None, typer.Option(metavar="CIDR|NAME", help="It may reach this.")]
Deny = Annotated[list[str] | None, typer.Option(metavar="CIDR|NAME", help="It may not reach this.")]


def egress_from(default: EgressDefault, allow: Allow, deny: Deny) -> Egress | None:
    if not (default or allow or deny):
        return None
    return Egress.checked(default=default, allow=allow or (), deny=deny or ())


def labels_from(labels: Labels) -> dict[str, str]:
    if not all("=" in label for label in labels or ()):
        raise InvalidRequest("--label takes NAME=VALUE")
    return dict(label.split("=", 1) for label in labels or ())
