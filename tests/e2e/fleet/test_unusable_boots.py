"""A template's boot is only a cache, so nobody sees it fail."""

import base64

import pytest

from aenv_workers.store.formats import Manifest

MEMORY_MB = 208  # of no other test, whose boots stay as they are


def with_damaged_devices(boot):
    return boot.model_copy(update={"device_state": boot.device_state[:100] + bytes(1000)}).encode()


def with_the_wrong_memory(boot):
    """Its devices may load, but its guest cannot run."""
    return boot.model_copy(update={"memory": boot.disk[-1:]}).encode()


def with_a_lost_layer(boot):
    return boot.model_copy(update={"memory": ("layer-lost",)}).encode()


def cut_short(boot):
    return boot.encode()[:-1]


def stored_boot(target):
    target.settle()
    lines = target.sh(
        'for f in "$NODE"/../../repository/snapshots/template-*; do base64 -w0 "$f"; echo; done'
    )
    boots = (Manifest.decode(base64.b64decode(line), "a boot") for line in lines.split())
    (boot,) = (each for each in boots if each.resources.memory_mb == MEMORY_MB)
    return boot


@pytest.mark.parametrize(
    "spoil",
    [
        with_damaged_devices,
        *(
            pytest.param(each, marks=pytest.mark.long)
            for each in (with_the_wrong_memory, with_a_lost_layer, cut_short)
        ),
    ],
)
@pytest.mark.long_in_lab
def test_a_boot_that_will_not_run_is_replaced_unseen(target, fleet, spoil):
    fleet.create(memory_mb=MEMORY_MB).get()
    boot = stored_boot(target)
    fleet.store.gc().get()  # the workers forget their boots
    foreign = boot.model_copy(update={"created_at": boot.created_at.replace(year=2020)})
    content = base64.b64encode(spoil(foreign)).decode()
    target.sh(f'echo {content} | base64 -d > "$NODE"/../../repository/snapshots/{boot.id}')

    for creating in [fleet.create(memory_mb=MEMORY_MB, env={"A": "1"}) for _ in range(2)]:
        assert creating.get().exec("echo $A").get().stdout == b"1\n"
    assert stored_boot(target).created_at > boot.created_at
