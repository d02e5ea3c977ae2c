"""A batch that belongs to this process, which is its only runner and takes its results away."""

from collections.abc import Collection, Generator, Sequence
from contextlib import ExitStack, suppress
from functools import partial
from pathlib import Path

from aenv_broker.errors import AenvError
from aenv_broker.records.runners import ATTACHED, new_runner_name
from aenv_client.batches import PATIENCE_SECONDS, Batch
from aenv_client.batches._submission import Submission
from aenv_client.fleet import Fleet
from aenv_client.rollouts._supply import RunOptions
from aenv_client.rollouts.records import EpisodeRecord, Key
from aenv_client.rollouts.task_file import Declared
from aenv_client.runner.service import running

_DELETING_SECONDS = 20


def run_attached(
    fleet: Fleet, options: RunOptions, tasks: Sequence[Declared], done: Collection[Key], out: Path
) -> Generator[EpisodeRecord, None, None]:
    """It leaves out the episodes that are `done`. Collected files go to a folder beside `out`."""
    session = fleet._session
    submission = Submission(session, fleet._maker.pull, options, is_attached=True)
    with ExitStack() as undo:
        batch = Batch(session, session.run_reporting(partial(submission.run, tasks, done)).get())
        undo.callback(_delete, batch)
        name = new_runner_name(ATTACHED)
        undo.enter_context(running(fleet, name, options.concurrency, PATIENCE_SECONDS, batch.id))
        for record in batch.results():
            yield _with_files_beside(out, batch, record) if record.files else record
        if batch.info.cause:
            raise batch.info.cause.as_error()


def _with_files_beside(out: Path, batch: Batch, record: EpisodeRecord) -> EpisodeRecord:
    copies = batch.download(record, f"{out}.files").get().files
    files = {p: c and Path(c).relative_to(out.parent).as_posix() for p, c in copies.items()}
    return record.model_copy(update={"files": files})


def _delete(batch: Batch) -> None:
    with suppress(AenvError):  # then a later runner will
        batch.delete().get(_DELETING_SECONDS)
