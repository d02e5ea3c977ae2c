"""Copying a folder repository into the bucket that replaces it."""

import logging
from pathlib import Path

from aenv_workers.storage import repository as keys
from aenv_workers.storage.buckets.folder import FolderBucket
from aenv_workers.storage.buckets.protocol import Bucket
from aenv_workers.storage.files import replace_file
from aenv_workers.upkeep.census import in_parallel

log = logging.getLogger(__name__)

_DONE = "copied"
# Each refers only to those before it.
_ORDER = (
    *(keys.LOOSE_CHUNKS, keys.PACKS, keys.LAYERS),
    *(keys.FILESYSTEMS, keys.TEMPLATES, keys.SNAPSHOTS, keys.NAMES),
)


def identity_to_carry_over(folder: Path, bucket: Bucket) -> str | None:
    """The folder's, if the bucket is to replace it and has not done so yet."""
    if bucket.is_remote and folder.is_dir() and not (folder / _DONE).exists():
        return keys.Repository(FolderBucket(folder)).identity()
    return None


def carry_over(folder: Path, bucket: Bucket) -> bool:
    """Once, or what is deleted from the bucket would come back. Returns whether this was it."""
    source, done = FolderBucket(folder), folder / _DONE
    if done.exists():
        return False

    def copy(key: str) -> None:
        if (content := source.get(key)) is not None:
            bucket.put(key, content)

    for kind in _ORDER:
        if wanted := {listed.key for listed in source.list(kind)}:
            log.info("copying the %s of %s to %s", kind, folder, bucket.location)
            in_parallel(copy, wanted - {listed.key for listed in bucket.list(kind)})
    replace_file(done, bucket.location.encode(), durable=True)
    return True
