import pickle

import pytest
from hypothesis import given
from hypothesis import strategies as st

from aenv_broker import errors
from aenv_broker.models import Fault
from aenv_broker.schema import MAX_JSON_DEPTH, require_shallow
from aenv_broker.text import one_line, printable
from aenv_client.cli import display

HOSTILE = "\x1b]0;title\x07 \x9b2J \rover\bwritten \u202etxt.exe \u2028 \udcff"
SHOWN = r"\x1b]0;title\x07 \x9b2J \rover\x08written \u202etxt.exe \u2028 \udcff"


@pytest.mark.parametrize("kind", sorted(errors.AenvError._by_code.values(), key=repr))
def test_no_error_can_drive_a_terminal(kind):
    error = kind(f"first\r\n\t{HOSTILE}")
    for copy in (error, Fault.of(error).as_error(), pickle.loads(pickle.dumps(error))):
        assert str(copy) == f"first\n\t{SHOWN}"


def test_ordinary_text_of_any_language_is_left_alone():
    text = "café 世界\u3000 بی\u200cثبت 👩\u200d💻 C:\\new [bold]"
    assert printable(text) == one_line(text) == text


@given(st.text(st.characters()))
def test_text_is_escaped_once_however_often_it_is_passed_on(text):
    assert printable(printable(text)) == printable(text)
    assert len(f"({one_line(text)})".splitlines()) == 1


@pytest.mark.parametrize("terminal", [False, True])
def test_a_cell_is_one_cell_and_no_markup(capsys, monkeypatch, terminal):
    monkeypatch.setenv("COLUMNS", "200")
    monkeypatch.setattr("sys.stdout.isatty", lambda: terminal)
    display.print_table(("A",), [(f"[red]:smile:  a\nb\tc {HOSTILE}",)])
    assert capsys.readouterr().out.splitlines()[-1] == rf"[red]:smile:  a\nb\tc {SHOWN}"


def test_json_is_refused_by_its_depth_and_not_by_what_its_strings_hold():
    require_shallow(b"[" * MAX_JSON_DEPTH + b'"\\"[[[{{{"' + b"]" * MAX_JSON_DEPTH)
    require_shallow(b"[" + b"{}," * 1000 + b'"' + b'[\\"' * 100_000)
    for deep in (b"[" * (MAX_JSON_DEPTH + 1), b'["\\\\",' + b'{"a":' * 100_000):
        with pytest.raises(errors.InvalidRequest, match="more than 64 deep"):
            require_shallow(deep)
