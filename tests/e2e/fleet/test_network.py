"""Guests' networks. tests/workers/network holds QEMU to the same check, and tests each rule."""

import pytest

from tests.rigs.network_checks import check_forks_and_policy
from tests.rigs.networked import networked_node


@pytest.mark.only("firecracker")
@pytest.mark.long_in_lab
def test_forks_fetch_at_once_and_keep_to_their_policy(target, tmp_path):
    if target.in_lab:
        check_forks_and_policy(target)
    else:
        with networked_node(target.vmm, tmp_path) as networked:
            check_forks_and_policy(networked)
