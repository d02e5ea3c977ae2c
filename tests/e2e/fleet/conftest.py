"""Every test in this folder runs on both drivers, through Redis and Celery."""

from contextlib import ExitStack

import pytest

from tests.rigs import targets

_running = ExitStack()


def pytest_generate_tests(metafunc):
    only = metafunc.definition.get_closest_marker("only")
    vmms = only.args if only else ("qemu", "firecracker")
    is_long = metafunc.definition.get_closest_marker("long_in_lab")
    marks = {"firecracker": pytest.mark.long} if is_long else {}
    cases = [pytest.param(vmm, marks=marks.get(vmm, ())) for vmm in vmms]
    metafunc.parametrize("target", cases, indirect=True)


@pytest.hookimpl(wrapper=True)
def pytest_runtest_teardown(item, nextitem):
    """Even an idle lab takes half a CPU from the tests that follow."""
    try:
        return (yield)
    finally:
        if not nextitem or nextitem.path.parent != item.path.parent:
            _running.close()


@pytest.fixture(scope="session")
def running_target(tmp_path_factory):
    current = {}

    def get(vmm):
        if vmm not in current:
            _running.close()
            _running.callback(current.clear)
            start = targets.firecracker if vmm == "firecracker" else targets.qemu
            current[vmm] = _running.enter_context(start(tmp_path_factory.mktemp(vmm)))
        return current[vmm]

    with _running:
        yield get


@pytest.fixture(autouse=True)
def target(request, running_target):
    target = running_target(request.param)
    yield target
    for killing in [box.kill() for box in target.fleet.sandboxes().get()]:
        killing.get()
    for snapshot in target.fleet.snapshots().get():
        snapshot.delete().get()


@pytest.fixture
def fleet(target):
    return target.fleet


@pytest.fixture
def box(fleet):
    return fleet.create().get()
