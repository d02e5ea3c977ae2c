"""A sandbox's usage tells the time that the host took from the time that its guest wasted."""

import os
import time

import celery.exceptions
import pytest

from aenv_broker.shards import Share
from aenv_client import errors
from aenv_workers.machine.delays import starved_seconds
from aenv_workers.system.procfs import ThreadTimes
from tests.rigs.embedded import frozen
from tests.rigs.guest import sh
from tests.rigs.oci import busybox_image, file, layer
from tests.rigs.waiting import eventually


def delay_of(box):
    return box.usage().get(timeout=60).delayed_seconds


def await_delay(box, seconds):
    goal = delay_of(box) + seconds
    eventually(lambda: delay_of(box) > goal, interval=0.25)


@pytest.mark.long
def test_only_the_hosts_stalls_are_counted(cluster, fleet, registry, s3):
    image = busybox_image(layer(file("cold", os.urandom(2 << 20))))
    converter, reference = cluster.add_node(), registry.push("cold:1", image)
    fleet.pull(reference).get()
    converter.destroy()
    converter.await_lapse()
    node = cluster.add_node(lease_seconds=60, workers=2)
    reader = sleeper = fleet.create(reference).get()
    worker_of = Share(workers=2).worker_of
    while worker_of(sleeper.id) == worker_of(reader.id):  # each worker must get its own delays
        if sleeper is not reader:
            sleeper.kill().get()
        sleeper = fleet.create(reference).get()
    cluster.settle(node)
    for box in (reader, sleeper):
        sh(box, "md5sum /bin/busybox; sleep 1")

    sleeping = sleeper.exec("sleep 999")
    with s3.frozen():
        reading, before, began = reader.exec("md5sum /cold"), delay_of(sleeper), time.monotonic()
        await_delay(reader, 5)
        assert time.monotonic() - began < 2 * delay_of(reader)
        assert delay_of(sleeper) - before < (time.monotonic() - began) / 2
    assert reading.get().exit_code == 0

    with pytest.raises(errors.WaitTimeout) as wait:
        sleeping.get(timeout=0.1)
    assert (wait.value.blame, wait.value.retryable) == ("caller", False)
    for kind in (errors.DeadlineExceeded, TimeoutError, celery.exceptions.TimeoutError):
        assert isinstance(wait.value, kind)

    with frozen(node.pid_of("blocks")):
        await_delay(sleeper, 3)
    before = delay_of(sleeper)
    with frozen(node.pid_of("celery")):
        time.sleep(3)
    assert delay_of(sleeper) - before >= 3


def test_threads_that_wait_for_each_other_are_not_starved():
    assert starved_seconds([ThreadTimes(ran=5, waited=5)] * 4, cpus=2) == 0
    assert starved_seconds([ThreadTimes(ran=2, waited=8)] * 4, cpus=2) == 6


def test_a_quota_is_not_starvation():
    assert starved_seconds([ThreadTimes(ran=5, waited=5)], cpus=0.5) == 0
    assert starved_seconds([ThreadTimes(ran=5, waited=5)], cpus=1) == 5
