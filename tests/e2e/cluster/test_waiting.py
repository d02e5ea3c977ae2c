"""Episodes wait out an outage of S3."""

import os
import threading
import time
from hashlib import md5

import pytest

from tests.rigs.oci import busybox_image, file, layer

TIMEOUT = 10


@pytest.mark.parametrize("seconds", [20, pytest.param(600, marks=pytest.mark.long)])
@pytest.mark.timeout(1200)
def test_an_outage_spends_no_retry_and_no_timeout(cluster, fleet, registry, s3, seconds):
    """One reads what its node lacks, one pauses, one resumes, and one has yet to start."""
    converter, cold = cluster.add_node(), os.urandom(2 << 20)
    fleet.pull(image := registry.push("outage:1", busybox_image(layer(file("cold", cold))))).get()
    converter.destroy()
    converter.await_lapse()
    node = cluster.add_node(outage_seconds=900)
    fleet.create(image).get().kill().get()
    cluster.settle(node)
    ready, is_out = threading.Barrier(5), threading.Event()

    def act(episode):
        box, kind = episode.box, episode.task
        if kind == "resumes":
            box.pause(durability="repository").get()
        if kind != "starts":
            ready.wait(60)
            assert is_out.wait(60)
        if kind == "pauses":
            box.pause(durability="repository").get()
        if kind in ("pauses", "resumes"):
            box.resume().get()
        return kind != "ends" and box.exec("md5sum /cold", timeout=TIMEOUT).get().stdout[:32]

    def outage():
        ready.wait(120)
        with s3.down():
            is_out.set()
            time.sleep(seconds)

    (thread := threading.Thread(target=outage)).start()
    kinds, limit = ["reads", "pauses", "resumes", "ends", "starts"], max(seconds / 6, 60)
    results = list(fleet.map(act, kinds, source=image, concurrency=4, retries=0, timeout=limit))
    thread.join()
    right = dict.fromkeys(kinds, md5(cold).hexdigest().encode()) | {"ends": False}
    assert {each.task: each.failure or each.value for each in results} == right
