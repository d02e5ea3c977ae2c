"""Sending tasks, and seeing each one through to a result or an error.

All of a client's operation ids share a prefix, so one subscription brings every result. Whatever
that misses, a check once a second finds: a lost message, a lost result, a dead node, a deadline.
"""

import asyncio
import json
import secrets
import time
from collections import defaultdict
from collections.abc import AsyncIterator, Sequence
from concurrent.futures import Future
from contextlib import asynccontextmanager, suppress
from dataclasses import replace
from itertools import count
from typing import Any

from celery import Celery, states
from pydantic import ValidationError
from redis import RedisError

from aenv_broker import errors
from aenv_broker.app import PROGRESS, RESULT_PREFIX, WITHDRAWN, claim_key, claim_seconds, is_overdue
from aenv_broker.concurrency import cancel_all, start_task
from aenv_broker.connection import SOCKET_TIMEOUT, reaching_redis
from aenv_broker.errors import (
    AenvError,
    BrokerUnavailable,
    DeadlineExceeded,
    NoCapacity,
    NoCompatibleNode,
    NodeUnavailable,
    NoNetwork,
    SandboxMoved,
    SnapshotLost,
)
from aenv_broker.models import NodeInfo
from aenv_broker.records.clock import BRIEF_SECONDS
from aenv_broker.tracing import note_send
from aenv_client._transport.notes import note_key
from aenv_client._transport.outbox import Outbox, SentTask
from aenv_client._transport.routing import Router
from aenv_client._transport.timeouts import OUTAGE_SECONDS
from aenv_client.operation import OPERATION_PREFIX

_BULKY_BYTES = 16 << 10
_CHECK_SECONDS = 1
_FAILING_CHECK_SECONDS = 5
_LAST_RESEND_SECONDS = 30
DEADLINE_GRACE = 5  # lets the node report the deadline itself, and say more


class NotBegun(NodeUnavailable):
    """The node is down, and will not do it even if it comes back."""


class Dispatcher:
    """`send` may be called from any thread. The rest runs on the client's loop."""

    def __init__(self, app: Celery, redis: Any, router: Router) -> None:
        self._router = router
        self._check_now = asyncio.Event()
        self._redis = redis
        self._prefix = f"{OPERATION_PREFIX}{secrets.token_hex(8)}-"
        self.sender = f"aenv:sender:{self._prefix}"
        self._outbox = Outbox(app, self.sender)
        self._listening: Any = None
        self._numbers = count(1)
        self._open: dict[str, SentTask] = {}
        self._bulky: list[SentTask] = []
        self._brief: list[SentTask] = []

    def next_id(self) -> str:
        return f"{self._prefix}{next(self._numbers)}"

    def has_made(self, operation: str) -> bool:
        return operation.startswith(self._prefix)

    @asynccontextmanager
    async def expecting(self, operation: str) -> AsyncIterator[None]:
        """For one whose id has another prefix. If this fails, the check finds its result."""

        async def tell(command: str) -> None:
            if (connection := self._listening) and connection.is_connected:
                with suppress(RedisError):
                    await connection.send_command(
                        command, RESULT_PREFIX + operation, check_health=False
                    )

        await tell("SUBSCRIBE")
        try:
            yield
        finally:
            await tell("UNSUBSCRIBE")

    def send(self, sent: SentTask) -> Future[None]:
        """The future ends once the task is on its queue, or cannot be put there."""

        def fail_if_unsent(published: Future[None]) -> None:
            if error := published.exception():
                self._loop.call_soon_threadsafe(self._fail, sent, errors.as_aenv_error(error))

        note_send(sent.id, sent.subject)
        self._open[sent.id] = sent
        (published := self._outbox.put(sent)).add_done_callback(fail_if_unsent)
        return published

    async def start(self) -> None:
        self._loop = asyncio.get_running_loop()
        subscription = await self._subscribe()
        self._outbox.start()
        self._tasks = [start_task(self._listen(subscription)), start_task(self._watch())]

    async def stop(self) -> None:
        await cancel_all(self._tasks)
        self._outbox.close()
        await asyncio.sleep(0)  # for the errors of what it could not send
        with suppress(BrokerUnavailable):
            await self._drop_bulky_results()
        for sent in list(self._open.values()):
            self._fail(sent, errors.IllegalState("the fleet was closed; the operation carries on"))

    async def revoke(self, operation: str) -> None:
        chosen = [sent for sent in list(self._open.values()) if sent.operation.id == operation]
        for sent, withdrawn in zip(chosen, await self._withdraw(chosen), strict=True):
            if withdrawn:
                self._fail(sent, errors.Revoked(f"{sent.task.method} was revoked before it began"))

    async def _withdraw(self, tasks: Sequence[SentTask]) -> list[bool]:
        """Make sure that no node begins them. Returns, for each, whether none had."""
        pipeline = self._redis.pipeline(transaction=False)
        for sent in tasks:
            seconds = claim_seconds(sent.deadline - time.time())
            pipeline.set(claim_key(sent.id), WITHDRAWN, nx=True, ex=seconds).get(claim_key(sent.id))
        return [claim == WITHDRAWN for claim in (await pipeline.execute())[1::2]]

    async def _subscribe(self) -> Any:
        subscription = self._redis.pubsub()
        try:
            with reaching_redis():
                await subscription.subscribe(self.sender)
                await subscription.psubscribe(f"{RESULT_PREFIX}{self._prefix}*")
                for _ in range(2):
                    if not await subscription.get_message(timeout=SOCKET_TIMEOUT):
                        raise BrokerUnavailable("Redis is unavailable: it did not answer in time")
        except BaseException:
            await subscription.aclose()
            raise
        return subscription

    async def _listen(self, subscription: Any) -> None:
        self._listening = subscription.connection
        try:
            while True:
                try:
                    with reaching_redis():  # it subscribes again whenever it reconnects
                        message = await subscription.get_message(True, timeout=SOCKET_TIMEOUT)
                except BrokerUnavailable:
                    self._listening = None
                    await asyncio.sleep(_CHECK_SECONDS / 4)
                else:
                    self._listening = subscription.connection
                    if message:
                        self._receive(message["data"])
        finally:
            await subscription.aclose()

    def _receive(self, stored: str) -> None:
        meta = json.loads(stored)
        if not (sent := self._open.get(meta["task_id"])):
            return
        if len(stored) > _BULKY_BYTES and sent.task.lane == "exec" and not sent.is_pinned:
            self._bulky.append(sent)
        try:
            self._settle(sent, meta)
        except Exception as error:  # noqa: BLE001
            self._fail(sent, errors.as_aenv_error(error))

    def _settle(self, sent: SentTask, meta: dict[str, Any]) -> None:
        if meta["status"] == PROGRESS:
            sent.operation.progress = meta["result"]
            sent.report(meta["result"])
        elif meta["status"] == states.SUCCESS:
            try:
                result = sent.task.result.model_validate(meta["result"])
            except ValidationError as error:
                self._fail(sent, AenvError(f"the node's result is not understood: {error}"))
            else:
                self._succeed(sent, result)
        elif meta["status"] in states.READY_STATES:
            failure = stored_error(meta["result"])
            may_work_elsewhere = isinstance(failure, SandboxMoved | NoCapacity | NoNetwork)
            if not (may_work_elsewhere and sent.may_detour):
                self._fail(sent, failure)
            elif not sent.refusal:
                sent.refusal = failure
                self._check_now.set()

    def _succeed(self, sent: SentTask, result: Any) -> None:
        sent.operation._succeed(sent.convert(result))
        if self._open.pop(sent.id, None) and sent.is_brief:
            self._brief.append(sent)

    def _fail(self, sent: SentTask, error: AenvError) -> None:
        self._open.pop(sent.id, None)
        sent.operation._fail(error)

    async def _watch(self) -> None:
        last_contact = time.monotonic()
        while True:
            with suppress(TimeoutError):
                async with asyncio.timeout(_CHECK_SECONDS):
                    await self._check_now.wait()
            self._check_now.clear()
            try:
                await self._drop_bulky_results()
                await self._check_open_operations()
                last_contact = time.monotonic()
            except Exception as error:  # noqa: BLE001 (it ends every wait, so it must go on)
                cause = errors.as_aenv_error(error)
                is_outage = isinstance(cause, BrokerUnavailable)
                patience = OUTAGE_SECONDS if is_outage else _FAILING_CHECK_SECONDS
                for sent in list(self._open.values()):
                    if time.monotonic() - max(last_contact, sent.sent_at) > patience:
                        self._fail(sent, cause)

    async def _drop_bulky_results(self) -> None:
        """Once they have arrived, so that neither output nor a batch's calls pile up in Redis."""
        tasks, self._bulky, brief, self._brief = self._bulky, [], self._brief, []
        transaction = self._redis.pipeline()
        for sent in tasks:
            transaction.unlink(RESULT_PREFIX + sent.id)
            if sent.part_of:
                note = sent.note(self.sender, is_collected=True)
                transaction.execute_command(*note.command(sent.part_of))
        for sent in brief:
            for key in (
                RESULT_PREFIX + sent.id,
                claim_key(sent.id),
                note_key(sent.part_of or sent.id),
            ):
                transaction.expire(key, BRIEF_SECONDS)
        await transaction.execute()

    async def _check_open_operations(self) -> None:
        tasks = list(self._open.values())
        nodes = await self._router.liveness.look(sent.node for sent in tasks)
        if not tasks:
            return
        queues = list({sent.queue.name for sent in tasks})
        transaction = self._redis.pipeline()
        transaction.mget(claim_key(sent.id) for sent in tasks)
        transaction.mget(RESULT_PREFIX + sent.id for sent in tasks)
        for queue in queues:
            transaction.llen(queue)
        claims, results, *lengths = await transaction.execute()
        busy = {queue for queue, length in zip(queues, lengths, strict=True) if length}

        stranded = defaultdict(list)
        for sent, claim, stored in zip(tasks, claims, results, strict=True):
            if stored:
                self._receive(stored)
            if sent.id not in self._open:
                continue
            if sent.refusal:
                await self._redirect(sent, sent.refusal)
            elif node := nodes.get(sent.node):
                await self._resend_if_lost(sent, node, claim, sent.queue.name in busy)
            else:
                stranded[sent.node, sent.task, sent.subject, sent.may_detour].append(sent)
        for alike in stranded.values():
            await self._reroute_from_dead_node(alike)

    async def _resend_if_lost(
        self, sent: SentTask, node: NodeInfo, claim: str | None, busy: bool
    ) -> None:
        """Its node is up. While its queue is `busy`, a task is likely just waiting there."""
        if await is_overdue(self._redis, sent.id, sent.deadline, DEADLINE_GRACE):
            late = DeadlineExceeded(f"node {sent.node} did not end {sent.task.method} in time")
            return self._fail(sent, late)
        patience = _LAST_RESEND_SECONDS if busy and not claim else sent.resend_after
        if sent.in_outbox or time.monotonic() - sent.sent_at < patience:
            return None
        if isinstance(outcome := await self._router.created(sent.request), AenvError):
            self._fail(sent, outcome)
        elif outcome:
            if sent.part_of:
                note = sent.note(self.sender, result=outcome.model_dump(mode="json"))
                await self._redis.execute_command(*note.command(sent.part_of))
            self._succeed(sent, outcome)
        elif claim != node.boot_id:
            sent.resend_after = min(2 * sent.resend_after, _LAST_RESEND_SECONDS)
            self._outbox.put(sent)
        return None

    async def _redirect(self, sent: SentTask, refusal: AenvError) -> None:
        other = None
        if isinstance(refusal, SandboxMoved):
            other = await self._router.follow(sent.request, sent.node) or sent.node
        else:
            with suppress(NoCapacity, NodeUnavailable, errors.InvalidRequest):
                other = await self._router.roomier_than(sent.node, sent.task, sent.request)
        self._detour(sent, other) if other else self._fail(sent, refusal)

    async def _reroute_from_dead_node(self, alike: list[SentTask]) -> None:
        """They ask the same of a node that has no lease."""
        first, obstacle = alike[0], None
        other: str | AenvError | None = None
        give_up = first.node in self._router.liveness.dead
        try:
            if first.may_detour:
                other = await self._router.instead_of(first.node, first.task, first.request)
        except (NoCapacity, NoCompatibleNode) as error:
            obstacle = error
        except SnapshotLost as error:
            other = error
        except (NodeUnavailable, errors.NotFound, errors.InvalidRequest):
            pass
        if not (other or give_up):
            return
        for sent, withdrawn in zip(alike, await self._withdraw(alike), strict=True):
            if isinstance(other, AenvError):
                self._fail(sent, other)
            elif other and (withdrawn or sent.task.repeatable):
                self._detour(sent, other)
            elif give_up:
                self._fail(sent, _node_down(sent, withdrawn, obstacle))

    def _detour(self, sent: SentTask, node: str) -> None:
        if self._open.pop(sent.id, None):
            again = replace(sent, node=node, detours=(sent.detours or 0) + 1, refusal=None)
            self._open[again.id] = again
            self._outbox.put(again)


def _node_down(sent: SentTask, withdrawn: bool, obstacle: AenvError | None) -> AenvError:
    began = "did not begin" if withdrawn else "may have begun"
    account = f"node {sent.node} is down; {sent.task.method} {began}"
    if obstacle:
        return type(obstacle)(f"{account}: {obstacle}")
    return NotBegun(account) if withdrawn else NodeUnavailable(account)


def stored_error(stored: dict[str, Any]) -> AenvError:
    """From Celery's form of an exception, without importing whatever it names."""
    name = stored["exc_type"]
    kind = errors.Revoked if name == "TaskRevokedError" else getattr(errors, name, None)
    message = " ".join(map(str, stored["exc_message"]))
    if isinstance(kind, type) and issubclass(kind, AenvError):
        return kind(message)
    return AenvError(f"{name}: {message}")
