"""aenv up, down, status and doctor, and the processes of a stack: worker, runner and flower."""

import os
import signal
from pathlib import Path
from typing import Annotated

import typer

from aenv_broker.home import Home, read_refusal
from aenv_broker.redis_address import RedisAddress
from aenv_broker.reports import Report
from aenv_broker.settings import Settings, load_settings
from aenv_client import _stack
from aenv_client.cli import display
from aenv_client.cli.arguments import Config, Json, new_app
from aenv_client.fleet import Fleet, find_redis_url

app = new_app()
_PANEL = "The stack"


@app.command(rich_help_panel=_PANEL)
def up(
    nodes: Annotated[int | None, typer.Option(metavar="N", help="How many nodes.")] = None,
    detach: Annotated[bool, typer.Option("--detach", "-d", help="Return once it is up.")] = False,
    config: Config = None,
) -> None:
    """Start Redis, nodes, a runner, a gateway and Flower on this machine."""
    home, settings = Home.from_environment(), _load(config).changed("stack", nodes=nodes)
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    with display.busy("starting the stack"):
        stack = _stack.start(home, settings, owner=None if detach else os.getpid())
    try:
        _print_status(stack.redis_url, as_json=False)
        if not detach:
            display.note("running; Ctrl-C stops it")
            _stack.await_exit(stack.pid, None)
            if refusal := read_refusal(home.refusal_file):
                raise refusal
    except KeyboardInterrupt:
        down()


@app.command(rich_help_panel=_PANEL)
def down() -> None:
    """Stop the stack. Running sandboxes end; paused ones and snapshots are kept."""
    home = Home.from_environment()
    with display.busy("stopping the stack"):
        if not _stack.stop(home):
            display.note(f"no stack is running in {home.path}")
        if any(home.path.glob("nodes/*/vms")):  # a node that stops in good order removes it
            _stack.run_role("sweep", home, Settings())


@app.command(rich_help_panel=_PANEL)
def status(as_json: Json = False) -> None:
    """Show the stack's addresses and its nodes."""
    _print_status(find_redis_url(), as_json=as_json)


@app.command(rich_help_panel=_PANEL)
def doctor(
    fetch_firecracker: Annotated[
        bool, typer.Option("--fetch-firecracker", help="First download an official release.")
    ] = False,
    config: Config = None,
    as_json: Json = False,
) -> None:
    """Say which VMM a node here would use, why, and how to mend what is missing."""
    home, settings = Home.from_environment(), load_settings(config)
    if fetch_firecracker:
        with display.busy("fetching Firecracker"):
            folder = _stack.run_role("fetch-firecracker", home, settings)
        display.note(f"Firecracker is in {folder}")
    with display.busy("examining this host"):
        report = Report.model_validate_json(_stack.run_role("doctor", home, settings))
    rows = (
        (found.subject, found.level, " ".join(found.detail.split())) for found in report.findings
    )
    display.print_json_or_table(as_json, report, ("CHECK", "RESULT", "DETAIL"), rows)
    raise typer.Exit(any(found.level == "problem" for found in report.findings))


@app.command(rich_help_panel=_PANEL)
def worker(config: Config = None) -> None:
    """Run one node of a fleet whose Redis is elsewhere."""
    _stack.become("node", Home.from_environment(), _load(config))


@app.command(rich_help_panel=_PANEL)
def runner(config: Config = None) -> None:
    """Run one runner, which carries out detached batches and Celery signatures."""
    settings = load_settings(config)
    settings = settings.model_copy(update={"redis_url": settings.redis_url or find_redis_url()})
    _stack.become("runner", Home.from_environment(), settings)


@app.command(rich_help_panel=_PANEL)
def flower(config: Config = None) -> None:
    """Run Flower for a fleet whose Redis is elsewhere. It needs FLOWER_BASIC_AUTH=USER:PASSWORD."""
    _stack.become("flower", Home.from_environment(), load_settings(config))


def _load(config: Path | None) -> Settings:
    settings = load_settings(config)
    for warning in settings.idle_keys():
        display.note(warning)
    return settings


def _print_status(redis_url: str, *, as_json: bool) -> None:
    with Fleet.connect(redis_url) as fleet:
        nodes, runners = fleet.nodes().get(), fleet.runners().get()
        timed_out = fleet.store.timed_out().get()
    home = Home.from_environment()
    stack = home.running_stack()
    stack = stack if stack and stack.redis_url == redis_url else None
    if as_json:
        own = ("redis_pid", "flower_url", "flower_user", "flower_password", "api_url")
        return display.print_json(
            {
                "redis_url": redis_url,
                **{name: stack and getattr(stack, name) for name in own},
                "api_key": stack and stack.api_url and (stack.api_key or home.first_key()),
                "nodes": [{**n.model_dump(mode="json"), "vmm": n.platform.vmm} for n in nodes],
                "runners": runners,
                "timed_out": timed_out.model_dump(),
            }
        )
    rows = [("redis", stack and stack.redis_pid, str(RedisAddress.parse(redis_url)))]
    if stack and stack.api_url:
        rows.append(("gateway", None, f"{stack.api_url} (`aenv env` prints its key)"))
    if stack and stack.flower_url:
        rows.append(("flower", None, f"{stack.flower_url} (the login is in `aenv status --json`)"))
    for node in nodes:
        platform = node.platform
        rows.append(
            (node.id, node.pid, f"{platform.vmm} {platform.version} ({platform.accelerator})")
        )
    rows += (("runner", None, name) for name in runners)
    if timed_out.sandboxes:
        held = f"{timed_out.sandboxes} paused sandboxes hold {timed_out.saved_bytes >> 20} MiB"
        rows.append(("timed out", None, f"{held} (`aenv store prune` removes them)"))
    return display.print_table(("PART", "PID", "DETAIL"), rows)
