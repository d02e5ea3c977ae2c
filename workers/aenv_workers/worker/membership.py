"""A node's place in the one fleet that may use its repository.

The repository and Redis both hold the fleet's claim, and each node beats in both. A node that
starts joins the term of a live one. If there is none it begins a new term, which shuts out any
fleet that was only frozen: no request goes to the repository without a recent look at its claim.

Candidates for a new term each write their presence and then look for the others', so of any two at
least one sees the other. The one of lower rank withdraws. That needs no conditional write.
"""

import asyncio
import logging
import secrets
import socket
from collections.abc import Awaitable, Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

from blake3 import blake3

from aenv_broker.concurrency import time_limit
from aenv_broker.errors import (
    BrokerUnavailable,
    FleetConflict,
    RepositoryInUse,
    RepositoryUnavailable,
    StorageError,
    WrongRepository,
)
from aenv_broker.records import SnapshotRecords
from aenv_broker.records.fleet import Claim, FleetRecords, Presence, Whereabouts
from aenv_broker.redis_address import RedisAddress
from aenv_broker.schema import Model
from aenv_workers.store.buckets import GuardedBucket, Listed
from aenv_workers.store.copying import identity_to_carry_over
from aenv_workers.store.formats import StoredClaim, StoredPresence
from aenv_workers.store.repository import (
    CLAIM,
    IDENTITY,
    PRESENCES,
    Repository,
    in_parallel,
    open_repository,
    repository_folder,
)
from aenv_workers.system import procfs
from aenv_workers.system.configuration import NodeConfiguration
from aenv_workers.system.linux import uptime

log = logging.getLogger(__name__)
T = TypeVar("T")

Presences = Mapping[str, Presence]
"""By seat, which is a hash of a node's folder and of its host's boot."""

BEAT_SECONDS = 1
_QUIET_SECONDS = 3 * BEAT_SECONDS
"""After which a node of one's own fleet is passed over. If it lives, it follows the new term."""

_STRANGE_BEATS = 2  # the first may have been told to Redis just before that lost its data
_SURE_SECONDS = 2 * BEAT_SECONDS  # less than any silence after which a new term begins
_SHORTEST_DEATH_SECONDS, _LONGEST_DEATH_SECONDS = 6, 20
_DISPUTED_BEATS = 3  # as a new term reaches the repository and Redis one after the other
_REDIS_SECONDS = 1  # a Redis that hangs must not make the node look dead in the repository
_POLL_SECONDS = 0.2
_JOIN_SECONDS = 120
_ADVICE = (
    "Stop that fleet, or join it with its redis_url, or give this one a repository of its own "
    "(storage.repository, storage.overlaybd.s3.prefix)"
)


class Survey:
    """Telling who else uses a node's repository and its Redis, by watching both for a while.

    A node of the same fleet shows the same beats in both. One that beats only in the repository has
    another Redis, and one that beats only in Redis has another repository. That holds for copies of
    either too. Silence is timed by the watcher alone, so no two clocks are ever compared.
    """

    def __init__(self) -> None:
        self._stored: dict[str, _Trace] = {}
        self._told: dict[str, _Trace] = {}
        self.fellow: Presence | None = None
        """A live node that has the same Redis and the same repository."""
        self.rival: Presence | None = None
        """A live node that has the same repository, and another Redis."""
        self.stranger: Presence | None = None
        """A live node that has the same Redis, and another repository."""
        self.awaited: dict[str, Presence] = {}
        """Those that may be alive."""

    def add(
        self, before: Presences, stored: Presences, after: Presences, term: str | None, now: float
    ) -> None:
        """What the repository holds in that term, and Redis before and after that was read."""
        self.fellow = self.rival = self.stranger = None
        self.awaited = {}
        for seat, other in stored.items():
            if other.joined and other.term != term:
                continue  # it is shut out already, whether it lives or not
            trace = _follow(self._stored, seat, other.run, other.beat, now)
            is_known = _has_reached(after.get(seat), other.run, other.told)
            if other.joined and is_known and trace.changes:
                self.fellow = other
            elif other.joined and trace.changes >= _STRANGE_BEATS:
                self.rival = other
            patience = _QUIET_SECONDS if is_known else other.dead_after_seconds
            if now - trace.changed_at < patience:
                self.awaited[seat] = other
        for seat, other in before.items():
            if other.joined and _has_reached(after.get(seat), other.run, other.beat):
                trace = _follow(self._told, seat, other.run, other.stored, now)
                if trace.changes and not _has_reached(stored.get(seat), other.run, other.stored):
                    self.stranger = other
                if now - trace.changed_at < _QUIET_SECONDS:
                    self.awaited[seat] = other


class Standing(Model):
    """The node's, by the host's `uptime`."""

    claim: Claim | None
    answered_at: float
    sure_until: float


class Membership:
    """The lead worker joins and renews. The others only `follow` it."""

    def __init__(self, configuration: NodeConfiguration, redis: Any) -> None:
        storage, node = configuration.settings.storage, configuration.settings.node
        self._unguarded = open_repository(storage)
        self._bucket = self._unguarded.bucket
        self.repository = Repository(GuardedBucket(self._bucket, self._require_membership))
        """It is unavailable unless the node is a member."""
        self.claim: Claim | None = None
        self.answered_at = 0.0
        """The `uptime` at which the repository last showed that claim."""
        self._sure_until = 0.0
        self._disputes = 0
        self._folder = repository_folder(storage)
        self._records, self._snapshots = FleetRecords(redis), SnapshotRecords(redis)
        self._seat = _seat_of(configuration.layout.folder)
        self._key = f"{PRESENCES}/{self._seat}"
        # One thread, so that no beat lands after the node has left.
        self._thread = ThreadPoolExecutor(1, "membership")
        self._others: dict[Listed, Presence | None] = {}
        silence = max(_SHORTEST_DEATH_SECONDS, min(node.lost_after_seconds, _LONGEST_DEATH_SECONDS))
        self._where = Whereabouts(
            node=configuration.node,
            host=socket.gethostname(),
            redis=str(RedisAddress.parse(configuration.redis_url)),
            repository=self._bucket.location,
        )
        self._presence = Presence(
            where=self._where,
            run=secrets.token_hex(8),
            term=None,
            joined=False,
            beat=0,
            told=0,
            stored=0,
            dead_after_seconds=silence,
        )

    async def join(self) -> None:
        """Raises `FleetConflict` if the node has no place here."""
        await self._call(self._bucket.prepare)
        await self._call(self._unguarded.drop_ballast_if_full)
        survey, stands, stood_at = Survey(), True, -float("inf")
        deadline = uptime() + _JOIN_SECONDS
        while True:
            bound = await self._records.claim()
            replaced = await self._require_repository_of(bound)
            if stands and uptime() >= stood_at + BEAT_SECONDS:
                stood_at = uptime()
                await self._announce(term=bound.term if bound else None)
            claim = await self._look_around(survey)
            if survey.fellow and claim:
                return await self._enter(claim, replaced)
            if stranger := survey.stranger:
                raise self._not_the_repository_of(stranger.where)
            if survey.rival or (survey.awaited and uptime() > deadline):
                raise self._in_use_by((survey.rival or next(iter(survey.awaited.values()))).where)
            is_seen = stands and uptime() < stood_at + _SURE_SECONDS
            if is_seen and not survey.awaited:
                return await self._enter(await self._begin_term(claim, bound), replaced)
            mine = _rank(self._seat, self._presence, claim)
            ranks = (_rank(*each, claim) for each in survey.awaited.items() if not each[1].joined)
            stood, stands = stands, all(mine > rank for rank in ranks)
            if stood and not stands:
                await self._call(self._bucket.delete, self._key)
                stood_at = -float("inf")
            await asyncio.sleep(_POLL_SECONDS)

    async def renew(self) -> None:
        """Call it every `BEAT_SECONDS`. Raises `FleetConflict` once the node has lost its place."""
        if not self.claim:
            return await self.join()
        await self._announce()
        claim = await self._call(self._confirm)
        conflict: FleetConflict | None = None
        if claim.term == self.claim.term:
            if held := await _briefly(self._records.bind(claim, is_member=True)):
                conflict = self._not_the_repository_of(held.by)
        elif (bound := await _briefly(self._records.claim())) and bound.term == claim.term:
            self.claim = claim  # a node of this fleet began it, while this one was silent
        else:
            conflict = RepositoryInUse(
                f"another fleet took over the repository {self._bucket.location} while this one "
                f"was silent: {claim.by}. {_ADVICE}"
            )
        self._disputes = self._disputes + 1 if conflict else 0
        if conflict and self._disputes >= _DISPUTED_BEATS:
            raise conflict
        return None

    @property
    def standing(self) -> Standing:
        return Standing(claim=self.claim, answered_at=self.answered_at, sure_until=self._sure_until)

    def follow(self, standing: Standing) -> None:
        self.claim, self._sure_until = standing.claim, standing.sure_until
        self.answered_at = max(self.answered_at, standing.answered_at)

    def require_claim(self) -> Claim:
        if not self.claim:
            raise RepositoryUnavailable(f"{self._bucket.location} has not answered this node yet")
        return self.claim

    async def leave(self) -> None:
        """So that nobody has to wait for its silence. The caller sets the deadline."""
        if self._presence.beat:
            with suppress(BrokerUnavailable):
                await _briefly(self._records.forget([self._seat]))
            with suppress(RepositoryUnavailable, OSError):
                await self._call(self._bucket.delete, self._key)

    def _require_membership(self) -> None:
        if uptime() < self._sure_until:
            return
        if self.require_claim().term != (claim := self._confirm()).term:
            raise RepositoryUnavailable(f"{self._bucket.location} was taken over by {claim.by}")

    def _confirm(self) -> Claim:
        asked_at = uptime()
        if not (claim := self._read_claim()):
            raise RepositoryUnavailable(f"{CLAIM} has gone from {self._bucket.location}")
        if self.claim and claim.term == self.claim.term:
            self._sure_until = asked_at + _SURE_SECONDS
            self.answered_at = uptime()
        else:
            self._sure_until = 0
        return claim

    async def _announce(self, **changes: Any) -> None:
        self._revise(**changes, beat=(beat := self._presence.beat + 1))
        with suppress(BrokerUnavailable):  # the fleet lives on without Redis
            await _briefly(self._records.tell(self._seat, self._presence))
            self._revise(told=beat)
        await self._call(self._unguarded.put, self._key, StoredPresence(presence=self._presence))
        self._revise(stored=beat)

    def _revise(self, **changes: Any) -> None:
        self._presence = self._presence.model_copy(update=changes)

    async def _look_around(self, survey: Survey) -> Claim | None:
        before, now = await self._records.presences(), uptime()
        stored = await self._call(self._read_presences)
        claim = await self._call(self._read_claim)
        after = await self._records.presences()
        before.pop(self._seat, None)
        survey.add(before, stored, after, claim.term if claim else None, now)
        return claim

    async def _require_repository_of(self, bound: Claim | None) -> str | None:
        """Returns the identity of the folder that this repository is about to replace, if any."""
        # Earlier versions recorded only which repositories they had listed.
        wanted = {bound.repository} if bound else await self._snapshots.indexed_repositories()
        identity = await self._call(self._unguarded.identity)
        replaced = await self._call(identity_to_carry_over, self._folder, self._bucket)
        if wanted and wanted.isdisjoint((identity, replaced)):
            raise self._not_the_repository_of(bound.by if bound else None)
        if bound and identity == bound.repository:
            claim = await self._call(self._read_claim)
            if not claim or claim.number < bound.number:  # it is an old copy
                raise self._not_the_repository_of(bound.by)
        return replaced

    async def _begin_term(self, last: Claim | None, bound: Claim | None) -> Claim:
        if not (identity := await self._call(self._unguarded.identity)):
            identity = secrets.token_hex(16)
            await self._call(self._bucket.put, IDENTITY, identity.encode())
        claim = Claim(
            repository=identity,
            term=secrets.token_hex(8),
            number=last.number + 1 if last else 1,
            since=bound.since if bound else await self._records.now(),
            by=self._where,
        )
        if last and not (bound and bound.term == last.term):
            log.info("taking over %s from %s", self._bucket.location, last.by)
        await self._call(self._unguarded.put, CLAIM, StoredClaim(claim=claim))
        await self._records.forget((await self._records.presences()).keys() - {self._seat})
        await self._call(in_parallel, self._bucket.delete, [listed.key for listed in self._others])
        return claim

    async def _enter(self, claim: Claim, replaced: str | None) -> None:
        if held := await self._records.bind(claim, is_member=False, replaced=replaced):
            raise self._not_the_repository_of(held.by)
        self.claim = claim
        await self._announce(term=claim.term, joined=True)

    def _read_claim(self) -> Claim | None:
        stored = self._unguarded.get(StoredClaim, CLAIM)
        return stored.claim if stored else None

    def _read_presences(self) -> dict[str, Presence]:
        def read(listed: Listed) -> Presence | None:
            if listed in self._others:
                return self._others[listed]
            try:
                stored = self._unguarded.get(StoredPresence, listed.key)
            except RepositoryUnavailable:
                raise
            except StorageError as error:  # if its node lives, the next beat mends it
                log.warning("passing over %s", error)
                return None
            return stored.presence if stored else None

        listing = [listed for listed in self._bucket.list(PRESENCES) if listed.key != self._key]
        self._others = dict(zip(listing, in_parallel(read, listing), strict=True))
        return {
            listed.key.rpartition("/")[2]: other for listed, other in self._others.items() if other
        }

    async def _call(self, blocking: Callable[..., T], *arguments: object) -> T:
        return await asyncio.wrap_future(self._thread.submit(blocking, *arguments))

    def _in_use_by(self, other: Whereabouts) -> RepositoryInUse:
        return RepositoryInUse(
            f"the repository {self._bucket.location} is in use by another fleet: {other}. {_ADVICE}"
        )

    def _not_the_repository_of(self, other: Whereabouts | None) -> WrongRepository:
        theirs = (
            f"{other.repository}, as node {other.node} on {other.host} sees it" if other else ""
        )
        return WrongRepository(
            f"{self._bucket.location} on {self._where.host} is not the repository of the fleet at "
            f"{self._where.redis}, which has {theirs or 'listed another'}. Give all its nodes one "
            "shared folder or bucket, not copies (storage.repository, storage.overlaybd.s3). To "
            "change the fleet's repository, stop its nodes and empty its Redis; under `aenv up`, "
            "delete AENV_HOME/redis"
        )


@dataclass
class _Trace:
    run: str
    count: int
    changed_at: float
    changes: int = 0


def _follow(traces: dict[str, _Trace], seat: str, run: str, count: int, now: float) -> _Trace:
    if not (trace := traces.get(seat)) or trace.run != run:
        trace = traces[seat] = _Trace(run, count, now)
    elif trace.count != count:
        trace = traces[seat] = _Trace(run, count, now, trace.changes + 1)
    return trace


def _has_reached(presence: Presence | None, run: str, beat: int) -> bool:
    return presence is not None and presence.run == run and presence.beat >= beat


def _seat_of(folder: Path) -> str:
    """Only one worker at a time has the folder, so each knows that the one before it is dead."""
    found = folder.stat()
    return blake3(f"{procfs.boot_id()} {found.st_dev} {found.st_ino}".encode()).hexdigest(8)


def _rank(seat: str, candidate: Presence, claim: Claim | None) -> tuple[bool, str]:
    """A node that is only restarting goes before one of another fleet."""
    return claim is not None and candidate.term == claim.term, seat


async def _briefly(request: Awaitable[T]) -> T:
    late = BrokerUnavailable(f"Redis did not answer within {_REDIS_SECONDS} s")
    async with time_limit(_REDIS_SECONDS, late):
        return await request
