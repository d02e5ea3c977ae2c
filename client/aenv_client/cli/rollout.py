"""aenv rollout"""

import signal
import statistics
import sys
import time
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from contextlib import closing, contextmanager
from pathlib import Path
from typing import Annotated

import typer

from aenv_broker.errors import InvalidRequest
from aenv_client.cli import display
from aenv_client.cli.arguments import Concurrency, Json, Retries, RoomWait, new_app
from aenv_client.cli.batches import note_if_unserved
from aenv_client.fleet import Fleet
from aenv_client.rollouts import _supply
from aenv_client.rollouts.declared import episodes_of
from aenv_client.rollouts.records import EpisodeRecord
from aenv_client.rollouts.result_file import ResultFile, Score, open_results
from aenv_client.rollouts.task_file import read_tasks
from aenv_client.rollouts.tasks import Grading
from aenv_client.runner.attached import run_attached

app = new_app()

_PLAIN_PROGRESS_SECONDS = 30
_ERRORS_SHOWN = 10


@app.command()
def rollout(
    tasks: Annotated[Path, typer.Argument(help="JSON Lines, or a JSON array.")],
    out: Annotated[
        Path | None,
        typer.Option("--out", "-o", metavar="FILE", help="For the results; else results.jsonl."),
    ] = None,
    detach: Annotated[
        bool, typer.Option("--detach", "-d", help="Leave it to the fleet, and print its id.")
    ] = False,
    concurrency: Concurrency = _supply.CONCURRENCY,
    retries: Retries = _supply.RETRIES,
    wait: RoomWait = _supply.WAIT_SECONDS,
    check: Annotated[bool, typer.Option("--check", help="Only check the tasks.")] = False,
    as_json: Json = False,
) -> None:
    """Run and grade the episodes of a task file. Run it again to carry on where it stopped."""
    options = _supply.RunOptions.checked(
        concurrency=concurrency, retries=retries, wait=wait, name=tasks.name[:256]
    )
    if detach and not check:
        return _detach(tasks, out, options, as_json)
    declared, out = read_tasks(tasks), out or Path("results.jsonl")
    wanted = {key: digest for task in declared for key, digest in episodes_of(task).items()}
    if check:
        if as_json:
            return display.print_json({"episodes": [[*key, wanted[key]] for key in wanted]})
        return print(f"tasks: {len(declared)}, episodes: {len(wanted)}")

    signal.signal(signal.SIGTERM, signal.default_int_handler)
    with open_results(out, wanted) as results:
        _note_earlier_run(results)
        earlier, retried, errors = len(results.done), 0, 0
        if earlier < len(wanted):
            with (
                Fleet.connect() as fleet,
                _progress(earlier, len(wanted)) as show,
                closing(run_attached(fleet, options, declared, set(results.done), out)) as records,
            ):
                for record in records:
                    results.append(record)
                    retried += len(record.retried)
                    if record.error and (errors := errors + 1) <= _ERRORS_SHOWN:
                        _note_error(record)
                    show(len(results.done), errors)
    gradings = {each.task.id: each.task.grade for each in declared}
    scores = (_counted(score, gradings[key.task]) for key, score in results.done.items())
    summary = _summary(scores) | {"from_earlier_runs": earlier, "retries": retried}
    rows = ((name.replace("_", " "), value) for name, value in summary.items())
    display.print_json_or_table(as_json, summary, ("", out.name), rows)
    raise typer.Exit(bool(summary["caller_errors"] or summary["infrastructure_errors"]))


def _detach(tasks: Path, out: Path | None, options: _supply.RunOptions, as_json: bool) -> None:
    if out:
        raise InvalidRequest("with --detach the fleet keeps the results: see `aenv batch results`")
    with Fleet.connect() as fleet:
        batch = display.follow(fleet.submit(tasks, **dict(options)), "submitting")
        display.print_json(batch.info) if as_json else print(batch.id, flush=True)
        note_if_unserved(fleet, batch.info)


def _note_earlier_run(results: ResultFile) -> None:
    if results.superseded:
        display.note(
            f"{results.superseded} results were errors, or their tasks have changed; "
            f"they are now in {results.superseded_path}"
        )
    if results.others:
        display.note(f"keeping {results.others} results of episodes that are not in the task file")


def _note_error(record: EpisodeRecord) -> None:
    if error := record.error:
        cause = error.message.partition("\n")[0]  # the results file has the rest, such as a console
        display.note(f"{record.key}: {cause} [{error.code}, {error.blame}]")


def _counted(score: Score, grading: Grading | None) -> Score:
    """In a file from the first release, the guest's failure has no reward."""
    if grading and score.blame == "guest":
        return score._replace(reward=grading.reward_range[0])
    return score


def _summary(scores: Iterable[Score]) -> dict[str, object]:
    scores = list(scores)
    rewards = [score.reward for score in scores if score.reward is not None]
    blames = Counter(score.blame for score in scores)
    return {
        "episodes": len(scores),
        "graded": len(rewards),
        "mean_reward": round(statistics.mean(rewards), 4) if rewards else None,
        **{f"{blame}_errors": blames[blame] for blame in ("guest", "caller", "infrastructure")},
    }


@contextmanager
def _progress(done: int, total: int) -> Iterator[Callable[[int, int], None]]:
    """A bar on a terminal, and a line now and then in a log."""
    if not sys.stderr.isatty():
        last = time.monotonic()

        def log(done: int, errors: int) -> None:
            nonlocal last
            if time.monotonic() - last >= _PLAIN_PROGRESS_SECONDS:
                last = time.monotonic()
                display.note(f"{done}/{total} episodes, {errors} errors")

        yield log
        return
    from rich import console, progress  # here, so that scripts do not wait for the import

    columns = (
        *(progress.BarColumn(), progress.MofNCompleteColumn(), "episodes, {task.description}"),
        *(progress.TimeElapsedColumn(), progress.TimeRemainingColumn()),
    )
    with progress.Progress(*columns, console=console.Console(stderr=True)) as bar:
        row = bar.add_task("0 errors", total=total, completed=done)
        yield lambda done, errors: bar.update(row, completed=done, description=f"{errors} errors")
