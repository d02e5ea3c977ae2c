"""Reading back all that the repository's roots refer to."""

from collections.abc import Callable

from aenv_broker.errors import IncompatibleSnapshot, RepositoryUnavailable, StorageError
from aenv_broker.store_reports import Damage, Verification
from aenv_workers.storage import packs
from aenv_workers.storage.repository import Repository
from aenv_workers.upkeep import census


def verify(repository: Repository, report: Callable[[str], None]) -> Verification:
    roots = census.read_roots(repository)
    layers = sorted({layer for root in roots for layer in root.layers})
    problems: dict[str, str] = {}

    def check(numbered: tuple[int, str]) -> int:
        number, layer = numbered
        report(f"layer {number} of {len(layers)}")
        try:
            return _check_layer(repository, layer)
        except RepositoryUnavailable:
            raise
        except (StorageError, IncompatibleSnapshot) as error:
            problems[layer] = str(error)
            return 0

    chunks = sum(census.in_parallel(check, enumerate(layers, 1)))
    # What was deleted meanwhile may have been collected too, which is no damage.
    lasting = {root.listed for root in census.read_roots(repository, roots)}
    damage = [
        Damage(item=str(root), problem=str(problem))
        for root in roots
        if root.listed in lasting
        for problem in (root.damage, *map(problems.get, root.layers))
        if problem
    ]
    return Verification(items=len(roots), layers=len(layers), chunks=chunks, damage=damage)


def _check_layer(repository: Repository, name: str) -> int:
    layer = repository.layer(name)
    for group in packs.neighbours(map(layer.chunk, range(layer.chunk_count))):
        fetched = repository.fetch(layer, group)
        for chunk in group:
            packs.unpack(chunk, fetched, group[0].offset, layer.packs[chunk.pack])
    return layer.chunk_count
