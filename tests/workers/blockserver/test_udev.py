"""The rule that keeps udev off guests' disks. The host's folders are stand-ins."""

import re
from fnmatch import fnmatch

import pytest

from aenv_workers.blockserver.ublk import control, disks, udev
from tests.rigs.paths import CHECKOUT

SHIPPED = CHECKOUT / "deploy/udev" / udev.RULE_FILE


@pytest.fixture(autouse=True)
def folders(tmp_path, monkeypatch):
    monkeypatch.setattr(udev, "_RUNTIME", tmp_path / "run")
    monkeypatch.setattr(udev, "_LASTING", tmp_path / "etc")
    monkeypatch.setattr(udev, "_RELOAD_SECONDS", 0)
    monkeypatch.setattr(udev, "_is_in_container", lambda: True)


def test_the_rule_covers_our_devices_and_not_those_of_others(tmp_path):
    pattern = re.search(r'KERNEL=="(.*?)"', udev.RULE)[1]
    numbers = 0, 9, disks._NUMBERS[0] - 1, disks._NUMBERS[0], disks._NUMBERS[-1]
    covered = [n for n in numbers if fnmatch(control.disk_node(tmp_path, n).name, pattern)]
    assert covered == [disks._NUMBERS[0], disks._NUMBERS[-1]]


def test_a_running_udev_is_given_the_rule_that_we_ship(tmp_path):
    (tmp_path / "run").mkdir()
    assert udev.why_exposed() is None
    udev.keep_off()
    assert (tmp_path / "run/rules.d" / udev.RULE_FILE).read_text() == SHIPPED.read_text()


def test_a_container_that_cannot_reach_udev_needs_the_rule_installed(tmp_path):
    assert f"deploy/udev/{udev.RULE_FILE}" in udev.why_exposed()
    (tmp_path / "etc/rules.d").mkdir(parents=True)
    (tmp_path / "etc/rules.d" / udev.RULE_FILE).symlink_to(SHIPPED)
    assert udev.why_exposed() is None


def test_a_host_without_udev_is_left_alone(tmp_path, monkeypatch):
    monkeypatch.setattr(udev, "_is_in_container", lambda: False)
    assert udev.why_exposed() is None
    udev.keep_off()
    assert list(tmp_path.iterdir()) == []
