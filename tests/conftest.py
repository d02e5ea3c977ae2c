import os
import platform

import pytest
from hypothesis import settings

from tests.rigs import head_start
from tests.rigs.s3 import running_s3

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")

# No test may change this host's links or rules, or give a guest a way out of it. Those that need a
# network turn it back on inside namespaces of their own.
os.environ["AENV_NETWORK_ENABLED"] = "false"

_SHARING_FOLDERS = ("deployment", "gateway", "integrations", "rollouts", "runner")
_MUST_NOT_SKIP = bool(os.environ.get("CI")) and platform.machine() == "x86_64"


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """Tests that share a node run together, and in one process. The slowest group goes first."""
    items.sort(key=lambda item: _driver_of(item) or "~")
    for item in items:
        item.add_marker(pytest.mark.xdist_group(_driver_of(item) or _group_of(item.path)))


def _group_of(file):
    shares_a_node = file.parent.name in _SHARING_FOLDERS
    return file.parent.name if shares_a_node else f"{file.parent.name}.{file.stem}"


def _driver_of(item):
    return item.callspec.params.get("target") if hasattr(item, "callspec") else None


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport():
    """On x86-64 CI everything can run, so a skip there would only hide a broken lab.

    The exception is a clone without the history from which the first release is taken.
    """
    report = yield
    if report.skipped and _MUST_NOT_SKIP and "--unshallow" not in str(report.longrepr):
        report.outcome, report.longrepr = "failed", f"skipped on x86-64 CI: {report.longrepr}"
    return report


@pytest.fixture(scope="session", autouse=True)
def _head_start(tmp_path_factory, worker_id):
    ours = tmp_path_factory.getbasetemp()
    shared = ours if worker_id == "master" else ours.parent
    os.environ.setdefault(head_start.FOLDER_VARIABLE, str(shared / "head-start"))


@pytest.fixture
def root():
    if os.geteuid() != 0:
        pytest.skip("it mounts a filesystem, which needs root")


@pytest.fixture(scope="session")
def s3(tmp_path_factory):
    with running_s3(tmp_path_factory.mktemp("s3")) as server:
        yield server
