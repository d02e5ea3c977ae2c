"""What aenv reports about a build that no caller has to wait for."""

from datetime import UTC, datetime
from typing import Literal, Self

from pydantic import AliasChoices, Field

from aenv_broker.models import Fault
from aenv_broker.schema import Model

BuildState = Literal["waiting", "building", "ready", "failed"]
BuildPlace = int | Literal["base", "service"]
"""A step by its number, from 1, or what comes before or after the steps."""


class BuildInfo(Model):
    format: Literal[1] = 1
    id: str
    """A UUID."""
    template: str
    """Its name, without a tag."""
    tags: list[str]
    """They move to the template once it is ready."""
    vcpu: int | None = None
    memory_mb: int | None = None
    free_disk_mb: int = 0
    state: BuildState = "waiting"
    created_at: datetime
    finished_at: datetime | None = None
    cause: Fault | None = None
    failed_at: BuildPlace | None = None

    def finished(self, cause: Fault | None = None, place: BuildPlace | None = None) -> Self:
        outcome = {"state": "failed" if cause else "ready", "cause": cause, "failed_at": place}
        return self.model_copy(update={**outcome, "finished_at": datetime.now(UTC)})


class BuildLine(Model):
    format: Literal[1] = 1
    at: datetime
    place: BuildPlace
    text: str
    is_error: bool = False


class Upload(Model):
    """An archive that waits on a node for the builds that will copy from it."""

    format: Literal[1] = 1
    node: str
    boot_id: str
    upload_id: str = Field(validation_alias=AliasChoices("upload_id", "parcel"))
    """The first release stored it as `parcel`."""
