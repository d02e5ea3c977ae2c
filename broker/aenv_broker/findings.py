"""What `aenv doctor` finds. The node's code examines the host, and the client shows the report."""

from typing import Literal

from aenv_broker.models import VmmName
from aenv_broker.schema import Model


class Finding(Model):
    subject: str
    level: Literal["ok", "warning", "problem"]
    detail: str


class Report(Model):
    vmm: VmmName | None
    findings: list[Finding]
