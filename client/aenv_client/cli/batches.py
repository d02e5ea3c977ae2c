"""aenv batch ..."""

from pathlib import Path
from typing import Annotated

import typer

from aenv_broker.records.batches import BatchInfo
from aenv_client.cli import display
from aenv_client.cli.arguments import Json, completer, new_app
from aenv_client.fleet import Fleet

app = new_app("See, read, cancel and delete the batches of `aenv rollout --detach`.")

_ids = completer(lambda fleet: (batch.id for batch in fleet.batches().get()))
BatchId = Annotated[str, typer.Argument(metavar="ID", autocompletion=_ids)]
BatchIds = Annotated[list[str], typer.Argument(metavar="ID...", autocompletion=_ids)]


@app.command("list")
def list_batches(as_json: Json = False) -> None:
    """List the batches, oldest first."""
    with Fleet.connect() as fleet:
        infos = [batch.info for batch in fleet.batches().get()]
        note_if_unserved(fleet, *infos)
    headings = ("ID", "NAME", "STATE", "AGE", "DONE", "RUNNING", "MEAN REWARD", "ERRORS")
    rows = (
        (
            *(info.id, info.name or None, info.state, display.distance(info.created_at)),
            *(f"{info.done}/{info.episodes}", info.running, _rounded(info.mean_reward)),
            info.guest_errors + info.caller_errors + info.infrastructure_errors,
        )
        for info in infos
    )
    display.print_json_or_table(as_json, infos, headings, rows)


@app.command()
def show(batch: BatchId, as_json: Json = False) -> None:
    """Show how far a batch has got."""
    with Fleet.connect() as fleet:
        note_if_unserved(fleet, info := fleet.batch(batch).get().info)
    fields = info.model_dump(mode="json", exclude={"format", "id", "total_reward", "is_attached"})
    fields |= {
        "cause": info.cause and info.cause.message,
        "mean_reward": _rounded(info.mean_reward),
    }
    rows = ((name.replace("_", " "), value) for name, value in fields.items())
    display.print_json_or_table(as_json, info, ("", info.id), rows)


@app.command()
def results(
    batch: BatchId,
    follow: Annotated[bool, typer.Option("--follow", "-f", help="Until it has ended.")] = False,
    files: Annotated[
        Path | None, typer.Option(metavar="FOLDER", help="Copy the collected files into it.")
    ] = None,
) -> None:
    """Print a batch's results, a line of JSON for each episode."""
    with Fleet.connect() as fleet:
        note_if_unserved(fleet, (found := fleet.batch(batch).get()).info)
        for record in found.results(follow=follow):
            print((found.download(record, files).get() if files else record).to_json(), flush=True)
    if found.info.done < found.info.episodes:
        done, state = f"{found.info.done} of {found.info.episodes}", found.info.state
        display.note(f"{done} episodes have a result; the batch is {state}")
        raise typer.Exit(found.info.has_ended)


@app.command()
def cancel(batches: BatchIds) -> None:
    """Stop batches. The results that they have are kept."""
    with Fleet.connect() as fleet:
        display.for_each(batches, lambda batch: fleet.batch(batch).get().cancel().get())


@app.command()
def delete(batches: BatchIds) -> None:
    """Stop batches, and delete their results and files."""
    with Fleet.connect() as fleet:
        display.for_each(
            batches, lambda batch: display.follow(fleet.batch(batch).get().delete(), "deleting")
        )


def note_if_unserved(fleet: Fleet, *infos: BatchInfo) -> None:
    is_waiting = any(info.state == "running" and not info.is_attached for info in infos)
    if is_waiting and not fleet.runners().get():
        display.note("no runner is running, so batches wait: start one with `aenv runner`")


def _rounded(reward: float | None) -> float | None:
    return None if reward is None else round(reward, 4)
