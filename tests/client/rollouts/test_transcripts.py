"""What an episode's result says of its steps, and its form in JSON."""

import enum
import itertools
import json
from dataclasses import dataclass, field
from datetime import UTC, date, datetime
from fractions import Fraction
from pathlib import Path

import pytest

from aenv_client import EpisodeResult, Grader
from aenv_client.errors import SandboxPaused
from aenv_client.rollouts import transcript
from aenv_client.rollouts.records import EpisodeRecord
from aenv_client.rollouts.transcript import MAX_TEXT_BYTES, Transcript


def test_a_transcript_has_each_step_of_the_agent_and_the_grader(fleet, busybox):
    def act(episode):
        box = episode.box
        box.exec("echo out; echo err >&2; exit 3", env={"KEY": "secret"}, stdin="secret").get()
        (child,) = box.fork().get()
        child.exec(["printf", r"\377\000 é"]).get()
        child.kill().get()
        box.pause().get()
        with pytest.raises(SandboxPaused):
            box.exec("true").get()
        box.resume().get()
        box.exec("sleep 60", timeout=0.2).get()
        box.exec("echo first; head -c 500000 /dev/zero; echo last").get()
        box.exec("sleep 600")
        return box.id, child.id

    def setup(box, _):
        box.exec("mkdir /work").get()

    grader = Grader(["echo", "graded"], paths=["/work"])
    (result,) = fleet.map(act, [{"id": "a"}], source=busybox, setup=setup, grader=grader)
    assert (result.reward, result.failure) == (1, None)
    (box, child), steps = result.value, result.transcript.steps
    first, fork, binary, _, _, refused, _, late, huge, unfinished, graded = steps
    assert [step.call for step in steps[:7]] == [
        *("exec", "fork", "exec", "kill", "pause", "exec", "resume")
    ]
    assert [step.sandbox for step in steps[:-1]] == [box, box, child, child] + [box] * 6
    assert (first.exit_code, first.stdout, first.stderr) == (3, "out\n", "err\n")
    assert fork.children == (child,)
    assert (binary.command, binary.stdout) == (r"printf '\377\000 é'", "\ufffd\0 é")
    assert (refused.error, refused.exit_code) == (SandboxPaused.code, None)
    assert (late.timed_out, first.timed_out) == (True, False)
    assert (huge.stdout[:6], huge.stdout[-5:], huge.truncated) == ("first\n", "last\n", True)
    assert f"{500_011 - MAX_TEXT_BYTES} bytes are left out" in huge.stdout
    assert len(huge.stdout) < MAX_TEXT_BYTES + 50
    assert (unfinished.command, unfinished.exit_code) == ("sleep 600", None)
    assert (graded.stage, graded.command, graded.stdout) == ("grade", "echo graded", "graded\n")
    assert graded.sandbox not in (box, child)
    times = [result.started_at, *(step.started_at for step in steps)]
    assert times == sorted(times)

    line = result.to_json()
    record = EpisodeRecord.model_validate_json(line)
    assert (record.key, record.value) == (("a", "0", 1), [box, child])
    assert (record.transcript, "secret" in line) == (result.transcript, False)


def test_a_long_transcript_keeps_its_start_and_its_last_step(fleet, busybox, monkeypatch):
    monkeypatch.setattr(transcript, "MAX_STEPS", 5)
    monkeypatch.setattr(transcript, "MAX_TOTAL_BYTES", 2 * MAX_TEXT_BYTES)

    def act(episode):
        for number in range(8):
            episode.box.exec(f"seq {number} 5000").get()
        raise ValueError("the agent's loop broke")

    (result,) = fleet.map(act, [0], source=busybox)
    steps = result.transcript.steps
    assert ([step.stdout[0] for step in steps], result.transcript.omitted) == (list("01237"), 3)
    assert [len(step.stdout) > 200 for step in steps] == [True, True, False, False, False]
    assert json.loads(result.to_json())["error"]["code"] == "ValueError"


@dataclass
class Settings:
    path: Path
    key: str = field(repr=False)


class Unprintable:
    def __repr__(self):
        raise KeyError


def as_json(task, value=None):
    times = {"seconds": 1, "started_at": datetime.now(UTC), "transcript": Transcript()}
    line = EpisodeResult(task, 7, 2, value, None, None, (), **times).to_json()
    assert (line.isascii(), "\n" in line) == (True, False)
    return EpisodeRecord.model_validate(json.loads(line))


@pytest.mark.parametrize(
    ("given", "expected"),
    [
        (b"caf\xc3\xa9\xff", r"café\xff"),
        ("\udcff\n", "\\udcff\n"),
        ((float("nan"), -float("inf"), Fraction(1, 4), True), ["nan", "-inf", 0.25, True]),
        ({(1, 2): {3}, 4: None}, {"[1, 2]": [3], "4": None}),
        (Settings(Path("/a"), "secret"), {"path": "/a"}),
        ([date(2030, 1, 2), enum.Enum("Split", {"TRAIN": "train"}).TRAIN], ["2030-01-02", "train"]),
        (Transcript(omitted=1), {"steps": [], "omitted": 1}),
        (itertools.count(), "count(0)"),
        pytest.param(1 << 20_000, "0x1" + "0" * 5000, id="a long number"),
    ],
)
def test_an_awkward_part_costs_nothing_else(given, expected):
    record = as_json({"id": 12, "part": given}, given)
    assert (record.task, record.metadata["part"], record.value) == ("12", expected, expected)


def test_what_has_no_end_or_no_text_still_gives_a_line():
    loop, deep = [1], []
    loop += [loop, loop]
    for _ in range(5000):
        deep = [deep]
    record = as_json(deep, [loop, Unprintable()])
    assert (record.key, record.value[0]) == (("7", "2", 1), [1, "...", "..."])
    assert ("Unprintable" in record.value[1], "'...'" in str(record.metadata)) == (True, True)
