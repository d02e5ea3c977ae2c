"""Every test in this folder runs on both drivers, through Redis and Celery."""

import pytest

from tests.support import targets


def pytest_generate_tests(metafunc):
    only = metafunc.definition.get_closest_marker("only")
    vmms = only.args if only else ("qemu", "firecracker")
    metafunc.parametrize("target", vmms, indirect=True)


def pytest_collection_modifyitems(items):
    """One driver's tests, then the other's, so that only one node runs at a time."""
    items.sort(key=lambda item: getattr(item, "callspec", None) and item.callspec.params.get("target") or "")


@pytest.fixture(scope="session")
def running_target(tmp_path_factory):
    current = {}

    def stop():
        for _, context in current.values():
            context.__exit__(None, None, None)
        current.clear()

    def get(vmm):
        if vmm not in current:
            stop()
            folder = tmp_path_factory.mktemp(vmm)
            context = targets.firecracker(folder) if vmm == "firecracker" else targets.on_this_host(vmm, folder)
            current[vmm] = context.__enter__(), context
        return current[vmm][0]

    yield get
    stop()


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
