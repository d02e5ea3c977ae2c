"""What takes the repository's space."""

from collections import Counter, defaultdict
from typing import Any

from aenv_broker.models import BASE_TEMPLATE
from aenv_broker.store_reports import ItemUsage, StoreUsage
from aenv_workers.storage.formats import Manifest, Template
from aenv_workers.storage.repository import BOOTED, NAMES, PAUSED, UPKEEP, WORKING_SETS, Repository
from aenv_workers.upkeep import census

_Item = tuple[Any, str]


def measure(repository: Repository) -> StoreUsage:
    layers, roots = census.list_layers(repository), census.read_roots(repository)
    loose = census.list_loose_chunks(repository)
    sizes = loose | {listed.key: listed.size for objects in layers.values() for listed in objects}
    parts = census.loose_chunks_of(repository, layers) if loose else {}

    objects = {
        item: {listed.key for layer in its_layers for listed in layers.get(layer, ())}.union(
            *(parts.get(layer, set()) & loose.keys() for layer in its_layers)
        )
        for item, its_layers in _layers_by_item(roots).items()
    }
    users = Counter(key for keys in objects.values() for key in keys)
    rest = [listed for f in (NAMES, WORKING_SETS, UPKEEP) for listed in repository.bucket.list(f)]
    return StoreUsage(
        location=repository.bucket.location,
        total_bytes=sum(sizes.values()) + sum(o.size for o in (*rest, *(r.listed for r in roots))),
        unreferenced_bytes=sum(size for key, size in sizes.items() if key not in users),
        items=[
            ItemUsage(
                kind=kind,
                name=name,
                total_bytes=sum(sizes[key] for key in keys),
                own_bytes=sum(sizes[key] for key in keys if users[key] == 1),
            )
            for (kind, name), keys in sorted(objects.items())
        ],
    )


def _layers_by_item(roots: list[census.Root]) -> dict[_Item, set[str]]:
    """A template's boots count as part of it."""
    contents = [root.content for root in roots]
    items: dict[_Item, set[str]] = defaultdict(set)
    names = defaultdict(list)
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
