"""Finding an operation by its id, in any process.

Its note names the task that gives its result. While its sender lives, that process sends the task
again if need be, and has the last word on a failure. After that, only the node can end it.
"""

import asyncio
import json
import math
import re
import time
from typing import Any

from celery import states

from aenv_broker.app import RESULT_PREFIX, WITHDRAWN, claim_key, is_overdue
from aenv_broker.errors import (
    BrokerUnavailable,
    DeadlineExceeded,
    InvalidRequest,
    NodeUnavailable,
    NotFound,
    Revoked,
)
from aenv_broker.models import SnapshotInfo, TemplateInfo
from aenv_broker.retry import doubling, retrying
from aenv_broker.rpc import Done
from aenv_client._transport.dispatch import DEADLINE_GRACE, stored_error
from aenv_client._transport.notes import Note, read_note
from aenv_client._transport.session import Session
from aenv_client._transport.timeouts import (
    ABSENCE_SECONDS,
    OUTAGE_SECONDS,
    REJOIN_SECONDS,
    RETRY_SECONDS,
)
from aenv_client.operation import Operation
from aenv_client.process import Process
from aenv_client.sandbox import Sandbox
from aenv_client.shell import Shell
from aenv_client.snapshot import Snapshot
from aenv_client.templates import Template
from aenv_tasks import catalog
from aenv_tasks.catalog import Forked, Opened, ShellRequest, Spawned, TemplateList
from aenv_tasks.data_port import ProcessRequest

_ID = re.compile(r"[\w.:-]{1,255}", re.ASCII)
_ARRIVAL_SECONDS = 1  # an operation has its id a moment before Redis hears of it
_COMMANDS = catalog.EXEC, catalog.RUN  # whose results the guest keeps too
_UNENDED: Any = object()


def find(session: Session, operation_id: str) -> Operation[Any]:
    if not (isinstance(operation_id, str) and _ID.fullmatch(operation_id)):
        raise InvalidRequest("that is not an operation's id, which looks like op-1a2b3c4d-7")
    return session.wait(_Follower(session, operation_id).outcome(), operation_id)


def handle_for(session: Session, note: Note, result: Any) -> object:
    """What the call that sent the task gives for its result."""
    match result:
        case Forked():
            return [Sandbox(session, child) for child in result.children]
        case Spawned():
            return _process(session, note, result.process, result.pid)
        case Opened():
            return Shell(session, note.node, ShellRequest(sandbox=note.subject, shell=result.shell))
        case SnapshotInfo() if note.task is catalog.SNAPSHOT:
            return Snapshot(session, result)
        case TemplateInfo():
            return Template(session, result)
        case TemplateList():
            return [Template(session, info) for info in result.templates]
        case Done():
            return None
    return Sandbox(session, result) if note.task in (catalog.CREATE, catalog.RESTORE) else result


class _Follower:
    def __init__(self, session: Session, operation: str) -> None:
        self._session, self._redis, self._id = session, session.redis, operation
        self._since: dict[str, float] = {}

    async def outcome(self) -> object:
        for pause in doubling(0.01, 0.5):
            outcome = await retrying(
                self._look, BrokerUnavailable, RETRY_SECONDS, outage=OUTAGE_SECONDS
            )
            if outcome is not _UNENDED:
                break
            await asyncio.sleep(pause)
        return outcome

    async def _look(self) -> object:
        since, self._since = self._since, {}  # so that an outage, too, starts each count again

        def has_lasted(condition: str, seconds: float) -> bool:
            self._since[condition] = began = since.get(condition, time.monotonic())
            return time.monotonic() - began >= seconds

        if not (note := await read_note(self._redis, self._id)):
            if stored := await self._redis.get(RESULT_PREFIX + self._id):
                return _of_a_signature(json.loads(stored))
            if has_lasted("unknown", _ARRIVAL_SECONDS):
                raise NotFound(
                    f"there is no operation {self._id}: it ended over an hour ago, or it only "
                    "read or copied something, or it never began"
                )
            return _UNENDED
        if note.error:
            raise note.error.as_error()

        pipeline = self._redis.pipeline().pubsub_numsub(note.sender)
        pipeline.get(RESULT_PREFIX + note.id).get(claim_key(note.id))
        ((_, senders),), stored, claim = await pipeline.execute()
        meta: Any = json.loads(stored) if stored else {"status": states.PENDING}
        if note.result or meta["status"] == states.SUCCESS:
            result = note.task.result.model_validate(note.result or meta["result"])
            return handle_for(self._session, note, result)
        if note.is_collected:
            return await self._from_the_guest(note)
        deadline = note.deadline or math.inf
        if not stored and await is_overdue(self._redis, note.id, deadline, 2 * DEADLINE_GRACE):
            raise DeadlineExceeded(f"node {note.node} did not end {note.method} in time")
        if senders or not has_lasted("orphaned", ABSENCE_SECONDS):
            return _UNENDED

        if meta["status"] in states.READY_STATES:
            raise stored_error(meta["result"])
        if not note.method or claim == WITHDRAWN:
            raise Revoked(f"the process that began {self._id} ended before a node had taken it")
        node = await self._session.nodes.find(note.node)
        if not node and has_lasted("down", REJOIN_SECONDS):
            raise NodeUnavailable(f"node {note.node} is down; {note.method} may have begun")
        if node and claim not in (None, node.boot_id):
            if note.task in _COMMANDS:
                return await self._from_the_guest(note)
            raise NodeUnavailable(f"the node restarted during {note.method}")
        return _UNENDED

    async def _from_the_guest(self, note: Note) -> object:
        if note.task not in _COMMANDS:
            raise NotFound(f"the result of {self._id} was large, so only its sender has it")
        return await _process(self._session, note, note.id.partition(catalog.DETOUR)[0]).wait()


def _of_a_signature(meta: dict[str, Any]) -> object:
    if meta["status"] in states.PROPAGATE_STATES:
        raise stored_error(meta["result"])
    return meta["result"] if meta["status"] == states.SUCCESS else _UNENDED


def _process(session: Session, note: Note, process: str, pid: int | None = None) -> Process:
    return Process(session, note.node, ProcessRequest(sandbox=note.subject, process=process), pid)
