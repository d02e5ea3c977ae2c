"""A sandbox's config as the Compose project that Inspect's Docker provider would make of it."""

import json
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from inspect_ai.util import ComposeConfig, is_dockerfile
from pydantic import BaseModel

from aenv_broker.errors import InvalidRequest, local_file_errors

Config = BaseModel | str | None

_PREFIX = "SAMPLE_METADATA_"
_USUAL_IMAGE = "python:3.12-bookworm"
_IDLE = {"command": "tail -f /dev/null", "init": True, "network_mode": "none"}


@dataclass(frozen=True)
class Source:
    """Samples whose sources are equal share a template."""

    text: str
    folder: Path
    file: Path | None = None
    """None if `text` was generated."""
    variables: tuple[tuple[str, str], ...] = ()

    @classmethod
    def of(cls, config: Config, metadata: Mapping[str, object]) -> Self:
        if config is None:
            return cls(_one_service(image=_USUAL_IMAGE), Path.cwd())
        if isinstance(config, ComposeConfig):
            return cls(config.model_dump_json(by_alias=True, exclude_none=True), Path.cwd())
        if not isinstance(config, str):
            kinds = "a Dockerfile, a Compose file or a ComposeConfig"
            raise InvalidRequest(f"aenv's config is {kinds}, not a {type(config).__name__}")
        path = Path(config).resolve()
        if is_dockerfile(path.name):
            build = {"context": ".", "dockerfile": path.name.replace("$", "$$")}
            return cls(_one_service(build=build), path.parent)
        with local_file_errors("cannot read the Compose file"):
            text = path.read_text(encoding="utf-8")
        named = {_PREFIX + key.replace(" ", "_").upper(): value for key, value in metadata.items()}
        variables = sorted((name, str(value)) for name, value in named.items() if name in text)
        return cls(text, path.parent, path, tuple(variables))

    @property
    def varies(self) -> bool:
        """From sample to sample."""
        return bool(self.file) and _PREFIX in self.text

    @contextmanager
    def written(self) -> Iterator[Path]:
        with tempfile.TemporaryDirectory(prefix="aenv-") as folder:
            if not (file := self.file):
                (file := Path(folder, "compose.yaml")).write_text(self.text, encoding="utf-8")
            yield file


def _one_service(**keys: Any) -> str:
    return json.dumps({"services": {"default": keys | _IDLE}}, ensure_ascii=False)
