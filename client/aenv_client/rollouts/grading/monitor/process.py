"""Whether this process runs the grader's tests."""

import os

from . import plan


def is_inside_a_test() -> bool:
    """A test may start a server and kill it, or run pytest on tests that are meant to fail."""
    if "PYTEST_CURRENT_TEST" in os.environ:
        return True
    log, pid = plan.read(plan.LOG), os.getpid()
    while log and pid:
        if log.count(b'"busy": %d,' % pid) > log.count(b'"idle": %d,' % pid):
            return True
        pid = int(plan.read(f"/proc/{pid}/stat").rpartition(b")")[2].split()[1])
    return False


def note_testing(is_busy: bool) -> None:
    plan.record("testing", **{"busy" if is_busy else "idle": os.getpid()})


def test_script() -> "str | None":
    """Its name, if this process is one."""
    option, target = _target()
    name = os.path.basename(target)
    if option == "c":
        name, is_test = "the script", "assert" in target
    elif option == "m":
        file = f"/{target.replace('.', '/')}.py"
        is_test = target == "unittest" or any(path.endswith(file) for path in plan.hidden)
    elif target == "-":
        name, is_test = "the script", True
    else:
        is_named_so = name.startswith("test_") or name.endswith(("_test.py", "tests.py"))
        is_test = plan.is_in(target, plan.hidden) or (is_named_so and not plan.is_written(target))
    return name if is_test and not is_inside_a_test() else None


def _target() -> "tuple[str, str]":
    """`c` or `m` with its value, or a file. `sys.argv` does not say, this early."""
    words = iter(os.fsdecode(plan.read("/proc/self/cmdline")).split("\0")[1:-1])
    for word in words:
        if word == "-" or not word.startswith("-"):
            return "", word
        rest = word[1:].lstrip("bBdEiIOPqRsSuvx")  # those that take no value
        if rest.startswith(("c", "m", "W", "X")):
            value = rest[1:] or next(words, "")
            if rest[0] in "cm":
                return rest[0], value
    return "", "-"
