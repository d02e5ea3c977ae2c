"""Arguments that several modules' commands share, and their completion."""

from collections.abc import Callable, Iterable
from contextlib import suppress
from pathlib import Path
from typing import Annotated, Literal

import typer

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


def completer(list_names: Callable[[Fleet], Iterable[str]]) -> Callable[[str], list[str]]:
    def complete(incomplete: str) -> list[str]:
        with suppress(AenvError), Fleet.connect() as fleet:
            return [name for name in list_names(fleet) if name.startswith(incomplete)]
        return []

    return complete


def assignments(option: str, given: list[str] | None) -> dict[str, str]:
    if not all("=" in each for each in given or ()):
        raise InvalidRequest(f"{option} takes NAME=VALUE")
    return dict(each.split("=", 1) for each in given or ())


_sandbox_ids = completer(lambda fleet: (box.id for box in fleet.sandboxes().get()))
_snapshot_names = completer(lambda fleet: (s.name or s.id for s in fleet.snapshots().get()))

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
Service = Annotated[str | None, typer.Option(metavar="NAME", help="One of a Compose file's.")]
Lifetime = Annotated[float, typer.Option(metavar="S", help="Seconds to run for; 0 for no limit.")]
OnTimeout = Annotated[
    Literal["pause", "pause_disk", "kill"], typer.Option(help="What happens at the timeout.")
]
Cpu = Annotated[int | None, typer.Option(help="Virtual CPUs.")]
Memory = Annotated[int | None, typer.Option(metavar="MIB", help="Memory in MiB.")]
DiskOnly = Annotated[bool, typer.Option("--disk-only", help="Leave its memory out.")]
Disk = Annotated[int | None, typer.Option(metavar="MIB", help="The disk's size in MiB.")]
Node = Annotated[str | None, typer.Option(metavar="ID", help="The node to run it on.")]
Concurrency = Annotated[int, typer.Option("--concurrency", "-j", help="Sandboxes at once.")]
Retries = Annotated[
    int, typer.Option(help="For each episode, after the infrastructure's failures.")
]
RoomWait = Annotated[
    float, typer.Option(metavar="S", help="Seconds to wait for room in a full fleet.")
]
