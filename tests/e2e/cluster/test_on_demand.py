"""Images that are larger than what a node fetches, stores or caches of them."""

import hashlib
import os

import numpy as np
import pytest

from aenv_client import errors
from tests.rigs.guest import sh, sh_each
from tests.rigs.oci import busybox_image, file, layer
from tests.rigs.registry import proxy_to
from tests.rigs.s3 import metering
from tests.rigs.waiting import eventually

MIB = 1 << 20
RACING_IMAGES = int(os.environ.get("RACING_IMAGES", 2))
"""Each has ten callers."""


def noise(seed, size):
    return np.random.default_rng(seed).bytes(size)


def md5(content):
    return hashlib.md5(content).hexdigest()


@pytest.mark.long
def test_a_cold_node_fetches_a_twentieth_of_a_large_image_at_most(cluster, fleet, registry, s3):
    files = [[file(f"data/{n}-{m}", noise(8 * n + m, 8 * MIB)) for m in range(8)] for n in range(8)]
    layers = (layer(*each, compression="") for each in files)
    reference = registry.push("large:1", busybox_image(*layers))
    first = cluster.add_node()
    fleet.pull(reference).get()
    first.destroy()
    first.await_lapse()
    assert cluster.stored_bytes() > 512 * MIB

    for _ in ("boots it", "restores that boot"):
        with metering(s3) as meter:
            node = cluster.add_node(endpoint=meter.endpoint)
            box = fleet.create(reference, node=node.id).get()
            assert sh(box, "head -c 1000000 /data/5-3 | md5sum") == f"{md5(noise(43, 1000000))}  -"
            assert meter.downloaded < 0.05 * 512 * MIB
            cluster.settle(node)
            eventually(lambda: len(list(cluster.bucket.list("working-sets"))) == 2)
            node.destroy()


@pytest.mark.long
def test_images_share_their_base_and_a_small_cache_serves_them_all(cluster, fleet, registry):
    shared, own = noise(100, 60 * MIB), [noise(n, 10 * MIB) for n in range(10)]
    base = busybox_image(layer(file("shared", shared), compression=""))
    cap = (len(shared) + 3 * len(own[0])) // 3
    node = cluster.add_node(cache_size_gb=cap / (1 << 30))
    fleet.pull(registry.push("family:base", base)).get()
    stored_for_base = cluster.stored_bytes()
    references = [
        registry.push(f"family:{n}", base.with_layers(layer(file("own", content), compression="")))
        for n, content in enumerate(own)
    ]
    for pulling in list(map(fleet.pull, references)):
        pulling.get()
    added = cluster.stored_bytes() - stored_for_base
    assert 100 * MIB < added < 110 * MIB

    boxes = [creating.get() for creating in list(map(fleet.create, references[:3]))]
    runs, most = [box.exec("md5sum /shared /own") for box in boxes], 0
    while not all(run.ready() for run in runs):
        most = max(most, node.cached_bytes("disk"))
    assert cap / 2 < most <= cap
    assert [run.get().stdout.decode().split()[::2] for run in runs] == [
        [md5(shared), md5(content)] for content in own[:3]
    ]


@pytest.mark.long
def test_racing_creates_on_two_nodes_fetch_each_blob_once(cluster, fleet, registry):
    """Through a registry that sometimes answers 429."""
    images = [busybox_image(layer(file("which", str(n)))) for n in range(RACING_IMAGES)]
    nodes = cluster.add_node(), cluster.add_node()
    with proxy_to(registry) as proxy:
        proxy.inject(429, path="/v2/race", every=4)
        for n, image in enumerate(images):
            registry.push(f"race:{n}", image)
        wanted = [n for n in range(len(images)) for _ in range(10)]
        creations = [fleet.create(f"{proxy.host}/race:{n}", memory_mb=128) for n in wanted]
        boxes = [creation.get() for creation in creations]
    assert {box.info.node for box in boxes} == {node.id for node in nodes}
    assert sh_each(boxes, "cat /which") == list(map(str, wanted))
    assert proxy.injected
    assert proxy.blob_fetches == {digest: 1 for image in images for digest in image.blobs}


@pytest.mark.long
def test_trouble_in_s3_is_waited_out_or_named_and_never_reaches_the_guest(
    cluster, fleet, registry, s3
):
    contents = {name: noise(n, 2 * MIB) for n, name in enumerate(("early", "late", "spoilt"))}
    image = busybox_image(*(layer(file(name, content)) for name, content in contents.items()))
    converter, reference = cluster.add_node(), registry.push("fragile:1", image)
    fleet.pull(reference).get()
    converter.destroy()
    converter.await_lapse()
    node = cluster.add_node(outage_seconds=20)
    patient, starved, killed, poisoned = (fleet.create(reference).get() for _ in range(4))
    cluster.settle(node)
    sh(patient, "md5sum /bin/busybox")

    with s3.down():
        reading = patient.exec("md5sum /early")
        snapshot = poisoned.snapshot().get()
        uploading = snapshot.uploaded()
        assert sh(poisoned, "echo unaffected") == "unaffected"
        assert not (reading.ready() or uploading.ready())
    assert reading.get().stdout.split()[0].decode() == md5(contents["early"])
    assert uploading.get().durability == "repository"

    with s3.down():
        doomed, interrupted = (box.exec("md5sum /late") for box in (starved, killed))
        sh(poisoned, "sleep 1")
        assert killed.kill().get().state == "killed"
        with pytest.raises(errors.SandboxKilled):
            interrupted.get()
        for attempt in (doomed, fleet.create(reference), fleet.store.verify()):
            with pytest.raises(errors.RepositoryUnavailable, match="S3 is unavailable") as failure:
                attempt.get()
            assert (failure.value.retryable, failure.value.blame) == (True, "infrastructure")
    assert fleet.store.verify().get().clean

    marker = contents["spoilt"][MIB : MIB + 32]
    (pack,) = (p.key for p in cluster.bucket.list("packs") if marker in cluster.bucket.get(p.key))
    cluster.bucket.put(pack, cluster.bucket.get(pack).replace(marker, bytes(32)))
    with pytest.raises(errors.StorageError, match=f"{pack} is corrupt"):
        poisoned.exec("md5sum /spoilt").get()
    assert sh(patient, "md5sum /late").split()[0] == md5(contents["late"])
    assert f"template {reference}" in [each.item for each in fleet.store.verify().get().damage]
