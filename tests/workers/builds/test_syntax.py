"""How a Dockerfile's text is cut into instructions, and how their words are expanded."""

import stat
import time

import pytest
from hypothesis import given
from hypothesis import strategies as st

from aenv_broker.errors import InvalidRequest
from aenv_workers.builds.copying import changed_mode
from aenv_workers.builds.dockerfile.expansion import Expander
from aenv_workers.builds.dockerfile.syntax import parse
from aenv_workers.builds.wildcards import name_expression

VARIABLES = {"a": "one", "empty": "", "s": "foobarbaz", "quoted": '"$a"'}


def read(text):
    return [(i.line, i.keyword, i.text) for i in parse(text).instructions]


@pytest.mark.parametrize("newline", ["\n", "\r\n"])
def test_lines_are_joined_across_comments_and_gaps(newline):
    text = "# no \\\n  from\tbase\n\nRun a \\ \n  # gone\n\n  b # kept\\\nc\nRUN d\\\\\nRUN e \\"
    assert read(text.replace("\n", newline)) == [
        (2, "FROM", "base"),
        (4, "RUN", "a   b # keptc"),
        (9, "RUN", "d\\\\"),
        (10, "RUN", "e"),
    ]


def test_a_directive_counts_only_at_the_top():
    assert read("#syntax=docker/dockerfile:1\n# ESCAPE = `\nRUN a\\\nRUN b `\nc") == [
        (3, "RUN", "a\\"),
        (4, "RUN", "b c"),
    ]
    assert [parse(f"{top}\n# escape=`").escape for top in ("", "# hi", "# x=y")] == ["\\"] * 3


def test_flags_end_at_the_first_other_word():
    (copy,) = parse('COPY --chown="a b" --link x --from=y z').instructions
    assert (copy.flags, copy.text) == ((("chown", "a b"), ("link", "")), "x --from=y z")


def test_heredocs_take_the_lines_that_follow():
    text = "RUN <<A cat && cat <<-'B' 3<< C\n# one \\\n A\nA\n\ttwo\n\tB\nC\nUSER x"
    run, user = parse(text).instructions
    assert [(h.name, h.text, h.expands) for h in run.heredocs] == [
        ("A", "# one \\\n A\n", True),
        ("B", "two\n", False),
        ("C", "", True),
    ]
    assert user.line == 8


@pytest.mark.parametrize(
    "line",
    [
        'RUN echo "a <<B"',
        "RUN cat <<< x",
        "RUN echo $(( 1 << 2 ))",
        'RUN ["a", "<<B"]',
        "ENV a <<B",
    ],
)
def test_what_only_looks_like_a_heredoc(line):
    assert parse(line).instructions[0].heredocs == ()


@pytest.mark.parametrize(
    ("text", "fault"),
    [
        ("FROM a\n\nRUNN x", "line 3: unknown instruction 'RUNN'"),
        ("FROM a\nRUN", "line 2: RUN needs an argument"),
        ("FROM a\nRUN <<EOF\nx\n EOF", "line 2: the heredoc is never closed"),
        ('RUN ["a", 1]', "line 1: a JSON array"),
        ('RUN ["\\u0000"]', "line 1: a JSON array"),
        ("# escape=x", "line 1: the escape character"),
        ("# escape=`\n# escape=`", "line 2: .* twice"),
        ("# syntax=other/frontend", "line 1: only Docker's own syntax"),
        ("RUN a\n" * 2001, "line 2001: there are more than"),
    ],
    ids=range(9),
)
def test_a_fault_is_named_with_its_line(text, fault):
    with pytest.raises(InvalidRequest, match=fault):
        parse(text)


@pytest.mark.parametrize(
    ("word", "expanded"),
    [
        ("$a ${a}_b $a_b $a.b", "one one_b  one.b"),
        (r"\$a \${a} $ $/ a\ b", "$a ${a} $ $/ a b"),
        (r"""'$a\' "$a \$a \" \n 'x'" """, "$a\\ one $a \" \\n 'x' "),
        ("$quoted", '"$a"'),
        ("${a:-x} ${empty:-x} ${unset:-x} ${empty-x} ${unset-x}", "one x x  x"),
        ("${a:+x} ${empty:+x} ${unset:+x} ${empty+x} ${unset+x}", "x   x "),
        ("${a:?no}${empty?no}", "one"),
        ("${unset:-${empty:-$a}/'}'}", "one/}"),
        ("${s#f*b} ${s##f*b} ${s%b*} ${s%%b*} ${s#x}", "arbaz az foobar foo foobarbaz"),
        (
            r"${s/ba/fo} ${s//ba/fo} ${s/o?/} ${s/b*/\/} ${a/\*/x}",
            "fooforbaz fooforfoz fbarbaz foo/ one",
        ),
    ],
)
def test_expansion(word, expanded):
    assert Expander("\\").word(word, VARIABLES) == expanded


def test_the_escape_directive_applies_to_words_and_quotes_do_not_to_heredocs():
    assert Expander("`").word(r"c:\$a`$a", VARIABLES) == r"c:\one$a"
    assert Expander("`").heredoc(r""" '$a' "\$a """, VARIABLES) == """ 'one' "$a """


@pytest.mark.parametrize(
    ("word", "fault"),
    [
        ("${unset:?say $a}", "unset: say one"),
        ("${empty:?}", "empty: it must have a value"),
        ("${a", "not closed"),
        ("${a:-b", "not closed"),
        ("'a", "not closed"),
        ("${}", "not a substitution"),
        ("${a:1}", "not a substitution"),
        ("${a:-" * 40, "nested"),
    ],
)
def test_a_bad_word_is_refused(word, fault):
    with pytest.raises(InvalidRequest, match=fault):
        Expander("\\").word(word, VARIABLES)


@given(st.lists(st.sampled_from([*"${}:-+?#%/*\\'\" \n[]<a", "RUN ", "<<", "--"])).map("".join))
def test_any_text_is_read_or_refused(text):
    for attempt in (parse, name_expression, lambda text: Expander("\\").word(text, VARIABLES)):
        try:
            assert attempt(text) is not None
        except InvalidRequest as error:
            assert str(error)


def test_no_pattern_can_stall_a_node():
    began = time.process_time()
    assert not name_expression("*a" * 100 + "b").fullmatch("a" * 255)
    assert time.process_time() - began < 1


@pytest.mark.parametrize(
    ("mode", "change", "changed"),
    [
        (stat.S_IFREG | 0o600, "04755", 0o4755),
        (stat.S_IFREG | 0o644, "+x", 0o755),
        (stat.S_IFREG | 0o666, "u=rwX,go=rX", 0o644),
        (stat.S_IFDIR | 0o600, "u=rwX,go=rX", 0o755),
        (stat.S_IFREG | 0o745, "g=u-w,o-x,u+s", 0o4754),
    ],
)
def test_chmod(mode, change, changed):
    assert changed_mode(mode, change) == stat.S_IFMT(mode) | changed


@pytest.mark.parametrize("keyword", ["RUN", "COPY"])
def test_a_json_form_that_is_nested_deeply_is_refused(keyword):
    with pytest.raises(InvalidRequest, match=r"line 2.*more than 64 deep"):
        parse(f"FROM base\n{keyword} {'[' * 20_000}{']' * 20_000}")
