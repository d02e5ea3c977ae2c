"""All that `aenv_client` exports."""

from aenv_broker.egress import Egress
from aenv_broker.errors import AenvError
from aenv_broker.lifecycle import State
from aenv_broker.models import (
    Durability,
    ExecResult,
    JobInfo,
    MemoryUsage,
    NodeInfo,
    Resources,
    SandboxInfo,
    SnapshotInfo,
    TemplateInfo,
)
from aenv_broker.store_reports import Collection, StoreUsage, Verification
from aenv_broker.usage import NodeLoad, SandboxUsage
from aenv_client._connection import Connection
from aenv_client._diff import FileChange
from aenv_client._draining import Drained
from aenv_client._file_info import FileInfo
from aenv_client._file_writer import FileWriter
from aenv_client._fleet import Fleet
from aenv_client._forward import Forward
from aenv_client._job import Job
from aenv_client._operation import Operation
from aenv_client._paged import Paged
from aenv_client._process import Chunk, Process, ProcessInfo
from aenv_client._sandbox import Sandbox
from aenv_client._snapshot import Snapshot
from aenv_client._store import Store
from aenv_client._template import Template
from aenv_client._watch import FileEvent, Watch
from aenv_client.rollouts.episodes import Episode, EpisodeResult, Failure, SandboxSpec
from aenv_client.rollouts.grading.grader import Grade, Grader
from aenv_client.rollouts.mapping import Rollouts
from aenv_tasks.data_port import GuestMetrics

__all__ = [
    "AenvError",
    "Chunk",
    "Collection",
    "Connection",
    "Drained",
    "Durability",
    "Egress",
    "Episode",
    "EpisodeResult",
    "ExecResult",
    "Failure",
    "FileChange",
    "FileEvent",
    "FileInfo",
    "FileWriter",
    "Fleet",
    "Forward",
    "Grade",
    "Grader",
    "GuestMetrics",
    "Job",
    "JobInfo",
    "MemoryUsage",
    "NodeInfo",
    "NodeLoad",
    "Operation",
    "Paged",
    "Process",
    "ProcessInfo",
    "Resources",
    "Rollouts",
    "Sandbox",
    "SandboxInfo",
    "SandboxSpec",
    "SandboxUsage",
    "Snapshot",
    "SnapshotInfo",
    "State",
    "Store",
    "StoreUsage",
    "Template",
    "TemplateInfo",
    "Verification",
    "Watch",
]
