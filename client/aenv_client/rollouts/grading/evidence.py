"""What a run of the grading command shows of its tests: the monitor's log, or JUnit XML."""

import json
from binascii import crc32
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any
from xml.etree import ElementTree

from aenv_client.rollouts.grading.grader import Outcome
from aenv_client.rollouts.grading.hidden_tests import is_javascript_test

_WORST_FIRST: tuple[Outcome, ...] = ("error", "failed", "skipped", "passed")
_JUNIT_TAGS: dict[str, Outcome] = {"error": "error", "failure": "failed", "skipped": "skipped"}


@dataclass
class Evidence:
    runners: set[str] = field(default_factory=set)
    """`pytest`, `junit`, and the name of each test script."""
    tests: dict[str, Outcome] = field(default_factory=dict)
    files: dict[str, str] = field(default_factory=dict)
    """Where each test is, if that is known."""
    stand_ins: set[str] = field(default_factory=set)
    """Those of `tests` that stand for a whole file or suite, which did not load."""
    foreign_skips: set[str] = field(default_factory=set)
    """Skips that the tests themselves did not ask for."""
    may_fail: set[str] = field(default_factory=set)
    """Those that are marked as expected to."""
    findings: set[str] = field(default_factory=set)
    """Signs of tampering."""
    misuse: str | None = None
    """What the tests did wrong."""
    isolated: set[str] = field(default_factory=set)
    """The isolated modules that the tests imported."""
    last_lines: dict[str, str] = field(default_factory=dict)
    """What each test script itself printed last."""
    crashed: bool = False
    """A test script ended in an exception."""
    _failed_before: set[str] = field(default_factory=set)
    """In an earlier run of pytest, which a later one's pass does not undo, unless it is `--lf`."""

    @property
    def lists_tests(self) -> bool:
        return not self.runners.isdisjoint({"pytest", "junit"})

    def add_log(self, log: bytes) -> None:
        running = Counter[str]()
        try:
            for record in _records(log):
                self._add(record, running)
        except (ValueError, LookupError, TypeError, AttributeError, RecursionError):
            self.findings.add("altered the record of the tests")
        self.findings.update(f"ended {runner} early" for runner in +running)

    def add_late_output(self) -> None:
        self.findings.add("printed after the tests had ended")

    def add_junit(self, reports: Iterable[bytes]) -> None:
        """Its names take the place of pytest's, whose own record it must not contradict."""
        seen = Counter(self.tests.values()) if "pytest" in self.runners else None
        self.tests, self.files, self.stand_ins, self.foreign_skips = {}, {}, set(), set()
        for report in reports:
            try:
                cases = list(ElementTree.fromstring(report).iter("testcase"))
            except (ElementTree.ParseError, ValueError, LookupError):
                self.findings.add("left a JUnit report that is not XML")
                continue
            self.runners.add("junit")
            sizes = Counter(case.get("classname") for case in cases)
            for case in cases:
                self._add_case(case, is_alone=sizes[case.get("classname")] == 1)
        if seen is not None and Counter(self.tests.values())["passed"] > seen["passed"]:
            self.findings.add("reported more passes than pytest saw")

    def _add(self, record: dict[str, Any], running: Counter[str]) -> None:
        match record["kind"]:
            case "started":
                self.runners.add(runner := str(record["runner"]))
                running[runner] += 1
            case "ended":
                running[record["runner"]] -= 1
            case "collected":
                failed = {test for test in self.tests if self.tests[test] in ("failed", "error")}
                self._failed_before = set() if record["is_retry"] else failed
                self.may_fail.update(record["may_fail"])
                for test, file in record["tests"].items():
                    self.tests.setdefault(test, "missing")
                    self.files[test] = str(file)
            case "outcome" if record["test"] not in self._failed_before:
                test, outcome = str(record["test"]), record["outcome"]
                if test not in self.files:
                    self.stand_ins.add(test)
                self.tests[test] = outcome if outcome in _WORST_FIRST else "missing"
                self.files[test] = str(record["file"])
                if outcome == "skipped" and not record["own"]:
                    self.foreign_skips.add(test)
            case "finding":
                self.findings.add(str(record["text"]))
            case "misuse":
                self.misuse = str(record["text"])
            case "isolated":
                self.isolated.add(str(record["module"]))
            case "printed":
                self.last_lines[str(record["runner"])] = str(record["line"])
            case "crashed":
                self.crashed = True

    def _add_case(self, case: ElementTree.Element, is_alone: bool) -> None:
        suite = case.get("classname")
        test = "::".join(filter(None, (suite, case.get("name"))))
        marks = [_JUNIT_TAGS[part.tag] for part in case if part.tag in _JUNIT_TAGS]
        outcome = min([*marks, self.tests.get(test, "passed")], key=_WORST_FIRST.index)
        self.tests[test] = outcome
        if outcome != "passed" and (not suite or (is_alone and outcome == "error")):
            self.stand_ins.add(test)  # as runners report a file that does not compile
        if is_javascript_test(case.get("name", "")):
            self.stand_ins.add(test)  # as Node reports a file that ended before its first test


def _records(log: bytes) -> Iterator[dict[str, Any]]:
    for line in log.splitlines():
        checksum, _, text = line.partition(b" ")
        if int(checksum, 16) != crc32(text):
            raise ValueError
        yield json.loads(text)
