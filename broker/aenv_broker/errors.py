"""Every error that aenv raises.

An error is its class and one message, so it crosses Redis and sockets unchanged.
"""

import errno
import logging
from typing import ClassVar, Literal

from aenv_broker.text import printable

log = logging.getLogger(__name__)

Blame = Literal["caller", "guest", "infrastructure"]


class AenvError(Exception):
    """The base of all errors. A trainer should score an episode only if `blame` is `guest`."""

    code: ClassVar[str] = "internal"
    retryable: ClassVar[bool] = False
    blame: ClassVar[Blame] = "infrastructure"

    _by_code: ClassVar[dict[str, type["AenvError"]]] = {}

    def __init__(self, *args: object) -> None:
        """Messages quote guests and users, and are printed by programs that do not expect that."""
        super().__init__(*(printable(arg) if isinstance(arg, str) else arg for arg in args))

    def __init_subclass__(cls) -> None:
        AenvError._by_code.setdefault(cls.code, cls)


class InvalidRequest(AenvError, ValueError):
    """An argument is malformed or impossible."""

    code = "invalid_request"
    blame = "caller"


class ConfigError(InvalidRequest):
    """The configuration file or an `AENV_*` variable is wrong."""

    code = "config"


class UnknownUser(InvalidRequest):
    """The guest has no such account."""

    code = "unknown_user"


class NotFound(AenvError):
    """No sandbox, snapshot, template, process or file has that name."""

    code = "not_found"
    blame = "caller"


class ImageNotFound(NotFound):
    """The registry, layout or archive has no such image."""

    code = "image_not_found"


class SnapshotLost(NotFound):
    """The snapshot's node was lost before it had uploaded it."""

    code = "snapshot_lost"
    blame: ClassVar[Blame] = "infrastructure"  # type: ignore[assignment]


class ImageDenied(AenvError):
    """The registry refused the node's credentials, or the node may not use that registry."""

    code = "image_denied"
    blame = "caller"


class InvalidImage(AenvError):
    """The image is damaged, or is not a Linux container image."""

    code = "invalid_image"
    blame = "caller"


class WrongArchitecture(InvalidImage):
    """The image has no variant for the node's processor."""

    code = "wrong_architecture"


class BuildFailed(AenvError):
    """A Dockerfile's step, or a template's start command or ready check, failed."""

    code = "build_failed"
    blame = "caller"


class IllegalState(AenvError):
    """The sandbox's state does not allow the operation."""

    code = "illegal_state"
    blame = "caller"


class SandboxPaused(IllegalState):
    """The operation needs a running sandbox."""

    code = "sandbox_paused"


class SandboxKilled(IllegalState):
    """The sandbox was killed on request, or when its timeout ran out."""

    code = "sandbox_killed"


class SandboxReset(IllegalState):
    """A rollback or a reboot did away with the process that the call was waiting for."""

    code = "sandbox_reset"


class IncompatibleSnapshot(AenvError):
    """The snapshot needs another size, VMM or CPU, or a newer aenv."""

    code = "incompatible_snapshot"
    blame = "caller"


class FileError(AenvError):
    """A file operation was refused, in the guest or on the caller's own machine."""

    code = "file_error"
    blame = "caller"


class NotAFolder(FileError):
    """A part of the path that must be a folder is something else."""

    code = "not_a_folder"


class GuestError(AenvError):
    """The guest broke envd's protocol, or cannot do what was asked."""

    code = "guest_error"
    blame = "guest"


class GuestDiskFull(GuestError):
    """The sandbox's own disk has no room."""

    code = "guest_disk_full"


class PortClosed(GuestError):
    """Nothing in the guest accepts connections on that port, or the server dropped this one."""

    code = "port_closed"


class GuestUnresponsive(GuestError):
    """The guest is running but has stopped answering."""

    code = "guest_unresponsive"


class GuestCrashed(GuestError):
    """The guest's kernel panicked, rebooted or powered off."""

    code = "guest_crashed"


class SandboxFailed(AenvError):
    """The sandbox was lost through no fault of the guest or the caller."""

    code = "sandbox_failed"


class VmmError(AenvError):
    """The VMM refused a request or did not answer it."""

    code = "vmm_error"
    retryable = True


class StorageError(AenvError):
    """Stored data is missing, damaged or cannot be written."""

    code = "storage_error"


class DiskFull(StorageError):
    """The node's disk has no room."""

    code = "disk_full"
    retryable = True


class RepositoryUnavailable(StorageError):
    """S3 cannot be reached, or refuses the node."""

    code = "repository_unavailable"
    retryable = True


class RegistryUnavailable(AenvError):
    """An image registry cannot be reached, or keeps refusing for now."""

    code = "registry_unavailable"
    retryable = True


class NoCapacity(AenvError):
    """No node has room for more microVMs."""

    code = "no_capacity"
    retryable = True


class NoNetwork(AenvError):
    """The work needs a network, and its node is meant to give it one but cannot."""

    code = "no_network"
    retryable = True


class BrokerUnavailable(AenvError):
    """Redis cannot be reached, or refuses the request."""

    code = "broker_unavailable"
    retryable = True


class NodeUnavailable(AenvError):
    """The node is down, or restarted while it held the operation."""

    code = "node_unavailable"
    retryable = True


class NoCompatibleNode(NodeUnavailable, IncompatibleSnapshot):
    """Nodes are up, but none that runs the VMM and CPU that the snapshot was made by."""

    code = "no_compatible_node"
    blame: ClassVar[Blame] = "infrastructure"  # type: ignore[assignment]


class SandboxMoved(NodeUnavailable):
    """Another node has taken the sandbox over, so this one did nothing."""

    code = "sandbox_moved"


class DeadlineExceeded(AenvError, TimeoutError):
    """The operation ran out of time."""

    code = "deadline_exceeded"
    retryable = True


class WaitTimeout(DeadlineExceeded):
    """The time that the caller chose for its own wait has passed."""

    code = "wait_timeout"
    retryable = False
    blame = "caller"


class JobEnded(AenvError):
    """The job was closed or cancelled, or its lease ran out."""

    code = "job_ended"


class Revoked(AenvError):
    """The caller withdrew the operation before it began."""

    code = "revoked"
    blame = "caller"


class SetupError(AenvError):
    """The host lacks something that a node needs. The message says how to mend it."""

    code = "setup_error"


class FleetConflict(SetupError):
    """A node's Redis and its repository are not those of one fleet, so it does not run."""

    code = "fleet_conflict"


class RepositoryInUse(FleetConflict):
    """Another fleet is using the repository, or has taken it over."""

    code = "repository_in_use"


class WrongRepository(FleetConflict):
    """The fleet that has this Redis has another repository."""

    code = "wrong_repository"


def error_from_code(code: str, message: str) -> AenvError:
    """Rebuild an error that another process sent. An unknown code gives the base class."""
    return AenvError._by_code.get(code, AenvError)(message)


def as_aenv_error(error: BaseException) -> AenvError:
    """Give anything that went wrong the type that its caller should see, and log a surprise."""
    if isinstance(error, AenvError):
        return error
    if isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT):
        return DiskFull(f"the node's disk is full: {error}")
    log.error("an unexpected error: %s", type(error).__name__, exc_info=error)
    typed = AenvError(f"{type(error).__name__}: {error}")
    typed.__cause__ = error
    return typed
