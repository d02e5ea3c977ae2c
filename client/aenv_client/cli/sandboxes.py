"""The commands that make, change and list sandboxes."""

import re
from typing import Annotated, Literal

import typer

from aenv_broker.egress import Egress
from aenv_broker.errors import InvalidRequest
from aenv_broker.models import BASE_TEMPLATE
from aenv_client._placement.reserve import DEFAULT_WAIT
from aenv_client.cli import display
from aenv_client.cli.arguments import (
    Cpu,
    Disk,
    DiskOnly,
    Json,
    Lifetime,
    Memory,
    Node,
    OnTimeout,
    SandboxId,
    SandboxIds,
    Service,
    User,
    assignments,
    new_app,
)
from aenv_client.fleet import Fleet
from aenv_tasks.containers import Drive

app = new_app()
_PANEL = "Sandboxes"

NewLifetime = Annotated[float | None, typer.Option(metavar="S", help="Seconds to run for.")]
Labels = Annotated[
    list[str] | None, typer.Option("--label", metavar="NAME=VALUE", help="Its node must have this.")
]
Wait = Annotated[float, typer.Option(metavar="S", help="Seconds to wait for room.")]
EgressDefault = Annotated[
    Literal["open", "closed"] | None, typer.Option("--egress", help="For what no list names.")
]
Allow = Annotated[list[str] | None, typer.Option(metavar="CIDR|NAME", help="It may reach this.")]
Deny = Annotated[list[str] | None, typer.Option(metavar="CIDR|NAME", help="It may not reach this.")]


@app.command(rich_help_panel=_PANEL)
def run(
    image: Annotated[
        str, typer.Option(metavar="REF", help="An image, template or snapshot.")
    ] = BASE_TEMPLATE,
    cpu: Cpu = None,
    memory: Memory = None,
    disk: Disk = None,
    drives: Annotated[
        list[str] | None,
        typer.Option(
            "--drive", metavar="PATH[:ro][=REF]", help="Mount an image, or an empty volume."
        ),
    ] = None,
    entrypoint: Annotated[
        bool,
        typer.Option("--entrypoint", help="Begin with the image's ENTRYPOINT and CMD running."),
    ] = False,
    cmd: Annotated[
        list[str] | None, typer.Argument(metavar="[-- CMD...]", help="In place of the image's CMD.")
    ] = None,
    node: Node = None,
    labels: Labels = None,
    wait: Wait = DEFAULT_WAIT,
    timeout: Lifetime = 600,
    on_timeout: OnTimeout = "pause",
    auto_resume: Annotated[
        bool, typer.Option("--auto-resume", help="When paused, resume at the next command.")
    ] = False,
    egress: EgressDefault = None,
    allow: Allow = None,
    deny: Deny = None,
    as_json: Json = False,
) -> None:
    """Start a sandbox and print its id."""
    with Fleet.connect() as fleet:
        creation = fleet.create(
            image,
            vcpu=cpu,
            memory_mb=memory,
            disk_mb=disk,
            drives=dict(map(_parse_drive, drives or ())),
            entrypoint=entrypoint,
            cmd=cmd or None,
            node=node,
            labels=assignments("--label", labels),
            wait=wait,
            egress=_egress_from(egress, allow, deny),
            timeout=timeout or None,
            on_timeout=on_timeout,
            auto_resume=auto_resume,
        )
        box = display.follow(creation, "starting")
    display.print_json(box.info) if as_json else print(box.id)


@app.command(rich_help_panel=_PANEL)
def fork(
    sandbox: SandboxId,
    count: Annotated[int, typer.Option("--count", "-n", help="How many children.")] = 1,
    spread: Annotated[bool, typer.Option("--spread", help="Over the nodes.")] = False,
    wait: Wait = DEFAULT_WAIT,
    timeout: NewLifetime = None,
    egress: EgressDefault = None,
    allow: Allow = None,
    deny: Deny = None,
    as_json: Json = False,
) -> None:
    """Copy a running sandbox, and print each child's id."""
    with Fleet.connect() as fleet:
        parent, policy = fleet.sandbox(sandbox).get(), _egress_from(egress, allow, deny)
        forking = parent.fork(count, timeout=timeout, egress=policy, wait=wait, spread=spread)
        children = display.follow(forking, "forking")
    if as_json:
        display.print_json([child.info for child in children])
    else:
        print(*(child.id for child in children), sep="\n")


@app.command("list", rich_help_panel=_PANEL)
def list_sandboxes(
    ended: Annotated[bool, typer.Option("--all", "-a", help="Killed and failed ones too.")] = False,
    as_json: Json = False,
) -> None:
    """List the sandboxes."""
    with Fleet.connect() as fleet:
        infos = [box.info for box in fleet.sandboxes(ended=ended).get()]
    headings = ("ID", "STATE", "NODE", "CPU", "MIB", "AGE", "EXPIRES", "DETAIL")
    rows = (
        (
            *(info.id, info.state, info.node, info.resources.vcpu, info.resources.memory_mb),
            *(display.distance(info.created_at), display.distance(info.expires_at)),
            info.cause.message.partition("\n")[0]
            if info.cause
            else info.durability and f"in {info.durability}",
        )
        for info in infos
    )
    display.print_json_or_table(as_json, infos, headings, rows)


@app.command(rich_help_panel=_PANEL)
def pause(
    sandbox: SandboxId,
    durability: Annotated[
        Literal["memory", "node", "repository"], typer.Option(help="Wait until it is saved there.")
    ] = "memory",
    disk_only: DiskOnly = False,
) -> None:
    """Freeze a sandbox. It soon gives back its memory."""
    with Fleet.connect() as fleet:
        box = fleet.sandbox(sandbox).get()
        display.follow(box.pause(durability=durability, disk_only=disk_only), "pausing")


@app.command(rich_help_panel=_PANEL)
def resume(
    sandbox: SandboxId,
    timeout: NewLifetime = None,
    node: Node = None,
    reboot: Annotated[bool, typer.Option("--reboot", help="Keep only its disk.")] = False,
    cpu: Cpu = None,
    memory: Memory = None,
) -> None:
    """Let a paused sandbox run on."""
    with Fleet.connect() as fleet:
        box = fleet.sandbox(sandbox).get()
        resuming = box.resume(timeout=timeout, node=node, reboot=reboot, vcpu=cpu, memory_mb=memory)
        display.follow(resuming, "resuming")


@app.command(rich_help_panel=_PANEL)
def timeout(
    sandbox: SandboxId,
    seconds: Annotated[float, typer.Argument(metavar="S", help="From now; 0 for no limit.")],
    on_timeout: Annotated[
        Literal["pause", "pause_disk", "kill"] | None,
        typer.Option(help="Change what happens then."),
    ] = None,
) -> None:
    """Set how much longer a sandbox runs."""
    with Fleet.connect() as fleet:
        fleet.sandbox(sandbox).get().set_timeout(seconds or None, on_timeout=on_timeout).get()


@app.command("egress", rich_help_panel=_PANEL)
def set_egress(
    sandbox: SandboxId,
    default: Annotated[
        Literal["open", "closed"] | None, typer.Argument(help="For what no list names.")
    ] = None,
    allow: Allow = None,
    deny: Deny = None,
) -> None:
    """Replace what a running sandbox may connect to; or with no policy, show it."""
    with Fleet.connect() as fleet:
        box = fleet.sandbox(sandbox).get()
        if policy := _egress_from(default, allow, deny):
            box.set_egress(policy).get()
        elif box.info.egress:
            display.print_json(box.info.egress)


@app.command(rich_help_panel=_PANEL)
def rm(sandboxes: SandboxIds) -> None:
    """Kill sandboxes."""
    with Fleet.connect() as fleet:
        display.for_each(sandboxes, lambda sandbox: fleet.sandbox(sandbox).get().kill().get())


@app.command(rich_help_panel=_PANEL)
def logs(sandbox: SandboxId) -> None:
    """Show a sandbox's changes of state, and its kernel's console."""
    with Fleet.connect() as fleet:
        print(fleet.sandbox(sandbox).get().logs().get())


@app.command(rich_help_panel=_PANEL)
def cp(
    source: Annotated[str, typer.Argument(help="A local path, or ID:PATH.")],
    target: Annotated[str, typer.Argument(help="ID:PATH, or a local path.")],
    user: User = None,
    service: Service = None,
) -> None:
    """Copy a file or folder into or out of a sandbox."""
    inside_source, inside_target = (
        re.fullmatch(r"([a-z0-9-]+):(.*)", p, re.S) for p in (source, target)
    )
    inside = inside_source or inside_target
    if not inside or (inside_source and inside_target):
        raise InvalidRequest(
            "exactly one of the paths must be ID:PATH; write ./a:b for a local a:b"
        )
    with Fleet.connect() as fleet:
        box, path = fleet.sandbox(inside[1]).get(), inside[2] or "."
        if inside_source:
            display.follow(box.download(path, target, user=user, service=service), "downloading")
        else:
            display.follow(box.upload(source, path, user=user, service=service), "uploading")


def _parse_drive(text: str) -> tuple[str, Drive]:
    place, _, source = text.partition("=")
    return place.removesuffix(":ro"), Drive(source or None, read_only=place.endswith(":ro"))


def _egress_from(default: EgressDefault, allow: Allow, deny: Deny) -> Egress | None:
    if not (default or allow or deny):
        return None
    return Egress.checked(default=default, allow=allow or (), deny=deny or ())
