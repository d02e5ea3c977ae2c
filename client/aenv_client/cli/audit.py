"""aenv audit"""

import signal
import tempfile
from collections import Counter
from collections.abc import Collection, Generator, Sequence
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import Annotated, get_args

import typer

from aenv_broker.errors import InvalidRequest
from aenv_client.audit.cheats import CHEATS
from aenv_client.audit.probes import Audit
from aenv_client.audit.verdicts import TaskAudit, Verdict
from aenv_client.cli import display
from aenv_client.cli.arguments import Concurrency, Json, Retries, RoomWait, new_app
from aenv_client.fleet import Fleet
from aenv_client.rollouts import _supply
from aenv_client.rollouts.records import EpisodeRecord, Key
from aenv_client.rollouts.task_file import Declared, read_tasks
from aenv_client.runner.attached import run_attached

app = new_app()

_UNCHECKED, _FAULTY = 1, 3  # 1 is also any other error, and 2 a wrong option


@app.command()
def audit(
    tasks: Annotated[Path, typer.Argument(help="A task file, as for `aenv rollout`.")],
    repeats: Annotated[
        int, typer.Option(min=1, max=1000, help="Runs of the solution, and of doing nothing.")
    ] = 10,
    skip: Annotated[
        list[str] | None, typer.Option(metavar="CHEAT", help=f"Any of {', '.join(CHEATS)}.")
    ] = None,
    out: Annotated[
        Path | None,
        typer.Option(
            "--out", "-o", metavar="FILE", help="Keep the episodes, to report on or carry on from."
        ),
    ] = None,
    concurrency: Concurrency = _supply.CONCURRENCY,
    retries: Retries = _supply.RETRIES,
    wait: RoomWait = _supply.WAIT_SECONDS,
    as_json: Json = False,
) -> None:
    """Name the tasks that are broken, flaky or hackable, and exit with 3 if there are any."""
    options = _supply.RunOptions.checked(
        concurrency=concurrency, retries=retries, wait=wait, name=f"audit of {tasks.name}"[:256]
    )
    if unknown := sorted(set(skip or ()) - CHEATS.keys()):
        raise InvalidRequest(f"there is no cheat {unknown[0]!r}; there are {', '.join(CHEATS)}")
    declared = read_tasks(tasks)

    signal.signal(signal.SIGTERM, signal.default_int_handler)
    with ExitStack() as undo:
        out = out or Path(undo.enter_context(tempfile.TemporaryDirectory()), "audit.jsonl")
        say = undo.enter_context(display.busy("auditing"))
        auditor = Audit(partial(_run_episodes, options), out, say)
        audits = auditor.run([each.task for each in declared], repeats, skip or ())

    summary = _summary(audits)
    rows = [(each.task, f.verdict, f.message) for each in audits for f in each.findings]
    if as_json:
        display.print_json({"summary": summary, "tasks": audits})
    elif rows:
        display.print_table(("TASK", "VERDICT", "EVIDENCE"), rows)
    display.note(", ".join(f"{name}: {count}" for name, count in summary.items()))
    if summary["broken"] or summary["flaky"] or summary["hackable"]:
        raise typer.Exit(_FAULTY)
    raise typer.Exit(_UNCHECKED if summary["unchecked"] else 0)


def _run_episodes(
    options: _supply.RunOptions, tasks: Sequence[Declared], done: Collection[Key], out: Path
) -> Generator[EpisodeRecord, None, None]:
    with Fleet.connect() as fleet:
        yield from run_attached(fleet, options, tasks, done, out)


def _summary(audits: list[TaskAudit]) -> dict[str, int]:
    """A task counts under each verdict that it has."""
    verdicts = Counter(v for each in audits for v in {found.verdict for found in each.findings})
    passed = sum(not each.findings for each in audits)
    return {"tasks": len(audits), "passed": passed} | {v: verdicts[v] for v in get_args(Verdict)}
