"""Every test in this folder runs on both drivers, through Redis and Celery."""

from contextlib import ExitStack

import pytest

from tests.rigs import targets


def pytest_generate_tests(metafunc):
    only = metafunc.definition.get_closest_marker("only")
    vmms = only.args if only else ("qemu", "firecracker")
    is_long = metafunc.definition.get_closest_marker("long_in_lab")
    marks = {"firecracker": pytest.mark.long} if is_long else {}
    cases = [pytest.param(vmm, marks=marks.get(vmm, ())) for vmm in vmms]
    metafunc.parametrize("target", cases, indirect=True)


@pytest.fixture(scope="session")
def running_target(tmp_path_factory):
    current = {}

    def get(vmm):
        if vmm not in current:
            running.close()
            current.clear()
            start = targets.firecracker if vmm == "firecracker" else targets.qemu
            current[vmm] = running.enter_context(start(tmp_path_factory.mktemp(vmm)))
        return current[vmm]

    with ExitStack() as running:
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
