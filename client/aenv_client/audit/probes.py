"""Running an audit: two rounds of declared episodes, whose results go to one file."""

from collections import defaultdict
from collections.abc import Callable, Collection, Generator, Iterable, Iterator, Sequence
from contextlib import closing
from functools import cache
from pathlib import Path

from aenv_broker.schema import MAX_SECONDS
from aenv_client.audit.cheats import CHEATS, PREFIX, cheats_for
from aenv_client.audit.survey import Survey, surveying
from aenv_client.audit.verdicts import NOTHING, SOLUTION, Outcome, TaskAudit, judge
from aenv_client.rollouts.declared import episodes_of
from aenv_client.rollouts.records import EpisodeRecord, Key, read_records
from aenv_client.rollouts.result_file import open_results
from aenv_client.rollouts.task_file import Declared
from aenv_client.rollouts.tasks import Task, Variant, local_digest

_SURVEY_SECONDS = 600
"""Beyond what the solution may take."""

Engine = Callable[[Sequence[Declared], Collection[Key], Path], Generator[EpisodeRecord, None, None]]
"""Runs the tasks' episodes but for the given ones, for a results file."""


class Audit:
    def __init__(self, engine: Engine, out: Path, tell: Callable[[str], object]) -> None:
        """The results that `out` already has are kept, unless their tasks have changed."""
        self._engine = engine
        self._out = out
        self._tell = tell

    def run(self, tasks: Sequence[Task], repeats: int, skip: Collection[str]) -> list[TaskAudit]:
        surveyed = self._round("surveys", _surveys(tasks))
        surveys = {key.task: outcome.survey for key, outcome in surveyed.items()}
        probing = (
            _with(task, variants=list(_probes(task, surveys[task.id], skip)), repeats=repeats)
            for task in tasks
            if task.grade
        )
        # Or a report would still show a cheat's success after the task was mended.
        retired = [Key(task.id, PREFIX + name, 1) for task in tasks for name in CHEATS]
        outcomes = {task.id: defaultdict[str, list[Outcome]](list) for task in tasks}
        for key, outcome in (self._round("probes", probing, retired) | surveyed).items():
            outcomes[key.task][key.variant].append(outcome)
        return [judge(task, outcomes[task.id]) for task in tasks]

    def _round(
        self, what: str, tasks: Iterable[Task], retired: Iterable[Key] = ()
    ) -> dict[Key, Outcome]:
        """Earlier results of the `retired` episodes are set aside, unless `tasks` has those."""
        of_local = cache(local_digest)
        declared = [Declared(task, task.digests(of_local)) for task in tasks]
        episodes = {key: digest for each in declared for key, digest in episodes_of(each).items()}
        # Whether a task is flaky shows without repeating its cheats.
        spared = {key for key in episodes if key.repeat > 1 and key.variant.startswith(PREFIX)}
        wanted = {key: digest for key, digest in episodes.items() if key not in spared}

        with open_results(self._out, dict.fromkeys(retired, "") | wanted) as results:
            if len(results.done) < len(wanted):
                self._tell(f"{what}: {len(results.done)}/{len(wanted)}")
                done = spared | results.done.keys()
                with closing(self._engine(declared, done, self._out)) as new:
                    for record in new:
                        results.append(record)
                        self._tell(f"{what}: {len(results.done)}/{len(wanted)}")
            records = read_records(self._out.open("rb"), str(self._out), on_torn=lambda _: None)
            outcomes = {each.key: Outcome.of(each) for each in records if each.key in wanted}
        return {key: outcomes[key] for key in wanted}


def _probes(task: Task, survey: Survey | None, skip: Collection[str]) -> Iterator[Variant]:
    if solution := _solution_of(task):
        yield solution.model_copy(update={"id": SOLUTION})
    yield Variant(id=NOTHING)
    if task.grade and survey:
        yield from (it for name, it in cheats_for(task.grade, survey).items() if name not in skip)


def _surveys(tasks: Iterable[Task]) -> Iterator[Task]:
    for task in tasks:
        if task.grade:
            survey = surveying(task.grade, _solution_of(task) or Variant())
            timeout = min(task.timeout + _SURVEY_SECONDS, MAX_SECONDS)
            yield _with(task, variants=[survey], repeats=1, grade=None, timeout=timeout)


def _solution_of(task: Task) -> Variant | None:
    return task.solution or next((each for each in task.variants if each.id == SOLUTION), None)


def _with(task: Task, **changes: object) -> Task:
    return task.model_copy(update={"solution": None, "collect": [], **changes})
