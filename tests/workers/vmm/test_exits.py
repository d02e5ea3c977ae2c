"""Whose doing it was that a VMM exited."""

import pytest

from aenv_workers.keeper.calls import Exit
from aenv_workers.vmm.process import exit_cause

TRIPLE_FAULT = "[vm:fc_vcpu 0] Unexpected exit reason on vcpu run: Shutdown\n"


@pytest.mark.parametrize(
    ("status", "console", "blame"),
    [
        (1, TRIPLE_FAULT, "guest"),
        (1, "[vm:fc_vcpu 0] Failure during vcpu run: Bad address\n", "infrastructure"),
        (-9, TRIPLE_FAULT, "infrastructure"),
    ],
)
def test_newer_firecrackers_take_a_triple_fault_for_an_error(status, console, blame):
    assert exit_cause(Exit(status=status, console=console, log="", reason=None)).blame == blame


@pytest.mark.parametrize(
    ("status", "blame"), [(-6, "guest"), (-11, "guest"), (-9, "infrastructure")]
)
def test_a_corrupt_queue_is_the_guests_doing(status, blame):
    console = "The number of available virtio descriptors 65535 is greater than queue size: 256!"
    assert exit_cause(Exit(status=status, console=console, log="", reason=None)).blame == blame
