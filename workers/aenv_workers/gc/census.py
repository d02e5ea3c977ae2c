"""Which layers the repository's roots name. It keeps little of each, as there may be millions."""

import asyncio
import random
import time
from collections import Counter, defaultdict
from typing import Any

from aenv_broker.errors import StorageError
from aenv_broker.models import BASE_TEMPLATE
from aenv_broker.records import SandboxRecords
from aenv_workers.gc import inventory
from aenv_workers.gc.inventory import Root
from aenv_workers.store.buckets import Listed
from aenv_workers.store.formats import Filesystem, Layers, Manifest, Template
from aenv_workers.store.repository import Repository

_SAMPLED_SNAPSHOTS = 10_000
_BOOTS_A_TEMPLATE = 8
_YOUNG_SECONDS = 24 * 3600
_TOMBSTONE_SECONDS = 900  # far longer than a write takes, and than S3 lets clocks differ


class Census:
    def __init__(self, repository: Repository, redis: Any) -> None:
        self.users: Counter[str] = Counter()
        """By layer, how many of the roots name it that are to be kept."""
        self.stamps: dict[str, str] = {}
        """By key, of those that have been read."""
        self._repository, self._sandboxes = repository, SandboxRecords(redis)
        self._templates: set[str] = set()
        self._caches: list[Root] = []
        self._stale: list[Root] = []
        self._old_tombstones: set[Listed] = set()
        self._sample: list[tuple[str, Layers, Layers]] = []

    async def update(self) -> None:
        """It reads only the roots that are new or changed. One that has gone still counts."""
        batches = inventory.scan_roots(self._repository, self._sift)
        while (batch := await asyncio.to_thread(next, batches, None)) is not None:
            stale = await self._stale_among(batch)
            for root in batch:
                self.stamps[root.key] = root.listed.stamp
                if root.is_cache or root.key in stale:
                    (self._caches if root.is_cache else self._stale).append(root)
                else:
                    self._keep(root)

    def keep_all(self) -> None:
        """Of the caches and stale pauses that have been read since the last call or `prune`."""
        for root in (*self._caches, *self._stale):
            self.users.update(root.layers)
        self._caches, self._stale = [], []

    def prune(self, held: set[str], *, caches: bool, is_thorough: bool) -> list[Listed]:
        """Returns the roots that nobody wants, which the caller must delete."""
        wanted = [] if caches else self._wanted_caches(held, is_thorough)
        unwanted = {root.listed for root in (*self._caches, *self._stale)}
        unwanted -= {root.listed for root in wanted}
        for listed in unwanted:
            self.stamps.pop(listed.key, None)
        self._caches, self._stale = wanted, []
        self.keep_all()
        return [*unwanted, *self._old_tombstones]

    def worth_compacting(self, held: set[str]) -> dict[str, Layers]:
        """Snapshots that have a layer to themselves beneath another, each with all such layers."""

        def is_own(layer: str) -> bool:
            return self.users[layer] == 1 and layer not in held

        return {
            snapshot: tuple(filter(is_own, (*disk, *memory)))
            for snapshot, disk, memory in self._sample
            if any(map(is_own, (*disk[:-1], *memory[:-1])))
        }

    def _sift(self, listed: Listed) -> bool:
        """Sets old tombstones aside, and returns whether it is a root that has yet to be read."""
        if self._repository.is_tombstone(listed.key, listed.size):
            if listed.modified < time.time() - _TOMBSTONE_SECONDS:
                self._old_tombstones.add(listed)
            return False
        return self.stamps.get(listed.key) != listed.stamp

    def _keep(self, root: Root) -> None:
        if root.damage:
            raise StorageError(f"nothing can be collected until {root} is deleted: {root.damage}")
        self.users.update(root.layers)
        match root.content:
            case Template() as template:
                self._templates.add(template.id)
            case Manifest(id=snapshot, disk=disk, memory=memory):
                if len(self._sample) < _SAMPLED_SNAPSHOTS:
                    self._sample.append((snapshot, disk, memory))
                elif (place := random.randrange(len(self.stamps))) < _SAMPLED_SNAPSHOTS:
                    self._sample[place] = snapshot, disk, memory

    async def _stale_among(self, roots: list[Root]) -> set[str]:
        """Those that hold a paused sandbox which has since run on, or ended."""
        paused = {
            root.key: root.content.sandbox
            for root in roots
            if isinstance(root.content, Manifest) and root.content.sandbox
        }
        found = await self._sandboxes.find_all([info.id for info in paused.values()])
        records = {info.id: info for info in found}
        return {
            key
            for key, then in paused.items()
            if (now := records.get(then.id))
            and now.revision > then.revision
            and (now.state.is_final or now.saved_as != then.saved_as)
        }

    def _wanted_caches(self, held: set[str], is_thorough: bool) -> list[Root]:
        """Unless it `is_thorough`, what is in use or new stays too: a build may be run again."""
        young = float("inf") if is_thorough else time.time() - _YOUNG_SECONDS
        wanted, boots = [], defaultdict(list)
        for root in sorted(self._caches, key=lambda root: root.listed.modified, reverse=True):
            match root.content:
                case Manifest(layers=layers) if not is_thorough and held.issuperset(layers):
                    wanted.append(root)
                case Manifest(template=template, disk=disk):
                    if template in self._templates or disk[0].startswith(BASE_TEMPLATE):
                        boots[template].append(root)
                case Filesystem(layers=layers):
                    is_used = all(layer in held or layer in self.users for layer in layers)
                    if is_used or root.listed.modified > young:
                        wanted.append(root)
        most = None if is_thorough else _BOOTS_A_TEMPLATE
        return wanted + [root for roots in boots.values() for root in roots[:most]]
