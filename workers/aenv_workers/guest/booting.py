"""What the host does in a guest that has just booted, before anything else runs there."""

from collections.abc import Callable

from aenv_workers.guest.compose import Services
from aenv_workers.guest.drives import FIRST_EXTRA_DRIVE, add_drives, bind, folder_of
from aenv_workers.guest.hosts import load_hosts
from aenv_workers.guest.link import GuestLink, Link
from aenv_workers.guest.protocol import Op
from aenv_workers.guest.readiness import READY_SECONDS
from aenv_workers.guest.roots import RootLink
from aenv_workers.store.formats import Composition, Manifest

_MODULES = "/lib/modules"
_SYSTEM_ROOT = "/dev/.system"  # see envd/boot.c


async def mount_drives(link: GuestLink, state: Manifest) -> None:
    await add_drives(link, partitions := state.partitions[1:])
    if not state.composition:
        await load_hosts(link)
        for drive, each in enumerate(partitions, FIRST_EXTRA_DRIVE):  # outer ones come first
            if each.path:
                await bind(link, drive, each.source, each.path)


async def furnish(
    link: GuestLink, state: Manifest, ready_seconds: float, say: Callable[[str], None]
) -> None:
    """For a template's boot, but not for a build's, whose layers would keep it."""
    if not (composition := state.composition):
        return await _furnish_root(link)
    for drive, _ in enumerate(composition.images, FIRST_EXTRA_DRIVE):
        await _add_dockers_files(RootLink(link), folder_of(drive))
    return await _services(link, state, composition).start(ready_seconds, say)


async def furnish_again(link: GuestLink, state: Manifest) -> None:
    """For a sandbox's. A link that a service has made is never followed from the system's root."""
    if not (composition := state.composition):
        return await _furnish_root(link)
    return await _services(link, state, composition).start_again(READY_SECONDS)


def _services(link: GuestLink, state: Manifest, composition: Composition) -> Services:
    return Services(link, composition, [each for each in state.partitions if each.path], state.nic)


async def _furnish_root(link: GuestLink) -> None:
    await _add_dockers_files(link)
    if not (await link.call(Op.STAT, "root", "/lib")).error:
        await _link_modules(link)


async def _add_dockers_files(link: Link, root: str = "") -> None:
    """Programs tell by the first that they are in a container. A full disk does without them."""
    await link.call(Op.WRITE_FILE, "root", marker := f"{root}/.dockerenv", 0, b"")
    await link.call(Op.CHMOD, "root", marker, 0o755)
    await link.call(Op.MAKE_FOLDERS, "root", f"{root}/etc")
    await link.call(Op.UNLINK, "root", table := f"{root}/etc/mtab")
    await link.call(Op.SYMLINK, "root", table, "/proc/mounts")


async def _link_modules(link: GuestLink) -> None:
    """The kernel loads them by itself. This is for the image's own `modprobe`, if it gets one."""
    release = await link.call(Op.READ_FILE, "root", "/proc/sys/kernel/osrelease", 0)
    name = release.or_raise("does not name its kernel").data(64).decode(errors="replace")
    folder = f"{_MODULES}/{name.strip()}"
    await link.call(Op.MAKE_FOLDERS, "root", _MODULES)
    await link.call(Op.SYMLINK, "root", folder, _SYSTEM_ROOT + folder)
