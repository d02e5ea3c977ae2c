"""`aenv report`, and its page in Chromium."""

import io
import json
import random
from datetime import UTC, datetime, timedelta

import pytest

from aenv_client import report
from aenv_client.errors import InvalidRequest
from aenv_client.rollouts import records
from aenv_client.rollouts.records import EpisodeRecord, read_records
from tests.rigs.browser import visit
from tests.rigs.embedded import Embedded
from tests.rigs.paths import CHECKOUT

START = datetime(2030, 1, 2, tzinfo=UTC)
HOSTILE = (
    '</script><!--<script>"\'><img src=/x onerror="console.log(1)">${1}{0}&lt;\x1b[2J\u202e\0\ud800'
)
SHOWN = HOSTILE[: HOSTILE.index("\x1b")] + r"\x1b[2J\u202e\x00\ud800"


def result(task="a", variant="1", reward=1, at=0, **fields):
    started_at = (START + timedelta(seconds=at)).isoformat()
    own = {"task": task, "variant": variant, "repeat": 1, "reward": reward, "digest": ""}
    return {"format": 1, **own, "started_at": started_at, "seconds": 2} | fields


def failure(blame, code, message=""):
    return {"blame": blame, "stage": "act", "code": code, "message": message}


def step(**fields):
    where = {"stage": "act", "attempt": 1, "sandbox": "sb-1", "call": "exec"}
    return where | {"started_at": START.isoformat()} | fields


def lines_of(results):
    return "".join(json.dumps(each) + "\n" for each in results)


@pytest.fixture
def command(tmp_path):
    return Embedded(tmp_path / "home")


@pytest.fixture
def browse(tmp_path):
    def browse(fragment=""):
        page = visit(f"{(tmp_path / 'report.html').as_uri()}#{fragment}", tmp_path / "shot.png")
        assert page.console == []  # where errors go, and breaches of the policy
        return page

    return browse


def test_the_page_sums_up_sorts_and_filters(command, browse):
    results = [
        result("easy", "1"),
        result("hard", "1", 0.5, at=1, retried=["sandbox_failed"]),
        result("hard", "2", 0, at=1, error=failure("guest", "guest_crashed")),
        result("hard", "3", None, at=58, error=failure("infrastructure", "no_capacity")),
    ]
    done = command.aenv("report", "-", stdin=(lines_of(results) + '{"format":1,"ta').encode())
    assert (done.returncode, b"Line 5, the last, is cut short" in done.stderr) == (0, True)
    page = browse("tasks-by=mean&failure=guest")
    assert page.rows == [
        ["guest", "act", "guest_crashed", "1"],
        ["infrastructure", "act", "no_capacity", "1"],
        ["hard", "0.25", "0.5", "2", "3", ""],
        ["easy", "1", "0", "0", "1", ""],
        ["hard", "2", "1", "0", "2 s", "0", "guest, in act: guest_crashed"],
    ]
    text = "|".join(page.texts)
    assert "Episodes|4|Tasks|2|Mean reward|0.5|Failures|2|Retries|1|Elapsed|60 s" in text
    assert ("At most 3 at once" in text, "Line 5" in text) == (True, True)


def test_hostile_text_in_every_field_stays_text(command, browse, tmp_path):
    def hostile(*names):
        return {name: f"{name}={HOSTILE}" for name in names}

    streams = ("command", "stdout", "stderr", "sandbox", "call", "error")
    ran = {"exit_code": 1, "timed_out": False, "oom_killed": False, "seconds": 1, "truncated": True}
    fields = {
        **hostile("task", "variant", "reason"),
        **{name: [text] for name, text in hostile("refused", "ignored", "retried").items()},
        "error": failure("guest", **hostile("code", "message")),
        "act": ran | {"stdout": f"act={HOSTILE}", "stderr": ""},
        "tests": {f"test={HOSTILE}": "failed"},
        "files": {f"path={HOSTILE}": f"copy={HOSTILE}"},
        "metadata": {"number": 2**64 + 1, "text": HOSTILE},
        "value": HOSTILE,
        "transcript": {
            "steps": [step(**hostile(*streams), children=[f"child={HOSTILE}"], truncated=True)]
        },
    }
    (file := tmp_path / "<b>\x1b.jsonl").write_text(lines_of([result(**fields)]))
    command.output("report", file)
    page = browse("episode=1")

    text = "".join(page.texts)
    for name in (*streams, "task", "variant", "reason", "refused", "ignored", "retried", "code"):
        assert f"{name}={SHOWN}" in text
    for name in ("message", "act", "test", "path", "copy", "child"):
        assert f"{name}={SHOWN}" in text
    assert (r"<b>\x1b.jsonl" in page.texts, str(2**64 + 1) in text) == (True, True)
    assert not set(text) & set("\x1b\u202e\0")
    assert "img" not in dict(page.elements)
    attributes = [pair for _, each in page.elements for pair in each.items()]
    assert all(value.startswith("#") for name, value in attributes if name in ("href", "src"))
    assert not [name for name, _ in attributes if name.startswith("on")]


def test_the_policy_stops_what_is_not_the_pages_own(command, tmp_path):
    command.output("report", "-", stdin=lines_of([result()]).encode())
    with (file := tmp_path / "report.html").open("a") as html:
        html.write('<script>document.body.append("it ran")</script><img src="shot.png">')
    page = visit(file.as_uri(), tmp_path / "shot.png")
    assert "it ran" not in page.texts
    assert sum("Content Security Policy" in line for line in page.console) >= 2


def test_the_first_releases_results_give_a_page(command, browse):
    command.output("report", CHECKOUT / "tests/released/rollout/results.jsonl")
    page = browse("episode=1")
    assert ["sort", "0.5", "0", "2", "3", ""] in page.rows
    assert {"These results have no start times.", "Output of grade", "0.5\n"} <= set(page.texts)


def test_a_full_page_keeps_every_row_and_the_failures_details(browse, tmp_path, monkeypatch):
    monkeypatch.setattr(report, "MAX_DETAIL_BYTES", 1 << 20)
    page, noise = report.Report("many"), random.Random(0)
    for number in range(1000):
        transcript = {"steps": [step(stdout=noise.randbytes(2000).hex())]}
        page.add(EpisodeRecord(**result(f"task {number}", transcript=transcript)))
    page.add(EpisodeRecord(**result("last", error=failure("caller", "oops", "the cause"))))
    size = (tmp_path / "report.html").write_text("".join(page.html()))
    assert (size < 1.5 * 2**20, 500 < page.without_details < 1000) == (True, True)

    shown = browse("episode=1001&episodes-page=41")
    assert (shown.rows[-1][0], "the cause" in shown.texts) == ("last", True)
    assert len(shown.elements) < 1000


RESULTS = [result("crème 日本語"), result("b\u2028", reward=0.25)]
LINES = "".join(json.dumps(each, ensure_ascii=False) + "\n" for each in RESULTS)
SAVED = {
    "bom": LINES.encode("utf-8-sig"),
    "powershell": LINES.replace("\n", "\r\n").encode("utf-16"),
    "cr": LINES.replace("\n", "\r").encode(),
    "blank-lines": ("\n" + LINES.replace("\n", "\n \t\n")).encode(),
    "no-last-newline": LINES.rstrip().encode(),
    "joined": b"".join(json.dumps(each).encode("utf-8-sig") + b"\n" for each in RESULTS),
    "zeros-after-a-crash": LINES.encode() + bytes(100),
}


def read(content, on_torn=pytest.fail):
    return list(read_records(io.BufferedReader(io.BytesIO(content)), "file", on_torn))


@pytest.mark.parametrize("way", SAVED)
def test_results_mean_the_same_however_they_were_saved(way):
    assert read(SAVED[way]) == [EpisodeRecord(**each) for each in RESULTS]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16"])
def test_a_file_may_be_cut_anywhere_in_its_last_line(encoding):
    last = len((LINES + "{").encode(encoding))
    content = (LINES + LINES.partition("\n")[0]).encode(encoding)
    for size in range(last, len(content)):
        torn = []
        assert (len(read(content[:size], torn.append)), torn) == (2, [3])


@pytest.mark.parametrize(
    ("line", "complaint"),
    [
        (b'{"format":1,"ta', "line 3 is not a result: it is not JSON"),
        (b'{"task": "caf\xe9"}', "line 3 .* not UTF-8"),
        (b'{"id": "a task"}', "line 3 .* looks like a task"),
        (b'{"reward": 1}', "line 3 .* task: Field required"),
        (b'{"format": 2}', "line 3 .* does not know its format"),
        (json.dumps(RESULTS).encode(), "line 3 .* must be JSON Lines"),
        (json.dumps(result(reward=float("nan"))).encode(), "line 3 .* reward"),
        (json.dumps(result(started_at="2030-01-02T00:00:00")).encode(), "line 3 .* timezone"),
        (b'{"a":' * 200_000, "line 3 .* (too deep|not JSON)"),
        (b" " * (1 << 20), "line 3 is longer than 1 MiB"),
    ],
    ids=lambda given: given if isinstance(given, str) else "",
)
def test_a_bad_line_is_named(line, complaint, monkeypatch):
    monkeypatch.setattr(records, "_MAX_LINE_CHARACTERS", 1 << 20)
    with pytest.raises(InvalidRequest, match=complaint):
        read(LINES.encode() + line + b"\n" + LINES.encode())


def test_a_mistake_loses_nothing(command, tmp_path):
    (tmp_path / "results.jsonl").write_text(LINES)
    (tmp_path / "report.html").write_text("an earlier page")
    for arguments, complaint in [
        (["results.jsonl", "--out", "./results.jsonl"], b"would replace the results"),
        (["report.html", "--out", "results.jsonl"], b"line 1 is not a result"),
        (["-"], b"standard input has no results"),
        (["absent"], b"cannot read absent"),
        (["results.jsonl", "--out", "."], b"cannot write"),
    ]:
        done = command.aenv("report", *arguments)
        assert (done.returncode, complaint in done.stderr) == (1, True), done.stderr
    assert (tmp_path / "results.jsonl").read_text() == LINES
    assert (tmp_path / "report.html").read_text() == "an earlier page"
