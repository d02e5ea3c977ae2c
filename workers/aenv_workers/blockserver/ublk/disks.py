"""A node's ublk devices. Each serves one volume for its whole life, so no cache can go stale."""

import errno
import hashlib
import logging
import os
import random
import time
from contextlib import ExitStack, closing, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from aenv_broker.errors import StorageError
from aenv_workers.blockserver.ublk import control, udev
from aenv_workers.blockserver.ublk.custody import Custodian, Custody
from aenv_workers.system import linux

if TYPE_CHECKING:
    from aenv_broker.settings import UblkSettings
    from aenv_workers.blockserver.ublk.queue import Queue
    from aenv_workers.blockserver.volume import Volume

log = logging.getLogger(__name__)

# Picked at random, so that a late command about one device does not meet its successor.
_NUMBERS = range(900_000, 1_000_000)
_NUMBER_TRIES = 16
_ADD_SECONDS = 20
_FLUSH_SECONDS = 50
_REMOVE_SECONDS = 20
_BACK_OFF_SECONDS = 30


def why_unavailable() -> str | None:
    """None if this process can make ublk devices here. Otherwise the reason, with the remedy."""
    if not control.CONTROL.exists():
        return f"there is no {control.CONTROL}: `modprobe ublk_drv`, on Linux 6.5 or later"
    if not linux.is_administrator():
        return "ublk devices need CAP_SYS_ADMIN: run the node as root"
    try:
        if control.features() & control.USER_COPY:
            return udev.why_exposed()
    except OSError as error:
        if error.errno not in (errno.EINVAL, errno.ENODEV, errno.EOPNOTSUPP):
            return (
                f"{control.CONTROL} cannot be used ({error}): allow the device and io_uring, "
                "which the sysctl kernel.io_uring_disabled or a container's policy may forbid"
            )
    return "this kernel's ublk is too old: use Linux 6.5 or later"


def sweep(folder: Path) -> None:
    """Delete the devices that were made for this folder. Its block server must have gone."""
    if not folder.exists():
        return
    for node in folder.glob("ublk[bc]*"):
        control.revoke(node)
    for number in filter(_NUMBERS.__contains__, control.numbers()):
        with suppress(OSError):  # it has just gone, or is not ours to ask about
            if control.mark_of(number) == _mark(folder):
                _delete_or_warn(number)


@dataclass(frozen=True)
class _Device:
    number: int
    queue: "Queue"
    custody: Custody


class UblkDisks:
    """Any thread may use it. Each method blocks under a deadline, and raises `StorageError`."""

    def __init__(self, settings: "UblkSettings", folder: Path) -> None:
        """`folder` is the node's own. Devices are known by it, so sweep it before deleting it."""
        from aenv_workers.blockserver.ublk import server  # it brings numpy, which `sweep` can spare

        self._depth = settings.queue_depth
        self._max_request = server.MAX_REQUEST
        self._folder = folder
        self._devices: dict[Path, _Device] = {}
        self._next_attempt = 0.0
        try:
            udev.keep_off()
            folder.mkdir(mode=0o700, parents=True, exist_ok=True)
            self._mark = _mark(folder)
            with ExitStack() as undo:
                self._server = undo.enter_context(closing(server.Server(folder)))
                self._custodian = undo.enter_context(closing(Custodian(folder)))
                self._undo = undo.pop_all()
        except OSError as error:
            raise StorageError(f"cannot serve ublk devices: {_explain(error)}") from error

    def add(self, volume: "Volume") -> Path:
        """The path of a new block device that only its owner can open."""
        if time.monotonic() < self._next_attempt:
            raise StorageError("cannot make a ublk device: a recent attempt timed out")
        try:
            device = self._make(volume, time.monotonic() + _ADD_SECONDS)
        except OSError as error:
            if isinstance(error, TimeoutError):
                self._next_attempt = time.monotonic() + _BACK_OFF_SECONDS
            raise StorageError(f"cannot make a ublk device: {_explain(error)}") from error
        self._devices[path := control.disk_node(self._folder, device.number)] = device
        return path

    def flush(self, path: Path) -> None:
        """Bring everything that was written to the device into its volume."""
        if not (device := self._devices.get(path)):
            raise StorageError(f"there is no ublk device {path}")
        try:
            deadline = time.monotonic() + _FLUSH_SECONDS
            device.custody.call_reconnecting(deadline, "flush", device.number)
        except OSError as error:
            if not device.queue.loss:
                raise StorageError(f"cannot flush {path}: {_explain(error)}") from error
        if device.queue.loss:
            raise device.queue.loss

    def remove(self, path: Path) -> None:
        """What was not flushed is dropped. After a timeout the device still goes, once it can."""
        if not (device := self._devices.pop(path, None)):
            return
        deadline = time.monotonic() + _REMOVE_SECONDS
        try:
            with closing(device.custody):
                self._server.detach(device.queue, deadline)
                device.custody.call_reconnecting(deadline, "delete", device.number)
        except OSError as error:
            raise StorageError(f"cannot remove {path}: {_explain(error)}") from error

    def close(self) -> None:
        """Remove every device. They also go if the process exits or is killed."""
        with self._undo:
            for path in list(self._devices):
                self._undo.callback(self.remove, path)

    def _make(self, volume: "Volume", deadline: float) -> _Device:
        with ExitStack() as undo:
            custody = undo.enter_context(closing(Custody(self._custodian)))
            number = self._claim_number(custody, deadline)
            queue = self._server.attach(number, self._depth, volume, deadline)
            undo.callback(self._server.detach, queue, deadline)
            custody.call(deadline, "start", number, volume.size, self._max_request, os.getpid())
            undo.pop_all()
        return _Device(number, queue, custody)

    def _claim_number(self, custody: Custody, deadline: float) -> int:
        for number in random.sample(_NUMBERS, min(_NUMBER_TRIES, len(_NUMBERS))):
            try:
                custody.call(deadline, "add", number, self._mark, self._depth, self._max_request)
            except FileExistsError:
                continue
            except PermissionError as error:
                if error.errno != errno.EACCES:
                    raise
                break  # older kernels apply their limit to root too
            return number
        raise OSError(errno.ENOSPC, "the host has run out of them: see ublk_drv's ublks_max")


def _mark(folder: Path) -> int:
    """Tells this folder's devices from all others. In containers, two nodes may share a path."""
    status = folder.stat()
    identity = b"%d %d %s" % (status.st_dev, status.st_ino, bytes(folder.resolve()))
    return int.from_bytes(hashlib.blake2b(identity, digest_size=8).digest())


def _delete_or_warn(number: int) -> None:
    try:
        control.stop(number)
        control.delete(number)
    except OSError as error:
        log.warning("cannot delete ublk device %d: %s", number, _explain(error))


def _explain(error: OSError) -> str:
    return "timed out" if isinstance(error, TimeoutError) else error.strerror or repr(error)
