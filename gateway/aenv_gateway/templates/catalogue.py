"""Each template with its builds: those in the repository, and those under way or failed."""

import asyncio
from collections import defaultdict
from contextlib import suppress
from dataclasses import dataclass, field
from datetime import UTC, datetime
from uuid import NAMESPACE_OID, uuid5

from aenv_broker.errors import InvalidRequest, NotFound
from aenv_broker.models import BASE_TEMPLATE, BuildInfo, TemplateInfo
from aenv_gateway.context import Gateway
from aenv_gateway.templates.names import is_base, is_build_id, split
from aenv_tasks.fields import DEFAULT_TAG, FROM_CLIENT

_BASE_DISK_MB = 10 << 10


@dataclass(frozen=True)
class Build:
    info: BuildInfo
    tags: list[str] = field(default_factory=list)
    """Those that point at it now."""
    disk_mb: int = 0


@dataclass(frozen=True)
class Entry:
    name: str
    builds: list[Build]
    """Newest first."""

    def at(self, tag: str) -> Build | None:
        return next((build for build in self.builds if tag in (*build.tags, build.info.id)), None)

    @property
    def default(self) -> Build | None:
        return self.at(DEFAULT_TAG) or self.at("latest")


async def entries(gateway: Gateway) -> list[Entry]:
    """In the order of their names."""
    # In this order, so that a build that ends meanwhile is not missed by both.
    recent = {info.id: info for info in await gateway.fleet.builds.all()}
    same: defaultdict[tuple[str, str, datetime], list[TemplateInfo]] = defaultdict(list)
    for info in await _named(gateway):
        same[split(info.name)[0], info.id, info.created_at].append(info)
    builds = [_stored(names, recent) for names in same.values()]
    stored = {build.info.id for build in builds}
    builds += (Build(i) for i in recent.values() if i.id not in stored and i.state != "ready")
    by_name = defaultdict(list)
    for build in sorted(builds, key=lambda b: (b.info.created_at, b.info.id), reverse=True):
        by_name[build.info.template].append(build)
    return [Entry(name, by_name[name]) for name in sorted(by_name)]


async def entry(gateway: Gateway, name: str) -> Entry:
    if is_base(name):
        return _base()
    if found := next((each for each in await entries(gateway) if each.name == name), None):
        return found
    raise NotFound(f"template {name[:200]!r} was not found")


async def delete_template(gateway: Gateway, written: str) -> bool:
    """With all of its tags and builds, or given NAME:TAG, only that tag. Was there one?"""
    if is_base(written):
        raise InvalidRequest(f"{BASE_TEMPLATE} is built in, and cannot be deleted")
    fleet = gateway.fleet
    if split(written)[1]:
        return await untag(gateway, written)
    recent = [info.id for info in await fleet.builds.all() if info.template == written]
    await asyncio.gather(*map(fleet.builds.forget, recent))  # first, which stops those that run
    names = [info.name for info in await _named(gateway) if split(info.name)[0] == written]
    await asyncio.gather(*(untag(gateway, name) for name in names))
    return bool(recent or names)


async def untag(gateway: Gateway, name: str) -> bool:
    with suppress(NotFound):
        await gateway.fleet.delete_template(name)
        return True
    return False


async def _named(gateway: Gateway) -> list[TemplateInfo]:
    """Images that were only pulled are left out."""
    infos = (template.info for template in await gateway.fleet.templates())
    return [i for i in infos if i.name != i.source and split(i.name)[0] != FROM_CLIENT]


def _stored(names: list[TemplateInfo], recent: dict[str, BuildInfo]) -> Build:
    made, tags = names[0], sorted({split(info.name)[1] or "" for info in names})
    name = split(made.name)[0]
    build = next(filter(is_build_id, tags), None) or _id_for(f"{name} {made.id} {made.created_at}")
    tags = [tag for tag in tags if tag != build]
    record = recent.get(build)
    info = BuildInfo(
        id=build,
        template=name,
        tags=record.tags if record else tags,
        vcpu=made.vcpu,
        memory_mb=made.memory_mb,
        state="ready",
        created_at=record.created_at if record else made.created_at,
        finished_at=made.created_at,
    )
    return Build(info, tags, made.disk_mb)


def _base() -> Entry:
    always = datetime.fromtimestamp(0, UTC)
    info = BuildInfo(
        id=_id_for(BASE_TEMPLATE),
        template=BASE_TEMPLATE,
        tags=[DEFAULT_TAG],
        state="ready",
        created_at=always,
        finished_at=always,
    )
    return Entry(BASE_TEMPLATE, [Build(info, info.tags, _BASE_DISK_MB)])


def _id_for(what: str) -> str:
    """Of a build that was not made through this API."""
    return str(uuid5(NAMESPACE_OID, what))
