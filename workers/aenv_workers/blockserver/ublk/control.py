"""Making and deleting devices through /dev/ublk-control (see linux/ublk_cmd.h), and their files.

The device files lie in the node's own folder. Those in /dev would not do: a container does not see
them appear, and udev resets their owners.
"""

import errno
import os
import stat
import struct
import time
from collections.abc import Callable
from contextlib import closing, suppress
from pathlib import Path

from aenv_workers.blockserver.ublk.ring import Ring, address_of

CONTROL = Path("/dev/ublk-control")
SECTOR = 512
USER_COPY = 1 << 7
"""The feature that lets data be copied on request, so that no device needs buffers of its own."""

_CHANNELS = Path("/sys/class/ublk-char")
_DISKS = Path("/sys/block")
_SECONDS = 60
_GLANCE_SECONDS = 0.05

_COMMAND = struct.Struct("<IHHQQ8x")  # device, queue, buffer's length and address, argument
_INFO = struct.Struct("<HH4xII8xQQ24x")  # queues, depth, largest request, device, features, mark
_PARAMETERS = struct.Struct("<II4xBBBBI4xQ8x")  # length, kinds, four block shifts, two sizes
_NO_DEVICE, _NO_QUEUE = 0xFFFF_FFFF, 0xFFFF
_IOCTL_ENCODE = 1 << 6
_BASIC_PARAMETERS = 1 << 0

# The kernel may yet write to the buffer of a command that was given up on.
_abandoned_buffers: list[bytearray] = []


def opcode(number: int, size: int, *, changes: bool = True) -> int:
    """As _IOWR and _IOR encode it."""
    return (3 if changes else 2) << 30 | size << 16 | ord("u") << 8 | number


_GET_INFO, _GET_FEATURES = (opcode(n, _COMMAND.size, changes=False) for n in (0x02, 0x13))
_ADD, _DELETE, _START, _STOP, _SET_PARAMETERS = (opcode(n, _COMMAND.size) for n in range(4, 9))


def features() -> int:
    _run(_GET_FEATURES, _NO_DEVICE, answer := bytearray(8))
    return int.from_bytes(answer, "little")


def numbers() -> list[int]:
    """Of all the devices on this host."""
    return [int(path.name.removeprefix("ublkc")) for path in _CHANNELS.glob("ublkc*")]


def add(number: int, mark: int, depth: int, max_request: int) -> None:
    """The kernel keeps `mark` with the device. A number that is taken raises `FileExistsError`."""
    info = _INFO.pack(1, depth, max_request, number, USER_COPY | _IOCTL_ENCODE, mark)
    _run(_ADD, number, bytearray(info))


def mark_of(number: int) -> int:
    _run(_GET_INFO, number, info := bytearray(_INFO.size))
    return int(_INFO.unpack(info)[-1])


def start(number: int, size: int, max_request: int, server: int) -> None:
    """Make the disk appear. The process `server` must already be fetching its requests."""
    shifts = 9, 12, 12, 12  # it takes single sectors, as guests send them, but prefers 4 KiB
    parameters = _PARAMETERS.pack(
        _PARAMETERS.size, _BASIC_PARAMETERS, *shifts, max_request // SECTOR, size // SECTOR
    )
    _run(_SET_PARAMETERS, number, bytearray(parameters))
    _run(_START, number, argument=server)


def stop(number: int) -> None:
    """Make the disk go, once its dirty pages and its requests have been dealt with.

    Deleting would do this too, but under a lock that holds up every new device on the host.
    """
    _run_if_there(_STOP, number, lambda: False)


def delete(number: int) -> None:
    """The command ends only when nobody has the device open, but it has done its work before."""
    _run_if_there(_DELETE, number, lambda: not (_CHANNELS / f"ublkc{number}").exists())


def disk_node(folder: Path, number: int) -> Path:
    return folder / f"ublkb{number}"


def make_disk_node(folder: Path, number: int) -> None:
    _make_node(disk_node(folder, number), stat.S_IFBLK, _DISKS)


def open_channel(folder: Path, number: int) -> int:
    """The character device through which a device is served."""
    if os.statvfs(folder).f_flag & os.ST_NODEV:
        raise OSError(errno.EPERM, f"{folder} is on a filesystem that is mounted with nodev")
    node = folder / f"ublkc{number}"
    _make_node(node, stat.S_IFCHR, _CHANNELS)
    try:
        return os.open(node, os.O_RDWR | os.O_CLOEXEC)
    finally:
        node.unlink()


def revoke(node: Path) -> None:
    """A jail's bind mount outlives the name, and the kernel gives the device id to another disk."""
    with suppress(FileNotFoundError):
        os.chown(node, os.geteuid(), os.getegid())
        node.chmod(0)
        node.unlink()


def _run_if_there(command: int, number: int, done: Callable[[], bool]) -> None:
    try:
        _run(command, number, done=done)
    except OSError as error:
        if error.errno != errno.ENODEV:
            raise


def _run(
    command: int,
    number: int,
    buffer: bytearray | None = None,
    argument: int = 0,
    done: Callable[[], bool] = lambda: False,
) -> None:
    """With a ring of its own, so that a command that hangs affects no other."""
    deadline = time.monotonic() + _SECONDS
    length, address = (len(buffer), address_of(buffer)) if buffer else (0, 0)
    with CONTROL.open("r+b", buffering=0) as control, closing(Ring(1)) as ring:
        payload = _COMMAND.pack(number, _NO_QUEUE, length, address, argument)
        ring.queue(0, control.fileno(), command, payload)
        while time.monotonic() < deadline:
            ring.submit_and_wait(_GLANCE_SECONDS)
            if completion := ring.completion():
                if (result := completion[1]) < 0:
                    raise OSError(-result, os.strerror(-result))
                return
            if done():
                return
    if buffer:
        _abandoned_buffers.append(buffer)
    raise TimeoutError(errno.ETIMEDOUT, f"the kernel did not answer in {_SECONDS} s")


def _make_node(node: Path, kind: int, listing: Path) -> None:
    """For the device that has the same name in that folder of /sys."""
    major, minor = (listing / node.name / "dev").read_text().split(":")
    os.mknod(node, kind | 0o600, os.makedev(int(major), int(minor)))
