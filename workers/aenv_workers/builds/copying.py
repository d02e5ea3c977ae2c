"""Copying files out of one guest and into another, with nothing but envd in either."""

import asyncio
import posixpath
import re
import stat
import time
from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

from aenv_broker.errors import GuestError, InvalidRequest
from aenv_workers.builds.pipelines import finish_in_thread, in_thread, pipeline
from aenv_workers.builds.sources import Finder, Member, Source, Spool
from aenv_workers.builds.steps import Copy
from aenv_workers.guest.accounts import find_ids
from aenv_workers.guest.disk import HARD_LINK, GuestDisk, Inode
from aenv_workers.guest.link import GuestLink
from aenv_workers.guest.protocol import MAX_DATA_BYTES

# For --chmod.
_MAX_CHMOD_CHARACTERS = 64
_OCTAL = re.compile(r"0*[0-7]{1,4}")
_CLAUSE = re.compile(r"([ugoa]*)((?:[-+=](?:[ugo]|[rwxXst]*))+)")
_WHO = {"u": 0o4700, "g": 0o2070, "o": 0o1007, "a": 0o7777}
_RIGHTS = {"r": 0o444, "w": 0o222, "x": 0o111, "s": 0o6000, "t": 0o1000}
_SHIFTS = {"u": 6, "g": 3, "o": 0}

_Owner = tuple[int, int]


class _Piece(NamedTuple):
    path: str
    inode: Inode
    offset: int = 0
    data: bytes = b""
    keep: bool = False


async def copy_out(link: GuestLink, step: Copy, spool: Spool) -> list[Source]:
    disk = GuestDisk(link)
    sources = await Finder(disk, step.origin, ["/lost+found"]).select(step.patterns, spool)
    wanted: dict[str, Member] = {}

    def survey() -> Iterator[None]:
        for source in sources:
            for member in _with_hard_links(source.members):
                if member.inode.size and wanted.setdefault(member.origin, member) is member:
                    spool.reserve(member.inode.size)
                yield

    async def receive(place: tuple[Member, int], data: bytes) -> None:
        member, offset = place
        if len(data) != min(MAX_DATA_BYTES, member.inode.size - offset):
            raise GuestError(f"{member.origin!r} in {step.origin} is not the size that it claims")
        await asyncio.to_thread(spool.append, member.origin, data)

    await finish_in_thread(survey())
    places = ((m, at) for m in wanted.values() for at in range(0, m.inode.size, MAX_DATA_BYTES))
    await pipeline(places, lambda place: disk.read(place[0].origin, place[1]), receive)
    return sources


async def copy_in(link: GuestLink, step: Copy, sources: list[Source]) -> None:
    disk = GuestDisk(link)
    owner = await _find_owner(link, step.owner) if step.owner else None
    destination, there = await Finder(disk, "the image").follow(step.destination)
    into_folder = step.into_folder or bool(there and there.is_folder)
    if not into_folder and len(sources) > 1 and not all(source.is_folder for source in sources):
        raise InvalidRequest("several files are copied, so the destination must end with a /")
    into_folder = into_folder or any(source.is_folder for source in sources)

    def pieces() -> Iterator[_Piece]:
        known: set[str] = set()
        folders: dict[str, Inode] = {}
        if into_folder:
            yield from _missing_folders(destination, owner, known)
        for source in sources:
            for member in source.members:
                path = posixpath.join(destination, member.path) if into_folder else destination
                inode = _as_copied(member.inode, destination, owner, step.mode)
                yield from _missing_folders(posixpath.dirname(path), owner, known)
                for offset, data in source.contents.chunks(member):
                    yield _Piece(path, inode, offset, data)
                if inode.is_folder:
                    known.add(path)
                    folders[path] = inode
                else:
                    folders.pop(path, None)
        for path, inode in folders.items():  # again, because filling them changed their times
            yield _Piece(path, inode)

    await _place(disk, pieces())


async def make_folder(link: GuestLink, path: str, user: str) -> None:
    """With its parents. Those that are new belong to `user`."""
    disk = GuestDisk(link)
    path, there = await Finder(disk, "the image").follow(path)
    if not (there and there.is_folder):
        await _place(disk, _missing_folders(path, await _find_owner(link, user), set()))


def changed_mode(mode: int, change: str) -> int:
    """Apply a `--chmod`, in octal or in chmod's letters. The file's type stays."""
    if _OCTAL.fullmatch(change):
        return stat.S_IFMT(mode) | int(change, 8)
    for text in change.split(","):
        if len(change) > _MAX_CHMOD_CHARACTERS or not (clause := _CLAUSE.fullmatch(text)):
            raise InvalidRequest(f"--chmod={change} is neither like 755 nor like u+x,go=r")
        who = 0
        for letter in clause[1] or "a":
            who |= _WHO[letter]
        for operator, letters in re.findall(r"([-+=])(\w*)", clause[2]):
            rights = _rights(letters, mode) & who
            kept = mode & ~who if operator == "=" else mode
            mode = kept & ~rights if operator == "-" else kept | rights
    return mode


async def _place(disk: GuestDisk, pieces: Iterator[_Piece]) -> None:
    await pipeline(
        in_thread(pieces), lambda p: disk.place(p.path, p.inode, p.offset, p.data, keep=p.keep)
    )


async def _find_owner(link: GuestLink, owner: str) -> _Owner:
    """A uid without a group is the gid too."""
    return await find_ids(link, f"{owner}:{owner}" if owner.isdecimal() else owner)


def _with_hard_links(members: list[Member]) -> Iterator[Member]:
    """Turn each later name of a file into a hard link to its first."""
    first_names: dict[int, str] = {}
    for position, member in enumerate(members):
        number = member.inode.number
        if number and (first := first_names.setdefault(number, member.path)) != member.path:
            members[position] = Member(member.path, Inode(HARD_LINK, target=f"/{first}"))
        yield members[position]


def _missing_folders(path: str, owner: _Owner | None, known: set[str]) -> Iterator[_Piece]:
    missing = []
    while path != "/" and path not in known:
        known.add(path)
        missing.append(path)
        path = posixpath.dirname(path)
    for folder in reversed(missing):
        inode = Inode(stat.S_IFDIR | 0o755, *(owner or (0, 0)), modified_ns=time.time_ns())
        yield _Piece(folder, inode, keep=True)


def _as_copied(inode: Inode, destination: str, owner: _Owner | None, mode: str) -> Inode:
    if stat.S_IFMT(inode.mode) == HARD_LINK:
        return replace(inode, target=destination.rstrip("/") + inode.target)
    if owner:
        inode = replace(inode, uid=owner[0], gid=owner[1])
    return replace(inode, mode=changed_mode(inode.mode, mode)) if mode else inode


def _rights(letters: str, mode: int) -> int:
    if letters in _SHIFTS:
        return (mode >> _SHIFTS[letters] & 0o7) * 0o111
    letters = letters.replace("X", "x" if stat.S_ISDIR(mode) or mode & 0o111 else "")
    return sum(_RIGHTS[letter] for letter in set(letters))
