"""Copying a folder repository into the bucket that replaces it."""

import logging
from pathlib import Path

from aenv_workers.store import repository as keys
from aenv_workers.store.buckets import Bucket
from aenv_workers.store.buckets.folder import FolderBucket
from aenv_workers.store.repository import in_parallel
from aenv_workers.system.files import replace_file

log = logging.getLogger(__name__)

_DONE = "copied"
# Each refers only to those before it.
_ORDER = (
    *(keys.PACKS, keys.LAYERS),
    *(keys.GUEST_FILES, keys.FILESYSTEMS, keys.TEMPLATES, keys.SNAPSHOTS, keys.NAMES),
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
