"""A sandbox whose image stays in its registry is not tied to the node that pulled it."""

import pytest

from tests.rigs.guest import sh
from tests.rigs.overlaybd import converted


@pytest.mark.long
def test_a_sandbox_outlasts_the_node_that_pulled_its_image(cluster, fleet, registry, tmp_path):
    reference = registry.push("overlaybd", converted(tmp_path / "image", {"motd": b"hello"}))
    first = cluster.add_node()
    box = fleet.create(reference).get()
    sh(box, "echo written > /note")
    box.pause(durability="repository").get()
    first.destroy()
    first.await_lapse()

    box.resume(node=cluster.add_node().id).get()
    assert sh(box, "sync; echo 3 > /proc/sys/vm/drop_caches; cat /note /motd") == "written\nhello"
