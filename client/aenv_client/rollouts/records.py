"""An episode's result as JSON: a line of a results file, or one of a batch's results."""

import io
import json
from collections.abc import Callable, Iterator
from typing import Any, Literal, NamedTuple, Self

from pydantic import AwareDatetime, JsonValue, ValidationError

from aenv_broker.errors import AenvError, Blame, InvalidRequest
from aenv_broker.models import ExecResult
from aenv_broker.schema import Model, explain
from aenv_client.rollouts.grading.grader import Grade, Outcome
from aenv_client.rollouts.transcript import Stage, Transcript

_KEPT_OUTPUT_BYTES = 16 << 10
_MAX_LINE_CHARACTERS = 64 << 20


class Key(NamedTuple):
    task: str
    variant: str
    repeat: int

    def __str__(self) -> str:
        return "/".join(map(str, self))


class Ran(Model):
    """What a command did."""

    exit_code: int
    timed_out: bool
    oom_killed: bool
    seconds: float
    stdout: str
    stderr: str
    truncated: bool

    @classmethod
    def of(cls, result: ExecResult) -> Self:
        longest = max(len(result.stdout), len(result.stderr))
        return cls(
            exit_code=result.exit_code,
            timed_out=result.timed_out,
            oom_killed=result.oom_killed,
            seconds=round(result.duration, 3),
            stdout=result.stdout[-_KEPT_OUTPUT_BYTES:].decode(errors="replace"),
            stderr=result.stderr[-_KEPT_OUTPUT_BYTES:].decode(errors="replace"),
            truncated=result.truncated or longest > _KEPT_OUTPUT_BYTES,
        )


class Problem(Model):
    blame: Blame
    stage: Stage
    code: str
    message: str

    @classmethod
    def of(cls, error: BaseException, blame: Blame, stage: Stage) -> Self:
        code = error.code if isinstance(error, AenvError) else type(error).__name__
        return cls(blame=blame, stage=stage, code=code, message=encodable(str(error)))


class EpisodeRecord(Model):
    format: Literal[1] = 1
    task: str
    variant: str
    repeat: int
    reward: float | None
    error: Problem | None = None
    act: Ran | None = None
    grade: Ran | None = None
    tests: dict[str, Outcome] = {}  # noqa: RUF012
    reason: str | None = None
    refused: tuple[str, ...] = ()
    ignored: tuple[str, ...] = ()
    files: dict[str, str | None] = {}  # noqa: RUF012
    retried: tuple[str, ...] = ()
    started_at: AwareDatetime | None = None
    """The first release wrote neither this nor a transcript."""
    seconds: float
    transcript: Transcript = Transcript()
    metadata: JsonValue = None
    value: JsonValue = None
    """What the function of an episode in Python returned."""
    digest: str

    @property
    def key(self) -> Key:
        return Key(self.task, self.variant, self.repeat)

    @property
    def is_final(self) -> bool:
        """It says what the agent did, which no rerun may improve on."""
        return not self.error or self.error.blame == "guest"

    def to_json(self) -> str:
        """One line, in ASCII."""
        return json.dumps(self.model_dump(mode="json"), separators=(",", ":"))


def read_records(
    file: io.BufferedReader, name: str, on_torn: Callable[[int], object]
) -> Iterator[EpisodeRecord]:
    """`on_torn` is given the number of a last line whose writing was cut short."""
    encoding = json.detect_encoding(file.peek(4)[:4])
    with io.TextIOWrapper(file, encoding, errors="backslashreplace") as text:
        for number, raw in enumerate(iter(lambda: text.readline(_MAX_LINE_CHARACTERS), ""), 1):
            where = f"{name}: line {number}"
            if len(raw) == _MAX_LINE_CHARACTERS:
                raise InvalidRequest(f"{where} is longer than {_MAX_LINE_CHARACTERS >> 20} MiB")
            # Files that were joined have byte order marks inside, and a crash can leave NULs.
            if not (line := raw.strip("\ufeff\x1a\0 \t\n")):
                continue
            try:
                record = EpisodeRecord.model_validate(json.loads(line))
            except (ValueError, RecursionError) as error:
                is_cut = isinstance(error, json.JSONDecodeError) and not raw.endswith("\n")
                if not (is_cut and line.startswith("{")):
                    raise InvalidRequest(f"{where} is not a result: {_why(line, error)}") from None
                on_torn(number)
            else:
                yield record


def _why(line: str, error: Exception) -> str:
    match error:
        case _ if line in ("[", "{") or line.startswith("["):
            return "the file must be JSON Lines, with one whole result on each line"
        case ValidationError() if error.errors()[0]["loc"] == ("format",):
            return "this version of aenv does not know its format"
        case ValidationError() if error.errors()[0]["loc"] == ("task",) and '"id"' in line:
            return "it looks like a task: run the file with `aenv rollout` first"
        case ValidationError():
            return explain(error)
        case json.JSONDecodeError() if line.startswith("\\x", error.pos):
            return "it is not UTF-8"
        case json.JSONDecodeError():
            return f"it is not JSON: {error.msg.removesuffix(' at')} at column {error.colno}"
    return "it is nested too deep, or has a number that is too long"


def fields_of(grade: Grade | None) -> dict[str, Any]:
    """Those of a record that its grade fills."""
    if not grade:
        return {"reward": None}
    return {
        "reward": grade.reward,
        "grade": grade.result and Ran.of(grade.result),
        "tests": {encodable(test): outcome for test, outcome in grade.tests.items()},
        "reason": grade.reason and encodable(grade.reason),
        "refused": tuple(map(encodable, grade.refused)),
        "ignored": tuple(map(encodable, grade.ignored)),
    }


def encodable(text: str) -> str:
    return text.encode(errors="backslashreplace").decode()
