"""Reports on the repository: what takes its space, and whether all of it reads back."""

from collections import Counter, defaultdict
from collections.abc import Callable
from datetime import datetime
from functools import partial
from typing import Any

from aenv_broker.errors import IncompatibleSnapshot, RepositoryUnavailable, StorageError
from aenv_broker.models import BASE_TEMPLATE
from aenv_broker.reports import Damage, ItemUsage, StoreUsage, Verification
from aenv_workers.gc import inventory
from aenv_workers.store import packs
from aenv_workers.store.formats import FileSet, Manifest, Template
from aenv_workers.store.overlaybd.layer import RemoteLayer
from aenv_workers.store.registries.reading import Registries
from aenv_workers.store.repository import (
    BATCH_DATA,
    BATCHES,
    BOOTED,
    NAMES,
    PAUSED,
    UPKEEP,
    WORKING_SETS,
    Repository,
    in_parallel,
)

_Item = tuple[Any, str]


def measure(repository: Repository) -> StoreUsage:
    layers, roots = inventory.list_layers(repository), inventory.read_roots(repository)
    sizes = {listed.key: listed.size for objects in layers.values() for listed in objects}
    objects = {
        item: {listed.key for layer in its_layers for listed in layers.get(layer, ())}
        for item, its_layers in _layers_by_item(roots).items()
    }
    for listed in (each for top in (BATCHES, BATCH_DATA) for each in repository.bucket.list(top)):
        objects.setdefault(("batch", listed.key.split("/")[1]), set()).add(listed.key)
        sizes[listed.key] = listed.size
    users = Counter(key for keys in objects.values() for key in keys)
    timed_out = _timed_out(roots)
    of_those = Counter(key for name in timed_out for key in objects["paused", name])
    rest = [listed for f in (NAMES, WORKING_SETS, UPKEEP) for listed in repository.bucket.list(f)]
    return StoreUsage(
        location=repository.bucket.location,
        total_bytes=sum(sizes.values()) + sum(o.size for o in (*rest, *(r.listed for r in roots))),
        unreferenced_bytes=sum(size for key, size in sizes.items() if key not in users),
        timed_out_bytes=sum(sizes[key] for key, count in of_those.items() if count == users[key]),
        items=[
            ItemUsage(
                kind=kind,
                name=name,
                total_bytes=sum(sizes[key] for key in keys),
                own_bytes=sum(sizes[key] for key in keys if users[key] == 1),
                timed_out_at=timed_out.get(name) if kind == "paused" else None,
            )
            for (kind, name), keys in sorted(objects.items())
        ],
    )


def _timed_out(roots: list[inventory.Root]) -> dict[str, datetime]:
    paused = (root.content.sandbox for root in roots if isinstance(root.content, Manifest))
    return {info.id: info.timed_out_at for info in paused if info and info.timed_out_at}


def _layers_by_item(roots: list[inventory.Root]) -> dict[_Item, set[str]]:
    """A template's boots count as part of it."""
    contents = [root.content for root in roots]
    items: dict[_Item, set[str]] = defaultdict(set)
    names = defaultdict(list)
    for root in (root for root in roots if isinstance(root.content, FileSet)):
        items["guest files", root.key.rpartition("/")[2]].update(root.layers)
    for template in (content for content in contents if isinstance(content, Template)):
        items["template", template.name].update(template.layers)
        names[template.id].append(template.name)
    for manifest in (content for content in contents if isinstance(content, Manifest)):
        if manifest.id.startswith(BOOTED):
            of_base = [BASE_TEMPLATE] if manifest.disk[0].startswith(BASE_TEMPLATE) else []
            for name in names.get(manifest.template or "", of_base):
                items["template", name].update(manifest.layers)
        elif manifest.id.startswith(PAUSED):
            items["paused", (manifest.sandbox or manifest).id].update(manifest.layers)
        else:
            items["snapshot", manifest.id].update(manifest.layers)
    return items


def verify(
    repository: Repository, registries: Registries, report: Callable[[str], None]
) -> Verification:
    roots = inventory.read_roots(repository)
    layers = sorted({layer for root in roots for layer in root.layers})
    problems: dict[str, str] = {}

    def check(numbered: tuple[int, str]) -> int:
        number, layer = numbered
        report(f"layer {number} of {len(layers)}")
        try:
            return _check_layer(repository, registries, layer)
        except RepositoryUnavailable:
            raise
        except (StorageError, IncompatibleSnapshot) as error:
            problems[layer] = str(error)
            return 0

    chunks = sum(in_parallel(check, enumerate(layers, 1)))
    # What was deleted meanwhile may have been collected too, which is no damage.
    lasting = set(inventory.list_roots(repository))
    damage = [
        Damage(item=str(root), problem=str(problem))
        for root in roots
        if root.listed in lasting
        for problem in (root.damage, *map(problems.get, root.layers))
        if problem
    ]
    return Verification(items=len(roots), layers=len(layers), chunks=chunks, damage=damage)


def _check_layer(repository: Repository, registries: Registries, name: str) -> int:
    if isinstance(layer := repository.layer(name), RemoteLayer):
        for span in layer.spans():
            registries.patiently(partial(registries.read, layer, span))
        return layer.chunk_count
    for group in packs.neighbours(map(layer.chunk, range(layer.chunk_count))):
        fetched = repository.fetch(layer, group)
        for chunk in group:
            packs.unpack(chunk, fetched, group[0].offset, layer.packs[chunk.pack])
    return layer.chunk_count
