"""One node with room for few sandboxes, and a runner."""

import pytest

from tests.rigs.cluster import running_cluster
from tests.rigs.oci import busybox_image, write_layout
from tests.rigs.runners import running_runner

ROOM = 4


@pytest.fixture(scope="package")
def cluster(tmp_path_factory, s3):
    folder = tmp_path_factory.mktemp("runner")
    with running_cluster(folder, s3) as cluster:
        cluster.node = cluster.add_node(max_microvms=ROOM, lease_seconds=30)
        with running_runner(folder / "runner", cluster.fleet) as cluster.runner:
            yield cluster


@pytest.fixture(scope="package")
def busybox(cluster, tmp_path_factory):
    layout = write_layout(tmp_path_factory.mktemp("image") / "layout", busybox_image())
    return cluster.fleet.pull(f"oci:{layout}", name="busybox").get().name


@pytest.fixture
def fleet(cluster):
    yield (fleet := cluster.fleet)
    for batch in fleet.batches().get():
        batch.delete().get()
    for killing in [box.kill() for box in fleet.sandboxes().get()]:
        killing.get()


@pytest.fixture
def box(fleet, busybox):
    return fleet.create(busybox).get()
