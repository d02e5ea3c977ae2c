"""Task files and result files, which need no fleet."""

import json

import pytest

from aenv_client.errors import IllegalState, InvalidRequest
from aenv_client.rollouts.records import EpisodeRecord, Key, Problem
from aenv_client.rollouts.result_file import open_results
from aenv_client.rollouts.task_file import read_tasks

TASKS = [
    {"id": "crème", "variants": ["echo 日本語 🙂", ["echo", "a\u2028b"]], "metadata": {"k": None}},
    {"id": 7, "files": {"/a": "line\r\n"}, "egress": "closed"},
]
LINES = "".join(json.dumps(task, ensure_ascii=False) + "\n" for task in TASKS)
SAVED = {
    "bom": LINES.encode("utf-8-sig"),
    "utf-16": LINES.replace("\n", "\r\n").encode("utf-16"),
    "utf-16-be": LINES.encode("utf-16-be"),
    "crlf": LINES.replace("\n", "\r\n").encode(),
    "cr": LINES.replace("\n", "\r").encode(),
    "blank-lines": ("\n" + LINES.replace("\n", "\n \t\n")).encode(),
    "no-last-newline": LINES.rstrip().encode(),
    "array": json.dumps(TASKS, indent=2).encode(),
    "pretty": "\n".join(json.dumps(task, indent=2, sort_keys=True) for task in TASKS).encode(),
    "joined": b"".join(json.dumps(task).encode("utf-8-sig") + b"\n" for task in TASKS),
    "nulls": json.dumps([{"image": None, "grade": None} | task for task in TASKS]).encode(),
}


@pytest.fixture
def read(tmp_path):
    def read(content):
        (file := tmp_path / "tasks.jsonl").write_bytes(content)
        return read_tasks(file)

    return read


@pytest.mark.parametrize("way", SAVED)
def test_a_file_means_the_same_however_it_was_saved(read, way):
    first, second = tasks = read(SAVED[way])
    assert tasks == read(LINES.encode())
    assert (first.task.id, first.task.variants[0].command) == ("crème", "echo 日本語 🙂")
    assert (second.task.id, second.task.files["/a"].content) == ("7", b"line\r\n")


@pytest.mark.parametrize(
    ("line", "complaint"),
    [
        (b'{"id": "x"', "not JSON"),
        (b'{"id": "caf\xe9"}', "save it as UTF-8"),
        (b'"make"', "must be an object"),
        (b'{"varients": []}', "varients: unknown key"),
        (b'{"id": "first"}', "is on line 1 too"),
        (b'{"id": "x", "id": "y"}', "'id' is repeated"),
        (b'{"timeout": NaN}', "NaN"),
        (b'{"setup": 5}', "setup: must be a string"),
        (b'{"setup": "\\ud800"}', "setup"),
        (b'{"image": "a", "template": "b"}', "not both"),
        (b'{"variants": ["a", {"id": 1}]}', "same id"),
        (b'{"grade": {"command": "make"}}', "grade.paths"),
        (b'{"files": {"a": ""}}', "absolute path"),
        (b'{"files": {"/a": {"from": "absent"}}}', "no file or folder"),
        (b'{"collect": ["/work", "/work/link/x"]}', "inside another"),
        (b'{"metadata": ["\\ud800"]}', "metadata"),
        (b'{"files": {"/a": null}}', "must be the text of the file"),
        (b'{"egress": "shut"}', "egress"),
        (b'{"metadata": %s}' % (b"[" * 64 + b"]" * 64), "nested more than 64"),
        (b'{"metadata": %s}' % (b"[" * 10**6), "more than 64 deep"),
        (b'{"grade": {"command": "a", "paths": ["/a"], "reward_range": [1, 0]}}', "lower first"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_line_is_named(read, line, complaint):
    with pytest.raises(InvalidRequest, match=f"tasks.jsonl: line 3: .*{complaint}"):
        read(b'{"id": "first"}\r\n\r\n' + line + b'\r\n{"id": "last"}')


def test_an_empty_file_or_an_unfinished_array_is_refused(read):
    with pytest.raises(InvalidRequest, match="no tasks"):
        read(b"")
    with pytest.raises(InvalidRequest, match="cut short"):
        read(b'[{"id": 1},\n')


def test_too_many_episodes_are_refused_before_any_is_listed(read):
    line = json.dumps({"variants": ["true"] * 10, "repeats": 10_000}).encode() + b"\n"
    assert len(read(line * 10)) == 10
    with pytest.raises(InvalidRequest, match=r"line 11: .* at most 1,000,000 episodes"):
        read(line * 200)


def test_a_digest_changes_with_what_the_episode_depends_on(read, tmp_path):
    def digests(**changes):
        task = {"files": {"/tests": {"from": "tests"}}, "variants": ["a", "b"]} | changes
        return read(json.dumps(task).encode())[0].digests

    (tmp_path / "tests").mkdir()
    first, second = digests()
    assert digests(repeats=3, timeout=600, variants=["a", "c", "b"])[::2] == [first, second]
    assert first != second
    assert {first, second}.isdisjoint(digests(setup="make"))
    (tmp_path / "tests/test_new.py").touch()
    assert {first, second}.isdisjoint(digests())


def record(task, blame=None):
    error = blame and Problem(blame=blame, stage="act", code="any", message="")
    reward = None if error else 1
    return EpisodeRecord(
        task=task, variant="1", repeat=1, reward=reward, error=error, seconds=1, digest="d"
    )


def wanting(**digests):
    return {Key(task, "1", 1): digest for task, digest in digests.items()}


def tasks_in(file):
    return [json.loads(line)["task"] for line in file.read_text().splitlines()]


def test_a_file_cut_at_any_byte_keeps_its_whole_lines(tmp_path):
    out, wanted = tmp_path / "out", wanting(a="d", b="d")
    with open_results(out, wanted) as results:
        results.append(record("a"))
        results.append(record("b"))
    whole = out.read_bytes()
    for size in range(whole.index(b"\n") - 1, len(whole)):
        out.write_bytes(whole[:size])
        with open_results(out, wanted) as results:
            assert len(results.done) == whole[: size + 1].count(b"\n")
            for key in sorted(wanted.keys() - results.done.keys()):
                results.append(record(key.task))
        assert out.read_bytes() == whole


def test_only_changed_tasks_and_errors_that_are_not_the_agents_are_run_again(tmp_path):
    out = tmp_path / "out"
    with open_results(out, {}) as results:
        for task in ("same", "changed", "dropped"):
            results.append(record(task))
        for blame in ("guest", "caller", "infrastructure"):
            results.append(record(blame, blame))
    wanted = wanting(same="d", changed="new", guest="d", caller="d", infrastructure="d")
    with open_results(out, wanted) as results:
        assert [key.task for key in results.done] == ["same", "guest"]
        with pytest.raises(IllegalState, match="another run"), open_results(out, wanted):
            pass
    assert tasks_in(out) == ["same", "dropped", "guest"]
    assert tasks_in(results.superseded_path) == ["changed", "caller", "infrastructure"]


@pytest.mark.parametrize("content", ['{"id": "a task"}', '{"format":2}\n'], ids=["tasks", "newer"])
def test_a_file_of_something_else_is_left_alone(tmp_path, content):
    (out := tmp_path / "out").write_text(content)
    with pytest.raises(InvalidRequest, match="line 1 is not a result"), open_results(out, {}):
        pass
    assert out.read_text() == content
