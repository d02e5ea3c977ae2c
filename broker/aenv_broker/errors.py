"""Every error that aenv raises.

An error is its class and one message, so it crosses Redis and sockets unchanged.
"""

import errno
import logging
import re
from collections.abc import Iterator
from contextlib import contextmanager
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
        """Here a class's code is its name in snake case. One elsewhere sets or inherits its own."""
        if cls.__module__ == __name__ and "code" not in vars(cls):
            cls.code = re.sub(r"\B(?=[A-Z])", "_", cls.__name__).lower()
        AenvError._by_code.setdefault(cls.code, cls)


class InvalidRequest(AenvError, ValueError):
    """An argument is malformed or impossible."""

    blame = "caller"


class ConfigError(InvalidRequest):
    """The configuration file or an `AENV_*` variable is wrong."""

    code = "config"


class UnknownUser(InvalidRequest):
    """The guest has no such account."""


class NotFound(AenvError):
    """No sandbox, snapshot, template, process or file has that name."""

    blame = "caller"


class ImageNotFound(NotFound):
    """The registry, layout or archive has no such image."""


class SnapshotLost(NotFound):
    """The snapshot's node was lost before it had uploaded it."""

    blame: ClassVar[Blame] = "infrastructure"  # type: ignore[assignment]


class ImageDenied(AenvError):
    """The registry refused the node's credentials, or the node may not use that registry."""

    blame = "caller"


class InvalidImage(AenvError):
    """The image is damaged, or is not a Linux container image."""

    blame = "caller"


class WrongArchitecture(InvalidImage):
    """The image has no variant for the node's processor."""


class BuildFailed(AenvError):
    """A Dockerfile's step, or a template's start command or ready check, failed."""

    blame = "caller"


class ServiceFailed(BuildFailed):
    """An entrypoint or a Compose service failed as it started, or never became healthy."""


class MountFailed(InvalidRequest):
    """A drive or a volume cannot be mounted where it was asked for."""


class IllegalState(AenvError):
    """The sandbox's state does not allow the operation."""

    blame = "caller"


class SandboxPaused(IllegalState):
    """The operation needs a running sandbox."""


class SandboxKilled(IllegalState):
    """The sandbox was killed on request, or when its timeout ran out."""


class SandboxReset(IllegalState):
    """A rollback or a reboot did away with the process that the call was waiting for."""


class IncompatibleSnapshot(AenvError):
    """The snapshot needs another size, VMM or CPU, or a newer aenv."""

    blame = "caller"


class FileError(AenvError):
    """A file operation was refused, in the guest or on the caller's own machine."""

    blame = "caller"


class NotAFolder(FileError):
    """A part of the path that must be a folder is something else."""


class GuestError(AenvError):
    """The guest broke envd's protocol, or cannot do what was asked."""

    blame = "guest"


class GuestDiskFull(GuestError):
    """The sandbox's own disk has no room."""


class GuestTooLarge(GuestError):
    """The guest by itself used more memory or disk than its node had, and was ended."""


class PortClosed(GuestError):
    """Nothing in the guest accepts connections on that port, or the server dropped this one."""


class ShellEnded(GuestError):
    """The shell has exited or was killed, so it did not run the command."""


class ServiceExited(GuestError):
    """The Compose service is not running, so nothing can be done in it."""


class GuestUnresponsive(GuestError):
    """The guest is running but has stopped answering."""


class GuestCrashed(GuestError):
    """The guest's kernel panicked, rebooted or powered off."""


class SandboxFailed(AenvError):
    """The sandbox was lost through no fault of the guest or the caller."""


class VmmError(AenvError):
    """The VMM refused a request or did not answer it."""

    retryable = True


class StorageError(AenvError):
    """Stored data is missing, damaged or cannot be written."""

    @property
    def is_of_the_data(self) -> bool:
        """Rather than of the disk or the repository that holds it."""
        return not isinstance(self, DiskFull | RepositoryUnavailable)


class DiskFull(StorageError):
    """The node's disk has no room."""

    retryable = True


class RepositoryUnavailable(StorageError):
    """S3 cannot be reached, or is failing."""

    retryable = True


class RepositoryRefused(RepositoryUnavailable):
    """S3 refuses the node, and will until someone acts. The message says how to mend it."""

    retryable = False


class RegistryUnavailable(AenvError):
    """An image registry cannot be reached, or keeps refusing for now."""

    retryable = True


class RegistryRateLimited(RegistryUnavailable):
    """An image registry has had too many requests from the node."""


class NoCapacity(AenvError):
    """No node has room for more microVMs."""

    retryable = True


class NoNetwork(AenvError):
    """The work needs a network, and its node is meant to give it one but cannot."""

    retryable = True


class TunnelUnavailable(AenvError):
    """A tunnel's target cannot be reached, or the process that relays the tunnel has gone."""

    retryable = True


class BrokerUnavailable(AenvError):
    """Redis cannot be reached, or refuses the request."""

    retryable = True


class NodeUnavailable(AenvError):
    """The node is down, or restarted while it held the operation."""

    retryable = True


class NoCompatibleNode(NodeUnavailable, IncompatibleSnapshot):
    """Nodes are up, but none that runs the VMM and CPU that the snapshot was made by."""

    blame: ClassVar[Blame] = "infrastructure"  # type: ignore[assignment]


class SandboxMoved(NodeUnavailable):
    """Another node has taken the sandbox over, so this one did nothing."""


class DeadlineExceeded(AenvError, TimeoutError):
    """The operation ran out of time."""

    retryable = True


class WaitTimeout(DeadlineExceeded):
    """The time that the caller chose for its own wait has passed."""

    retryable = False
    blame = "caller"


class JobEnded(AenvError):
    """The job was closed or cancelled, or its lease ran out."""


class Revoked(AenvError):
    """The caller withdrew the operation before it began."""

    blame = "caller"


class SetupError(AenvError):
    """The host lacks something that a node needs. The message says how to mend it."""


class FleetConflict(SetupError):
    """A node's Redis and its repository are not those of one fleet, so it does not run."""


class RepositoryInUse(FleetConflict):
    """Another fleet is using the repository, or has taken it over."""


class WrongRepository(FleetConflict):
    """The fleet that has this Redis has another repository."""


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


@contextmanager
def os_errors_as(kind: type[AenvError], problem: str) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise kind(f"{problem}: {error}") from error


@contextmanager
def local_file_errors(problem: str) -> Iterator[None]:
    """For work on the caller's own files."""
    try:
        yield
    except AenvError:
        raise
    except FileNotFoundError as error:
        raise NotFound(f"{error.filename or problem}: {error.strerror}") from error
    except (OSError, ValueError) as error:
        raise FileError(f"{problem}: {error}") from error
