"""What a second run does with the first one's files."""

import json
from pathlib import Path

import pytest

from aenv_client.errors import InvalidRequest
from aenv_client.rollouts.records import EpisodeRecord, Key
from aenv_client.rollouts.result_file import folder_for, open_results

KEY = Key("a", "1", 1)


def test_a_superseded_result_keeps_its_collected_files(tmp_path):
    out = tmp_path / "results.jsonl"
    copy = folder_for(out, KEY) / "work/made"
    for digest in ("first", "second", "third"):
        with open_results(out, {KEY: digest}) as results:
            (tmp_path / copy).parent.mkdir(parents=True)
            (tmp_path / copy).write_text(digest)
            files = {"/work/made": str(copy), "/absent": None}
            results.append(
                EpisodeRecord(**KEY._asdict(), reward=1, seconds=1, digest=digest, files=files)
            )
    lines = map(json.loads, results.superseded_path.read_text().splitlines())
    kept = [(tmp_path / line["files"]["/work/made"]).read_text() for line in lines]
    assert kept == ["first", "second"]


def test_a_last_line_that_is_whole_but_wrong_is_not_dropped(tmp_path):
    (out := tmp_path / "out").write_text(edited := '{"format":1,"task":"a","reward":"good"}')
    with pytest.raises(InvalidRequest, match="line 1"), open_results(out, {}):
        pass
    assert out.read_text() == edited


def test_a_folder_is_refused_as_the_results_file():
    with pytest.raises(InvalidRequest, match="not a regular file"), open_results(Path(), {}):
        pass
