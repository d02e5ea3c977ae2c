"""The documents that a batch keeps in the repository, in the order in which they are written.

header          its name and options
piece/HASH      its local files, and later those that its episodes collect
page/N          its tasks, a few hundred to a page
plan            where each page begins; the batch is now whole
result/N        an `EpisodeRecord` for each episode
end             how it ended
"""

from typing import Literal

from pydantic import JsonValue

from aenv_broker.records.batches import Progress
from aenv_broker.schema import Model

END, RESULT = "end", "result"


class StoredTask(Model):
    fields: dict[str, JsonValue]
    """As in a task file. A local file is `BLOB/NAME`."""
    inputs: list[str]
    """Those files."""
    digests: list[str]
    first: int
    """The number in the batch of its first episode."""
    count: int
    forks: list[int] | None = None
    """Its episodes to run, if not all."""

    @property
    def episodes(self) -> range:
        return range(self.first, self.first + self.count)

    def fork_of(self, episode: int) -> int:
        return self.forks[episode - self.first] if self.forks else episode - self.first


class Page(Model):
    format: Literal[1] = 1
    tasks: list[StoredTask]


class Plan(Model):
    format: Literal[1] = 1
    tasks: int
    episodes: int
    pages: list[int]
    """The index of each one's first task."""


class End(Model):
    format: Literal[1] = 1
    progress: Progress
    done: bytes
    """A bit for each episode whose result counts."""


def page_name(number: int) -> str:
    return f"page/{number}"


def result_name(episode: int) -> str:
    return f"{RESULT}/{episode}"
