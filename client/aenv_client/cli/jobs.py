"""aenv job ..."""

from typing import Annotated

import typer

from aenv_client.cli import display
from aenv_client.cli.arguments import Json, new_app
from aenv_client.fleet import Fleet

app = new_app("See and cancel the jobs that sandboxes belong to.")


@app.command("list")
def list_jobs(as_json: Json = False) -> None:
    """List the jobs."""
    with Fleet.connect() as fleet:
        infos = fleet.jobs().get()
    headings = ("ID", "NAME", "STATE", "PROCESS", "AGE", "SANDBOXES", "SNAPSHOTS")
    rows = (
        (
            *(info.id, info.name or None, "ending" if info.ended else "open"),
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
