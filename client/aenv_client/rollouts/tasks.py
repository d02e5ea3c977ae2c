"""Declared tasks: what one line of a task file may say."""

import json
import os
from collections.abc import Callable, Iterator, Mapping
from hashlib import file_digest, sha256
from pathlib import Path
from typing import Annotated, Self

from pydantic import (
    AfterValidator,
    BeforeValidator,
    Field,
    JsonValue,
    ValidationInfo,
    field_validator,
    model_validator,
)

from aenv_broker.egress import Egress
from aenv_broker.models import BASE_TEMPLATE, DiskMb, Labels, MemoryMb, Vcpus
from aenv_broker.schema import Request, Seconds, Text
from aenv_client.rollouts.episodes import SandboxSpec
from aenv_client.rollouts.grading.grader import Content, Grader, RewardName
from aenv_client.rollouts.grading.trees import guest_path, is_within
from aenv_tasks.catalog import CommandRequest
from aenv_tasks.containers import MAX_DRIVES, Drive, MountPoint
from aenv_tasks.fields import Source, User, VariableName, is_local

NO_LOCAL_FILES = object()
"""For the context of a task's validation, which is otherwise the folder that its files are in."""


def _runnable(command: object) -> object:
    words = [command] if isinstance(command, str) else command
    if not (words and isinstance(words, list) and all(isinstance(word, str) for word in words)):
        raise ValueError("must be a string for the shell, or a list of arguments")
    CommandRequest.checked(sandbox="any", command=command)
    return command


def _writable(value: JsonValue) -> JsonValue:
    json.dumps(value, ensure_ascii=False, allow_nan=False).encode()
    return value


def _spelt_out(name: object) -> object:
    return str(name) if type(name) is int else name


Name = Annotated[Text, Field(min_length=1, max_length=256), BeforeValidator(_spelt_out)]
Command = Annotated[str | list[str], BeforeValidator(_runnable)]
GuestPath = Annotated[Text, AfterValidator(guest_path)]
Env = dict[VariableName, Text]
Policy = Annotated[
    Egress, BeforeValidator(lambda given: {"default": given} if isinstance(given, str) else given)
]


class _TaskPart(Request):
    @model_validator(mode="before")
    @classmethod
    def _null_is_absent(cls, given: object) -> object:
        """As in a table's export, where every row has every column."""
        if not isinstance(given, dict):
            return given
        return {key: value for key, value in given.items() if value is not None}


class File(_TaskPart):
    """A string is the file's text."""

    text: str | None = Field(None, min_length=0)
    local: Path | None = Field(None, alias="from")
    """A file or folder, relative to the task file."""

    @model_validator(mode="before")
    @classmethod
    def _from_text(cls, given: object) -> object:
        if isinstance(given, dict):
            return given
        return {"text": given} if isinstance(given, str) else {}

    @field_validator("local")
    @classmethod
    def _found(cls, path: Path, info: ValidationInfo) -> Path:
        if info.context is NO_LOCAL_FILES:
            raise ValueError("local files are not allowed here: give the file's text")
        if not (found := Path(info.context or ".", path)).exists():
            raise ValueError(f"there is no file or folder {found}")
        return found

    @model_validator(mode="after")
    def _one_source(self) -> Self:
        if (self.text is None) == (self.local is None):
            raise ValueError('must be the text of the file, or {"from": PATH}')
        return self

    @property
    def content(self) -> Content:
        return self.local or (self.text or "").encode()


Files = dict[GuestPath, File]


class Variant(_TaskPart):
    """One way to act. A string or a list is its command."""

    id: Name | None = None
    files: Files = Field(default_factory=dict)
    command: Command | None = None
    env: Env = Field(default_factory=dict)

    @model_validator(mode="before")
    @classmethod
    def _from_command(cls, given: object) -> object:
        return {"command": given} if isinstance(given, str | list) else given


class Grading(_TaskPart):
    command: Command
    paths: Annotated[list[GuestPath], Field(min_length=1)]
    exclude: list[Text] = Field(default_factory=list)
    files: Files = Field(default_factory=dict)
    reward: RewardName = "exit_code"
    reward_range: tuple[float, float] = Grader.reward_range
    must_pass: list[Text] = Field(default_factory=list)
    junit: GuestPath | None = None
    isolate: list[Text] = Field(default_factory=list)
    timeout: Seconds = 600
    env: Env = Field(default_factory=dict)
    user: User | None = None
    max_bytes: Annotated[int, Field(ge=1)] = Grader.max_bytes
    max_entries: Annotated[int, Field(ge=1)] = Grader.max_entries


class Task(_TaskPart):
    id: Name
    image: Source | None = None
    template: Source | None = None
    vcpu: Vcpus | None = None
    memory_mb: MemoryMb | None = None
    disk_mb: DiskMb | None = None
    drives: Annotated[dict[MountPoint, Drive], Field(max_length=MAX_DRIVES)] = Field(
        default_factory=dict
    )
    entrypoint: bool = False
    env: Env = Field(default_factory=dict)
    labels: Labels = Field(default_factory=dict)
    egress: Policy | None = None
    setup_egress: Policy | None = None
    cwd: Text | None = None
    user: User | None = None
    timeout: Seconds = 600
    files: Files = Field(default_factory=dict)
    setup: Command | None = None
    variants: Annotated[list[Variant], Field(min_length=1, max_length=10_000)] = Field(
        default_factory=lambda: [Variant()]
    )
    solution: Variant | None = None
    """The reference solution, which only `aenv audit` runs."""
    repeats: Annotated[int, Field(ge=1, le=10_000)] = 1
    grade: Grading | None = None
    collect: Annotated[list[GuestPath], Field(max_length=1000)] = Field(default_factory=list)
    metadata: Annotated[JsonValue, AfterValidator(_writable)] = None

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        if self.image and self.template:
            raise ValueError("give an image or a template, not both")
        if any(drive.source and is_local(drive.source) for drive in self.drives.values()):
            raise ValueError("drives: pull a local image under a name first, and give that")
        if len(set(names := self.variant_names)) < len(names):
            raise ValueError("variants: two have the same id")
        paths = self.collect
        if sum(is_within(inner, outer) for inner in paths for outer in paths) > len(paths):
            raise ValueError("collect: one path is inside another")  # perhaps through a link
        self.grader()
        return self

    @property
    def variant_names(self) -> list[str]:
        return [variant.id or str(place) for place, variant in enumerate(self.variants, start=1)]

    @property
    def episodes(self) -> int:
        return len(self.variants) * self.repeats

    def spec(self) -> SandboxSpec:
        return SandboxSpec(
            self.image or self.template or BASE_TEMPLATE,
            vcpu=self.vcpu,
            memory_mb=self.memory_mb,
            disk_mb=self.disk_mb,
            drives=self.drives,
            entrypoint=self.entrypoint,
            env=self.env,
            labels=self.labels,
            metadata={"task": self.id},
            egress=self.egress,
            setup_egress=self.setup_egress,
        )

    def grader(self) -> Grader | None:
        if not self.grade:
            return None
        fields = self.grade.model_dump(exclude={"files"})
        return Grader(**fields, files=contents(self.grade.files), cwd=self.cwd)

    def digests(self, of_local: Callable[[Path], str]) -> list[str]:
        """For each variant, of all that its result depends on. Raises `OSError`."""
        others = {"variants", "solution", "repeats"}
        shared = self.model_dump(exclude=others, exclude_defaults=True)
        own = (variant.model_dump(exclude_defaults=True) for variant in self.variants)
        texts = (json.dumps([shared, variant], sort_keys=True, default=of_local) for variant in own)
        return [sha256(text.encode()).hexdigest()[:32] for text in texts]


def contents(files: Mapping[str, File]) -> dict[str, Content]:
    return {path: file.content for path, file in files.items()}


def local_digest(path: Path) -> str:
    """Of what an upload would copy, wherever the task file has been moved to."""
    return sha256(repr(list(_described(path, path))).encode()).hexdigest()


def _described(path: Path, top: Path) -> Iterator[object]:
    yield str(path.relative_to(top))
    if path != top and path.is_symlink():
        yield str(path.readlink())
    elif path.is_dir():
        for inner in sorted(path.iterdir()):
            yield from _described(inner, top)
    elif path.is_file():
        with path.open("rb") as file:
            yield file_digest(file, "sha256").digest(), os.access(path, os.X_OK)
