"""What a restarted worker needs to adopt a machine. It lies in the folder of the machine's VMM."""

from contextlib import suppress
from typing import Self

from aenv_broker.schema import Model
from aenv_workers.storage.files import replace_file
from aenv_workers.storage.formats import Manifest
from aenv_workers.vmm.process import VmmProcess
from aenv_workers.vmm.protocol import VmSpec

_FILE = "handover.json"


class Handover(Model):
    owner: str
    spec: VmSpec
    state: Manifest

    @classmethod
    def read(cls, process: VmmProcess) -> Self:
        return cls.model_validate_json((process.folder / _FILE).read_bytes())

    def write(self, process: VmmProcess) -> None:
        with suppress(OSError):  # on a full disk it just cannot be adopted
            replace_file(process.folder / _FILE, self.model_dump_json().encode())

    @staticmethod
    def withdraw(process: VmmProcess) -> None:
        (process.folder / _FILE).unlink(missing_ok=True)
