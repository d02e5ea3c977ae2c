"""A VMM cannot use its own folder to steer the worker to the node's files or sockets."""

import os
import socket

import pytest

from aenv_broker.errors import VmmError
from aenv_workers.vmm import untrusted
from aenv_workers.vmm.untrusted import require_given_up


def test_a_link_to_another_socket_is_not_followed(tmp_path):
    with socket.socket(socket.AF_UNIX) as listener:
        listener.bind(str(real := tmp_path / "s"))
        listener.listen()
        untrusted.connect_now(real).close()
        (link := tmp_path / "agent.sock").symlink_to(real)
        with pytest.raises(VmmError, match="wrong kind"):
            untrusted.connect_now(link)


def test_device_state_must_be_a_plain_file_of_modest_size(tmp_path):
    (plain := tmp_path / "plain").write_bytes(b"state")
    assert untrusted.read_device_state(plain) == b"state"
    (link := tmp_path / "link").symlink_to(plain)
    os.mkfifo(pipe := tmp_path / "pipe")
    for path in (link, pipe, tmp_path):
        with pytest.raises(VmmError, match="wrong kind"):
            untrusted.read_device_state(path)
    os.truncate(plain, 1 << 30)
    with pytest.raises(VmmError, match="larger than"):
        untrusted.read_device_state(plain)


def test_a_file_that_a_vmm_could_still_change_is_refused(tmp_path):
    with (file := tmp_path / "changes").open("wb"), pytest.raises(VmmError, match="still has"):
        require_given_up(file)
    (other := tmp_path / "other").hardlink_to(file)
    with pytest.raises(VmmError, match="another name"):
        require_given_up(file)
    other.unlink()
    require_given_up(file)
