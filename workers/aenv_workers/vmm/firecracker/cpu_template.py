"""CPU templates, with which unlike CPUs of one vendor look the same to a guest."""

import hashlib
import json
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from aenv_broker.errors import ConfigError

_MAX_FILE_BYTES = 1 << 20
_MAX_REQUEST_BYTES = 51_200  # Firecracker's own limit


@dataclass(frozen=True)
class CpuTemplate:
    name: str
    """Firecracker's for one of its own, and otherwise a digest of `modifiers`."""
    modifiers: dict[str, object] | None = None

    @classmethod
    def of(cls, setting: str | Path) -> Self:
        if isinstance(setting, str):
            return cls(setting)
        try:
            with setting.open("rb") as file:
                modifiers = json.loads(file.read(_MAX_FILE_BYTES))
            if not (isinstance(modifiers, dict) and modifiers):
                raise ValueError("it holds no modifiers")
            if len(text := json.dumps(modifiers, sort_keys=True)) > _MAX_REQUEST_BYTES:
                raise ValueError(f"Firecracker takes at most {_MAX_REQUEST_BYTES} bytes")
        except (OSError, ValueError, RecursionError) as error:
            raise ConfigError(f"node.cpu_template: cannot use {setting}: {error}") from None
        return cls(hashlib.sha256(text.encode()).hexdigest()[:16], modifiers)

    def machine_fields(self) -> dict[str, str]:
        """For `PUT /machine-config`."""
        return {} if self.modifiers else {"cpu_template": self.name}
