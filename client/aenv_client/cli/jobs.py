"""aenv job ..."""

from typing import Annotated

import typer

from aenv_broker.models import JobInfo
from aenv_client.cli import display
from aenv_client.cli.arguments import Json, new_app
from aenv_client.fleet import Fleet
from aenv_client.jobs import CANCELLED, CLOSED

app = new_app("See and cancel the jobs that sandboxes belong to.")


@app.command("list")
def list_jobs(
    only_open: Annotated[bool, typer.Option("--open", help="Leave out the ended.")] = False,
    as_json: Json = False,
) -> None:
    """List the jobs, with those that ended in the last day."""
    with Fleet.connect() as fleet:
        infos = fleet.jobs(ended=not only_open).get()
    headings = ("ID", "NAME", "STATE", "PROCESS", "AGE", "SANDBOXES", "SNAPSHOTS")
    rows = (
        (
            *(info.id, info.name or None, _state(info)),
            *(f"{info.host}:{info.pid}", display.distance(info.created_at)),
            *(info.sandboxes, info.snapshots),
        )
        for info in infos
    )
    display.print_json_or_table(as_json, infos, headings, rows)


@app.command()
def cancel(jobs: Annotated[list[str], typer.Argument(metavar="ID...")]) -> None:
    """End jobs: kill their sandboxes and delete their snapshots."""
    with Fleet.connect() as fleet:
        display.for_each(jobs, lambda job: display.follow(fleet.cancel_job(job), "cancelling"))


def _state(info: JobInfo) -> str:
    if not info.ended:
        return "open"
    if info.sandboxes or info.snapshots:
        return "ending"
    return {CLOSED: "closed", CANCELLED: "cancelled"}.get(info.ended, "expired")
