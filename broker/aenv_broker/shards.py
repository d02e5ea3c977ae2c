"""Which of a node's worker processes a sandbox or a snapshot belongs to.

Its id alone decides, so a client needs to know nothing of the node. Ids fall into a fixed number of
*shards*, each with queues of its own, and the node deals the shards out among its workers.
"""

from dataclasses import dataclass
from itertools import repeat
from zlib import crc32

from aenv_broker.models import new_id

SHARDS = 16


def shard_of(subject: str) -> int:
    """Work that is about no sandbox or snapshot has an empty subject, which is in shard 0."""
    return crc32(subject.encode()) % SHARDS


def new_id_beside(kind: str, relative: str) -> str:
    shard = shard_of(relative)
    return next(id_ for id_ in map(new_id, repeat(kind)) if shard_of(id_) == shard)


@dataclass(frozen=True)
class Share:
    """One worker's. The first is the *lead*, which also does what the node must do only once."""

    index: int = 0
    workers: int = 1

    @property
    def shards(self) -> range:
        return range(self.index, SHARDS, self.workers)

    def worker_of(self, subject: str) -> int:
        return shard_of(subject) % self.workers

    def has(self, subject: str) -> bool:
        return self.worker_of(subject) == self.index


WHOLE_NODE = Share()
