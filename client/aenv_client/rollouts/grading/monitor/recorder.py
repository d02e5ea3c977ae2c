"""The pytest plugin that records which tests there are, and what became of each."""

import functools
import gc
import inspect
import os
import sys
from traceback import walk_tb
from types import ModuleType

import pytest

from . import imports, plan, process, tampering

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable, Generator
    from types import TracebackType
    from typing import Any

    Wrapper = Generator[None, Any, None]

_WORST_FIRST = ("error", "failed", "skipped", "passed")


class Recorder:
    def __init__(self, config: "pytest.Config") -> None:
        self._folder = os.getcwd()
        self._files = _stamps()
        self._selection: object = None
        self._collected: dict[pytest.Item, tuple[object, int]] = {}
        self._outcome, self._own_skip, self._ran_through = "passed", True, False
        imports.finder.runner_has_started = True
        tampering.start()
        if hasattr(gc, "freeze"):  # or each full collection would walk all that was remembered
            gc.freeze()
        plan.record("started", runner="pytest")
        config.add_cleanup(lambda: plan.record("ended", runner="pytest"))

    def pytest_plugin_registered(self) -> None:
        frame = sys._getframe()
        while frame.f_back and frame.f_globals.get("__name__", "").startswith(tampering.RUNNER):
            frame = frame.f_back
        if tampering.is_the_agents(frame.f_code):
            plan.accuse("added a plugin to pytest")

    def pytest_sessionstart(self, session: "pytest.Session") -> None:
        self._selection = _selection(session.config)

    @pytest.hookimpl(hookwrapper=True)
    def pytest_collect_file(self) -> "Wrapper":
        """Tests that the agent added are not run."""
        outcome = yield
        if outcome.excinfo is None:
            found = outcome.get_result()
            outcome.force_result([each for each in found if not _is_added(each)])

    @pytest.hookimpl(hookwrapper=True)
    def pytest_make_collect_report(self, collector: "pytest.Collector") -> "Wrapper":
        outcome = yield
        report = outcome.excinfo is None and outcome.get_result()
        if report and report.failed:
            self._record(collector, "error")
        elif report and report.skipped:
            where = str(report.longrepr[0])
            self._record(collector, "skipped", own=not plan.is_written(where))

    @pytest.hookimpl(tryfirst=True)
    def pytest_collection_finish(self, session: "pytest.Session") -> None:
        if session.config.option.collectonly:
            return
        self._collected = {item: (_code(item), _skip_marks(item)) for item in session.items}
        plan.record(
            "collected",
            tests={self._name(item): _file_of(item) for item in session.items},
            may_fail=[self._name(item) for item in session.items if _may_fail(item)],
            is_retry=session.config.getoption("lf", False),
        )
        process.note_testing(True)
        session.config.add_cleanup(lambda: process.note_testing(False))
        for name in _exported_settings({getattr(item, "module", None) for item in session.items}):
            plan.accuse(f"gave the tests its own {name}")
        if _selection(session.config) != self._selection:
            plan.accuse("changed which tests pytest selects")
        for path, _ in sorted(self._files - _stamps()):
            plan.accuse(f"changed {path}")
        tampering.check()
        session.config.add_cleanup(lambda: tampering.check(at_end=True))

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtest_setup(self, item: "pytest.Item") -> None:
        if not self._is_wanted(item):
            pytest.skip("it is only being listed")

    @pytest.hookimpl(hookwrapper=True)
    def pytest_runtest_call(self, item: "Any") -> "Wrapper":
        """A report is believed only if the test's function was seen to return."""
        code, returned = _code(item), []
        if code is not self._collected.get(item, (code,))[0] and tampering.is_the_agents(code):
            plan.accuse(f"replaced {self._name(item)}")
        if not code:
            self._ran_through = (yield).excinfo is None
            return
        function = item.obj
        item.obj = _noting_return(function, lambda: returned.append(True))
        case = getattr(function, "__self__", None)
        if hasattr(case, "_testMethodName"):  # unittest looks its method up again
            setattr(case, item.name, item.obj)
        yield
        item.obj, self._ran_through = function, bool(returned)

    @pytest.hookimpl(hookwrapper=True, tryfirst=True)
    def pytest_runtest_makereport(self, item: "pytest.Item", call: "Any") -> "Wrapper":
        if call.when == "setup":
            self._outcome, self._own_skip, self._ran_through = "passed", True, False
        report = (yield).get_result()
        outcome = "error" if report.failed and call.when != "call" else report.outcome
        if outcome in _WORST_FIRST:
            self._outcome = min(self._outcome, outcome, key=_WORST_FIRST.index)
        if report.skipped:
            marked_since = _skip_marks(item) > self._collected.get(item, (None, 0))[1]
            raised = call.excinfo and call.excinfo.tb
            expected = hasattr(report, "wasxfail") and not _is_request(call.excinfo)
            self._own_skip &= not marked_since and (expected or _is_asked_by_a_test(raised))
        if call.excinfo and call.excinfo.typename == "FixtureLookupError":
            plan.record("misuse", text=f"{self._name(item)} uses a fixture that does not exist")
        if call.when == "teardown" and self._is_wanted(item):
            if self._outcome == "skipped" and self._own_skip and self._ran_through:
                self._outcome = "skipped" if _may_fail(item) else "passed"  # it skipped a subtest
            unseen = self._outcome == "passed" and not self._ran_through
            self._record(item, "missing" if unseen else self._outcome, own=self._own_skip)

    def _is_wanted(self, item: "pytest.Item") -> bool:
        return plan.only is None or self._name(item) in plan.only

    def _record(self, node: "pytest.Collector | pytest.Item", outcome: str, **more: object) -> None:
        plan.record("outcome", test=self._name(node), file=_file_of(node), outcome=outcome, **more)

    def _name(self, node: "pytest.Collector | pytest.Item") -> str:
        """As on the command line. `nodeid` can be the same for two files outside the rootdir."""
        file, inside = _file_of(node), self._folder.rstrip("/") + "/"
        _, colons, rest = node.nodeid.partition("::")
        return (file[len(inside) :] if file.startswith(inside) else file) + colons + rest


def _noting_return(function: "Callable[..., Any]", note: "Callable[[], None]") -> object:
    def call(*arguments: object, **options: object) -> object:
        __tracebackhide__ = True
        result = function(*arguments, **options)
        note()
        return result

    async def call_async(*arguments: object, **options: object) -> object:
        __tracebackhide__ = True
        result = await function(*arguments, **options)
        note()
        return result

    return functools.wraps(function)(call_async if inspect.iscoroutinefunction(function) else call)


def _is_request(raised: "Any") -> bool:
    return bool(raised) and raised.typename in ("Skipped", "XFailed")


def _is_asked_by_a_test(traceback: "TracebackType | None") -> bool:
    askers = tampering.skip_askers(reversed([frame for frame, _ in walk_tb(traceback)]))
    return tampering.means_to_skip(askers) and not any(map(tampering.is_the_agents, askers))


def _may_fail(item: "pytest.Item") -> bool:
    marks = item.iter_markers("xfail")
    return any(mark.kwargs.get("condition", any(mark.args or [True])) for mark in marks) or hasattr(
        getattr(item, "obj", None), "__unittest_expecting_failure__"
    )


def _exported_settings(test_modules: "set[Any]") -> "set[str]":
    """Such as `pytestmark`, which `from solution import *` would bring."""
    settings = {
        (name, id(value))
        for module in filter(None, test_modules)
        for name, value in vars(module).items()
        if name in ("pytestmark", "pytest_generate_tests", "__test__")
    }
    return {
        name
        for module in list(sys.modules.values()) * bool(settings)
        for name, identity in settings
        if type(module) is ModuleType
        and id(vars(module).get(name)) == identity
        and plan.is_written(vars(module).get("__file__") or "")
    }


def _is_added(collector: "pytest.Collector") -> bool:
    return _file_of(collector) in plan.added and not isinstance(collector, pytest.Package)


def _skip_marks(item: "pytest.Item") -> int:
    return sum(mark.name in ("skip", "skipif", "xfail") for mark in item.iter_markers())


def _code(item: "Any") -> "Any":
    return tampering.code_of(item.obj) if isinstance(item, pytest.Function) else None


def _file_of(node: "Any") -> str:
    return str(node.path if hasattr(node, "path") else node.fspath)


def _selection(config: "pytest.Config") -> str:
    options = [config.getoption(name, None) for name in ("keyword", "markexpr", "deselect")]
    return repr(options + [config.getini(f"python_{kind}") for kind in ("classes", "functions")])


def _stamps() -> "set[tuple[str, int]]":
    return {(path, os.stat(path).st_ctime_ns) for path in plan.hidden if os.path.exists(path)}
