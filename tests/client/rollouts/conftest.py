"""One node with room for few sandboxes, shared by the tests that need any."""

import pytest

from tests.rigs import targets
from tests.rigs.oci import busybox_image, write_layout

ROOM = 4


@pytest.fixture(scope="package")
def target(tmp_path_factory):
    folder = tmp_path_factory.mktemp("rollouts")
    with targets.on_this_host("qemu", folder, node={"max_microvms": ROOM}) as target:
        yield target


@pytest.fixture(scope="package")
def busybox(target, tmp_path_factory):
    layout = write_layout(tmp_path_factory.mktemp("image") / "layout", busybox_image())
    return target.fleet.pull(f"oci:{layout}", name="busybox").get()


@pytest.fixture
def fleet(target):
    yield (fleet := target.fleet)
    assert (fleet.sandboxes().get(), fleet.snapshots().get(), fleet.jobs().get()) == ([], [], [])
