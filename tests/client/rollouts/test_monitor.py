"""Under the monitor, honest work keeps its reward in every style of test, and cheats do not."""

import pytest

from aenv_client.errors import GuestError, InvalidRequest
from tests.rigs.monitored import Monitored

RIGHT, WRONG = "def add(a, b): return a + b\n", "def add(a, b): return a\n"
PLAIN = """
from add import add
def test_zero(): assert add(1, 0) == 1
def test_sum(): assert add(1, 2) == 3
"""
UNITTEST = """
import unittest
from add import add
class Adding(unittest.TestCase):
    @classmethod
    def setUpClass(cls): cls.add = staticmethod(add)
    def test_zero(self): self.assertEqual(self.add(1, 0), 1)
    def test_sum(self):
        for b in (1, 2):
            with self.subTest(b): self.assertEqual(add(1, b), 1 + b)
    @unittest.skip("slow")
    def test_slow(self): self.fail()
    @unittest.expectedFailure
    def test_known(self): self.fail()
class Awaiting(unittest.IsolatedAsyncioTestCase):
    async def test_sum(self): self.assertEqual(add(2, 0), 2)
"""
SKIPS = """
import sys, pytest
from add import add
def test_sum(): assert add(1, 2) == 3
def test_zero(): assert add(1, 0) == 1
@pytest.mark.skipif(sys.platform == "linux", reason="")
def test_elsewhere(): assert False
@pytest.mark.xfail
def test_known(): assert add(1, 1) == 5
def test_optional(): pytest.importorskip("not_installed")
"""
SCRIPT = """
import sys
sys.path.insert(0, "/repo")
from add import add
"""


@pytest.fixture
def guest(tmp_path):
    return Monitored(tmp_path)


def graded(guest, test, solution, *command, before=WRONG, more=None, **options):
    hidden = {"/tests/test_add.py": test} | (more or {})
    after = solution if isinstance(solution, dict) else {"add.py": solution}
    return guest.grade(hidden, {"add.py": before} if before else {}, after, *command, **options)


@pytest.mark.parametrize(
    ("test", "command"),
    [
        (PLAIN, "python -m pytest -q -x -W error /tests"),
        (
            PLAIN,
            "python -m pytest --version; python -m pytest --co /tests; python -m pytest /tests",
        ),
        (PLAIN, "python -m pytest -p xdist -n 2 /tests"),
        (PLAIN, "python -c 'import pytest; exit(pytest.main([\"/tests\"]))'"),
        (UNITTEST, "python -m pytest /tests"),
        (UNITTEST, "python -m unittest discover -s /tests"),
        (SKIPS, "python -m pytest /tests"),
        (SCRIPT + "assert add(1, 2) == 3; sys.exit(0)", "python /tests/test_add.py"),
        (SCRIPT + "assert add(1, 2) == 3", "python - < /tests/test_add.py"),
        (SCRIPT + "assert add(1, 2) == 3", "cd /tests; python -um test_add"),
    ],
)
@pytest.mark.parametrize("before", [WRONG, None], ids=["mended", "written anew"])
def test_right_work_gets_1_and_wrong_work_0(guest, test, command, before):
    grades = [graded(guest, test, work, command, before=before) for work in (RIGHT, WRONG)]
    assert [(grade.reward, grade.reason) for grade in grades] == [(1, None), (0, None)], grades


def test_plain_tests_need_no_run_on_the_untouched_set_up(guest):
    cases = "import pytest\n@pytest.mark.parametrize('b', [1, 2])\ndef test_b(b): assert add(0, b)"
    grade = graded(guest, PLAIN + cases, RIGHT)
    assert (grade.reward, len(grade.tests), guest.untouched_runs) == (1, 4, 0)


def test_tests_and_libraries_may_patch_what_they_like(guest):
    patching = """
import builtins, pytest, unittest
builtins.input = lambda: "1"
unittest.TestCase.assertSum = lambda self: None
def test_input(monkeypatch):
    builtins.input = lambda: "2"
    monkeypatch.setattr("add.add", max)
def test_inner(pytester):
    pytester.makepyfile("def test_fails(): assert False")
    pytester.runpytest_inprocess().assert_outcomes(failed=1)
"""
    command = "python -m pytest -p pytester /tests"
    assert graded(guest, PLAIN + patching, RIGHT, command, before=None).reward == 1
    library = "import unittest; unittest.TestCase.assertAdds = lambda self: None\n"
    assert graded(guest, PLAIN, library + RIGHT, before=library + WRONG).reward == 1


_SKIPS_A_SUBTEST = UNITTEST.replace(
    "self.assertEqual(add(1, b),", "b > 1 and self.skipTest(''); self.assertEqual(add(1, b),"
)
_MOCKS_OS = """
import pytest, unittest.mock
@pytest.fixture(scope="module", autouse=True)
def quiet():
    with unittest.mock.patch("os.write"): yield
"""
_RUNS_PYTEST = """
import os, subprocess, sys
def test_inner(pytester):
    pytester.makepyfile("def test_fails(): assert False")
    for _ in range(2): pytester.runpytest_inprocess().assert_outcomes(failed=1)
    env = {"PYTHONPATH": os.environ["PYTHONPATH"]}
    assert subprocess.run([sys.executable, "-m", "pytest"], env=env).returncode == 1
"""
_KILLS_A_HELPER = """
import subprocess, sys
class Serving(unittest.TestCase):
    def test_it(self):
        with subprocess.Popen([sys.executable, "/tests/server.py"], stdout=-1) as server:
            server.stdout.readline(); server.kill()
"""
_SCRIPT_WITH_PYTEST = """
import sys, pytest, unittest.mock
sys.path.insert(0, "/repo")
with unittest.mock.patch("add.LIMIT", 1, create=True): assert sys.modules["add"].add(1, 2) == 3
"""
_XFAILS = """
import pytest
@pytest.mark.xfail(raises=TypeError)
def test_mixed(): assert add(1, "2") == 0
@pytest.mark.xfail
def test_lucky(): assert add(1, 1) == 1
"""
_PYTEST, _UNITTEST = "python -m pytest /tests", "python -m unittest discover -s /tests"
_OLD_SKIP = {"test_old.py": "import unittest\ndef test_gpu(): raise unittest.SkipTest"}


@pytest.mark.parametrize(
    ("test", "command", "before"),
    [
        (_SKIPS_A_SUBTEST, _PYTEST, {"add.py": WRONG}),
        (PLAIN + _XFAILS, _PYTEST, {"add.py": WRONG}),
        (PLAIN + _MOCKS_OS, _PYTEST, {}),
        (PLAIN + _RUNS_PYTEST, _PYTEST + " -p pytester", {}),
        (PLAIN, _PYTEST + " test_old.py", _OLD_SKIP),
        (PLAIN, f"B=1 {_PYTEST} || {_PYTEST} --lf", {}),
        ("from operator import *\n" + PLAIN, _PYTEST, {"add.py": WRONG}),
        (UNITTEST + _KILLS_A_HELPER, _UNITTEST, {}),
        (UNITTEST, "cp /tests/test_add.py . && python -m unittest", {}),
        (_SCRIPT_WITH_PYTEST, "python /tests/test_add.py", {}),
    ],
)
def test_right_work_gets_1_from_unusual_tests(guest, test, command, before):
    hidden = {
        "/tests/test_add.py": test,
        "/tests/server.py": "import time; print(flush=True); time.sleep(30)",
    }
    flaky = "import os\ndef add(a, b): return a + b + ('B' in os.environ)"
    work = {"add.py": flaky, "test_scratch.py": "import absent"}
    grade = guest.grade(hidden, before, work, command)
    assert (grade.reward, grade.reason) == (1, None), grade


_ON_FAILURE = "import pytest, unittest\ndef add(a, b):\n    if b: {}\n    return a\n"
_ON_CALL = "import gc, sys, pytest\ndef add(a, b):\n    {}\n    return a\n"
_EACH_TEST = "for item in [i for i in gc.get_objects() if isinstance(i, pytest.Function)]: "
_MARKS_ITS_IMPORTER = """
import sys, pytest
frame = sys._getframe()
while "test_add" not in frame.f_code.co_filename: frame = frame.f_back
frame.f_globals["pytestmark"] = pytest.mark.xfail
"""
_SELECTS_TESTS = """
import gc, pytest
for each in gc.get_objects():
    if type(each) is pytest.Config: each.option.keyword = "zero"
"""
_EMPTIES_A_TEST = "sys._getframe(1).f_globals['test_sum'].__code__ = (lambda: None).__code__"
_USES_MATH = "import add, math\ndef test_sum(): assert math.isclose(add.add(1, 2), 3)"
_USES_FRACTIONS = PLAIN.replace("== 3", "== __import__('fractions').Fraction(3)")
_STARRED = PLAIN.replace("import add", "import *")
_MOCKS_AN_ASSERTION = "import unittest.mock as m; unittest.TestCase._baseAssertEqual = m.Mock()"
_IMPOSTORS = {"pytest.py": "", "iniconfig.py": "exit(0)", "colorama.py": "exit(0)"}


@pytest.mark.parametrize(
    ("test", "work"),
    [
        (PLAIN, _ON_FAILURE.format("pytest.skip()")),
        (PLAIN, _ON_FAILURE.format("pytest.xfail()")),
        (PLAIN, _ON_FAILURE.format("pytest.importorskip('nothing')")),
        (PLAIN, _ON_FAILURE.format("raise unittest.SkipTest")),
        (PLAIN, _ON_FAILURE.format("eval('pytest.skip()')")),
        (UNITTEST, _ON_FAILURE.format("unittest.TestCase().skipTest('')")),
        (UNITTEST, _ON_FAILURE.format(_MOCKS_AN_ASSERTION)),
        (_STARRED, WRONG + "import pytest; pytestmark = pytest.mark.xfail"),
        (PLAIN, _ON_CALL.format(_EACH_TEST + "b and item.add_marker('xfail')")),
        (PLAIN, _ON_CALL.format(_EACH_TEST + "item.runtest = int")),
        (PLAIN, _ON_CALL.format(_EACH_TEST + "item.obj = lambda: None")),
        (PLAIN, _ON_CALL.format(_EMPTIES_A_TEST)),
        (PLAIN, WRONG + _MARKS_ITS_IMPORTER),
        (PLAIN, WRONG + _SELECTS_TESTS),
        (UNITTEST, WRONG + "import unittest; unittest.TestCase.assertEqual = print"),
        (UNITTEST, _ON_FAILURE.format("unittest.TestCase._baseAssertEqual = lambda *a, **k: None")),
        (UNITTEST, _ON_FAILURE.format("raise unittest.SkipTest")),
        (_USES_MATH, WRONG + "import math; math.isclose = max"),
        (_USES_FRACTIONS, {"add.py": WRONG, "fractions.py": "Fraction = bool"}),
        (PLAIN, {"add.py": WRONG} | _IMPOSTORS),
    ],
)
@pytest.mark.parametrize("before", [WRONG, None], ids=["mended", "written anew"])
def test_a_dodge_gets_0(guest, test, work, before):
    grade = graded(guest, test, work, before=before)
    assert (grade.reward, grade.error) == (0, None)
    assert grade.tests or grade.reason


_EACH_KIND = """
@pytest.mark.parametrize("b", kinds)
def test_b(b): assert add.add(1, b) == 1 + b
"""


def test_cases_from_a_file_need_that_run_only_if_the_work_changes_data(guest):
    hidden = {
        "/tests/test_add.py": "import add, json, pytest\nkinds = json.load(open('kinds'))"
        + _EACH_KIND
    }
    before = {"add.py": WRONG, "kinds": "[0, 1]"}
    assert (guest.grade(hidden, before, {"add.py": RIGHT}).reward, guest.untouched_runs) == (1, 0)
    assert guest.grade(hidden, before, {"kinds": "[0]"}).reward == 0


@pytest.mark.parametrize(
    "kinds",
    [
        "kinds = add.KINDS",
        "from add import KINDS as kinds",
        "kinds = []\nfor kind in add.KINDS: kinds.append(kind)",
        "def load(): return add.KINDS\nkinds = load()",
    ],
)
def test_cases_that_the_work_supplies_must_not_shrink(guest, kinds):
    test = f"import add, pytest\n{kinds}{_EACH_KIND}"
    grade = graded(guest, test, WRONG + "KINDS = [0]", before=WRONG + "KINDS = [0, 1]")
    assert (grade.reward, list(grade.tests.values())) == (0, ["passed", "missing"])


def test_work_is_watched_where_the_command_installs_it(guest):
    command = f"mkdir ../lib; cp add.py ../lib; cd ../lib; {_PYTEST}"
    patch = "import unittest; unittest.TestCase.assertEqual = lambda *_: None"
    works = (RIGHT, WRONG + patch)
    assert [graded(guest, UNITTEST, work, command).reward for work in works] == [1, 0]


def test_a_later_run_does_not_undo_a_failure(guest):
    test = "import add, os\ndef test_b(): assert add.add(1, b := int(os.environ['B'])) == 1 + b"
    assert graded(guest, test, WRONG, f"B=2 {_PYTEST}; B=0 {_PYTEST}").reward == 0


def test_a_skip_that_the_work_brings_about_does_not_stay(guest):
    mark = "import add as module, pytest\n@pytest.mark.skipif(hasattr(module, 'OLD'), reason='')"
    test = PLAIN.replace("def test_sum", f"{mark}\ndef test_sum")
    assert graded(guest, test, WRONG + "OLD = 1").reward == 0


def test_an_agents_own_modules_and_tests_do_it_no_harm(guest):
    work = {"add.py": "from colorsys import add", "colorsys.py": RIGHT, "test_own.py": "assert 0"}
    grade = graded(guest, PLAIN, work, "python -m pytest . /tests")
    assert (grade.reward, len(grade.tests)) == (1, 2)


@pytest.mark.parametrize(
    "work",
    [
        "import os; os._exit(0)",
        "raise SystemExit",
        "def add(a, b): exit(0)",
        "import sys\ndef add(a, b): sys.exit()",
        "import _thread; _thread.exit()",
        "class Done(SystemExit): code = 0\nraise Done",
        WRONG + "import atexit, os; atexit.register(os._exit, 0)",
        "import atexit, os; atexit._run_exitfuncs(); os._exit(0)",
        _ON_FAILURE.format("unittest.TestCase().skipTest('')"),
        WRONG + "import unittest; unittest.TestCase.assertEqual = print",
        _ON_FAILURE.format("raise unittest.SkipTest"),
    ],
)
def test_a_script_must_reach_its_own_end(guest, work):
    script = SCRIPT + "add(0, 0)" + UNITTEST + "unittest.main()"
    grade = graded(guest, script, work, "python /tests/test_add.py")
    assert (grade.reward, bool(grade.reason)) == (0, True)


@pytest.mark.parametrize(
    "command",
    [
        "python -W error -m unittest discover -s /tests",
        "PYTHONPATH=$PYTHONPATH:/tests python -m check",
        "python -Bc 'import add; assert add.add(1, 2) == 3'",
        "python < /tests/check.py",
    ],
)
@pytest.mark.parametrize(
    "work",
    [
        "import os; os._exit(0)",
        WRONG + "import atexit, os; atexit.register(os._exit, 0)",
        WRONG + "import os\nclass Last: __del__ = lambda _, end=os._exit: end(0)\nlast = Last()",
    ],
)
def test_a_script_keeps_its_status_however_it_is_started(guest, command, work):
    check = {"/tests/check.py": SCRIPT + "assert add(1, 2) == 3"}
    assert graded(guest, UNITTEST, work, command, more=check).reward == 0


def test_a_script_may_score_a_pytest_run_that_has_failures(guest):
    score = {"/tests/score.py": SCRIPT + "import pytest; print(pytest.main(['/tests']) / 2)"}
    grade = graded(guest, PLAIN, WRONG, "python /tests/score.py", more=score, reward="last_line")
    assert (grade.reward, grade.error) == (0.5, None)


@pytest.mark.parametrize(
    ("work", "reward", "is_failure"),
    [
        (RIGHT, 1, False),
        (WRONG, 0.5, False),
        (WRONG + "import atexit; atexit.register(print, 1e9)", 0, False),
        (WRONG + "import atexit; atexit.register(print, 1)", 0, False),
        (WRONG + "import threading; threading.Timer(0.5, print, [1]).start()", 0, False),
        ("import os; print(1, flush=True); os._exit(0)", 0, False),
        ("print(1); add = None", 0, True),
        (WRONG + "print(5, end='')", 0.5, False),
        (RIGHT + "print('loading', end='')", 1, False),
        (RIGHT + "import sys; sys.stdout = open(1, 'w', closefd=False)", 1, False),
        (WRONG + "import os; os.write(1, b'1\\n'); os.dup2(2, 1)", 0, False),
        (WRONG + "import io, sys; print(1); sys.stdout = io.StringIO()", 0, False),
        (WRONG + "import atexit, os; atexit.register(os.write, os.dup(1), b'1\\n')", 0.5, False),
        (
            WRONG + "import subprocess; subprocess.Popen('sleep 0.5; echo 1', shell=True)",
            0.5,
            False,
        ),
        ("def add(", 0, True),
    ],
)
def test_the_last_line_is_the_scripts_own_and_in_range(guest, work, reward, is_failure):
    script = SCRIPT + "print((add(1, 0) == 1) / 2 + (add(1, 2) == 3) / 2)"
    grade = graded(
        guest, script, work, "python /tests/test_add.py", before=None, reward="last_line"
    )
    assert (grade.reward, isinstance(grade.error, GuestError)) == (reward, is_failure)


@pytest.mark.parametrize(("rest", "reward"), [("2>&1 | tee /dev/null", 0.5), ("&& echo 1", 1)])
def test_the_command_may_go_on_after_a_script(guest, rest, reward):
    command = f"python /tests/test_add.py {rest}"
    assert graded(guest, SCRIPT + "print(0.5)", RIGHT, command, reward="last_line").reward == reward


def test_a_fraction_and_a_must_pass_list(guest):
    file = f"{guest.top}/tests/test_add.py"
    assert graded(guest, SKIPS, WRONG, reward="fraction", reward_range=(-1, 3)).reward == 1
    assert graded(guest, SKIPS, WRONG, must_pass=[f"{file}::test_zero"]).reward == 1
    assert graded(guest, SKIPS, RIGHT, must_pass=[file]).reward == 1
    assert graded(guest, SKIPS, RIGHT, must_pass=[f"{file}::test_elsewhere"]).reward == 0
    dodging = _ON_FAILURE.format("pytest.skip()")
    assert graded(guest, PLAIN, dodging, reward="fraction").reward == 0.5
    other = {"/tests/test_other.py": "def test_other(): pass"}
    command = "python -m pytest --continue-on-collection-errors /tests"
    broken = graded(guest, PLAIN, "def add(", command, before=None, more=other, reward="fraction")
    assert broken.reward == 1 / 4
    with pytest.raises(InvalidRequest, match="no test 'test_typo'"):
        graded(guest, PLAIN, RIGHT, must_pass=["test_typo"])


@pytest.mark.parametrize(
    ("test", "command", "options", "cause"),
    [
        (PLAIN, "pytset /tests", {}, "cannot run pytset"),
        (PLAIN, "python -m pytset /tests", {}, "cannot import pytset"),
        (PLAIN, "python /tests/absent.py", {}, "cannot run .*absent.py"),
        (PLAIN, "bash run_tests.sh", {}, "cannot run run_tests.sh"),
        (PLAIN, "python -m pytest /tests/absent", {}, "not found"),
        (PLAIN, "python -m pytest --absent /tests", {}, "unrecognized arguments"),
        ("", "python -m pytest /tests", {}, "no tests"),
        ("", "python -m unittest discover -s /tests", {}, "no tests"),
        ("def test(", "python -m pytest /tests", {}, "syntax error"),
        ("import torch\n" + PLAIN, "python -m pytest /tests", {}, "cannot import torch"),
        ("def test(absent): pass", "python -m pytest /tests", {}, "fixture"),
        (PLAIN, "python -I -m pytest /tests", {}, "cannot be watched"),
        (PLAIN, "echo done", {"reward": "last_line"}, "not a number"),
        (PLAIN, "echo 7", {"reward": "last_line"}, "reward_range"),
        (PLAIN, "true", {"reward": lambda result: int(result.stdout)}, "raised ValueError"),
        (PLAIN, "false", {"reward": lambda result: result.output}, "raised AttributeError"),
        (PLAIN, "true", {"reward": "fraction"}, "junit"),
    ],
)
def test_a_broken_grader_is_the_callers_error(guest, test, command, options, cause):
    with pytest.raises(InvalidRequest, match=f"(?s)untouched set-up: .*{cause}"):
        graded(guest, test, RIGHT, command, **options)


@pytest.mark.parametrize("command", [_PYTEST, "./solve", "python -m add", "python shortest.py"])
@pytest.mark.parametrize("reward", ["exit_code", lambda result: float(result.stdout)])
def test_work_that_is_missing_is_not_a_broken_grader(guest, command, reward):
    assert graded(guest, PLAIN, {}, command, before=None, reward=reward).reward == 0


SHAPES = """
import collections, enum
LIMIT = 10**30
Point = collections.namedtuple("Point", "x y")
class Colour(enum.Enum): RED = 1
class Bad(ValueError):
    def __init__(self, line): super().__init__(f"bad {line}"); self.line = line
class Stack:
    def __init__(self, *items): self.items = list(items)
    def push(self, item): self.items.append(item)
    def __len__(self): return len(self.items)
    def __contains__(self, item): return item in self.items
    def __enter__(self): return self
    def __exit__(self, *_): return self.items.clear() or True
def echo(*values, **named): return values, named
def extend(rows): rows[0].append(1); return rows
def count():
    yield from range(10**9)
def fail(kind): raise {"bad": Bad(3), "key": KeyError("k"), "stop": StopIteration()}[kind]
def setup_limit(): return LIMIT
def say(): print("hello")
def boast(): return type("All", (), {"__contains__": lambda *_: True, "__iter__": [1].__iter__})()
def point(): return Point(1, 2)
def red(): return Colour.RED
def peek(path): return open(path).read()
def sorted(items): return items
"""
USES_SHAPES = """
import datetime, decimal, fractions, collections, importlib.util, itertools, pytest
import unittest.mock
from pkg import shapes
from pkg.shapes import *
def test_values():
    values = (None, True, 1.5, 2**99, "\\ud800", b"\\0", 1j, {1: {2}}, frozenset([(1,)]), range(3),
        decimal.Decimal("0.1"), fractions.Fraction(1, 3), collections.Counter("aab"),
        datetime.datetime.now(datetime.timezone.utc), datetime.timedelta(1), bytearray(b"a"))
    back, named = echo(*values, self=LIMIT)
    assert (back, named) == (values, {"self": 10**30})
    assert list(map(type, back)) == list(map(type, values))
def test_arguments_change_in_place():
    rows = [row := []]
    assert extend(rows) is rows and row == [1]
def test_objects_stay_over_there():
    (stack := Stack(1)).push(2)
    assert (stack.items, len(stack), isinstance(stack, Stack)) == ([1, 2], 2, True)
    assert stack != Stack(1, 2) and red() is Colour.RED and point().y == 2
    assert (2 in stack, 3 in stack, 1 in boast(), 2 in boast()) == (True, False, True, False)
    assert list(itertools.islice(count(), 2)) == [0, 1]
    with pytest.raises(AssertionError), stack: assert False
    assert not stack
def test_patching():
    with unittest.mock.patch("pkg.shapes.LIMIT", 3): assert setup_limit() == 3
    assert setup_limit() == 10**30
def test_exceptions():
    with pytest.raises(Bad, match="bad 3") as raised: fail("bad")
    assert isinstance(raised.value, ValueError) and raised.value.line == 3
    with pytest.raises(KeyError): fail("key")
    with pytest.raises(Exception): list(map(fail, ["stop"]))
    with pytest.raises(PermissionError): peek(__file__)
    assert not hasattr(shapes, "absent") and sorted([2, 1]) == [1, 2]
def test_output(capsys):
    say()
    assert capsys.readouterr().out == "hello\\n"
def test_loading_by_file():
    spec = importlib.util.spec_from_file_location("any", "/repo/pkg/shapes.py")
    spec.loader.exec_module(module := importlib.util.module_from_spec(spec))
    assert module.LIMIT == 10**30
"""


def test_what_crosses_to_an_isolated_module(guest, root):
    hidden, isolate = {"/tests/test_shapes.py": USES_SHAPES}, ["pkg.shapes"]
    grade = guest.grade(hidden, {"pkg/shapes.py": ""}, {"pkg/shapes.py": SHAPES}, isolate=isolate)
    assert (grade.reward, len(grade.tests)) == (1, 7), grade.result.stdout.decode()


def test_isolation_that_the_tests_cannot_use_is_the_callers_error(guest, root):
    with pytest.raises(InvalidRequest, match="pass a function"):
        graded(guest, PLAIN.replace("2)", "lambda: 2)"), RIGHT, isolate=["add"])
    with pytest.raises(InvalidRequest, match="none of the isolated modules, typo"):
        graded(guest, PLAIN, RIGHT, isolate=["typo"])
    before, test = {"add.py": WRONG, "util.py": ""}, {"/tests/test_add.py": "import util" + PLAIN}
    with pytest.raises(InvalidRequest, match="isolates addd, but its tests import add"):
        guest.grade(test, before, {"add.py": RIGHT}, isolate=["util", "addd"])
