"""Sending tasks, and seeing each one through to a result or an error.

All of a client's operation ids share a prefix, so one subscription brings every result. Whatever
that misses, a check once a second finds: a lost message, a lost result, a dead node, a deadline.
"""

import asyncio
import json
import logging
import secrets
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field, replace
from itertools import count
from typing import Any

from celery import Celery, states
from pydantic import ValidationError

from aenv_broker import errors
from aenv_broker.app import PROGRESS, RESULT_PREFIX, node_queue
from aenv_broker.claims import WITHDRAWN, claim_key, claim_seconds
from aenv_broker.connection import SOCKET_TIMEOUT, reaching_redis
from aenv_broker.errors import (
    AenvError,
    BrokerUnavailable,
    DeadlineExceeded,
    NoCapacity,
    NoCompatibleNode,
    NodeUnavailable,
    SandboxMoved,
)
from aenv_broker.models import NodeInfo
from aenv_broker.records import NodeRecords
from aenv_broker.schema import Request
from aenv_client._operation import Operation
from aenv_client._routing import Router
from aenv_tasks.catalog import DETOUR, Task

log = logging.getLogger(__name__)

OUTAGE_SECONDS = 20
"""How long an open operation waits for Redis to come back."""

_BULKY_BYTES = 16 << 10
_CHECK_SECONDS = 1
_FIRST_RESEND_SECONDS = 3
_ABSENCE_SECONDS = 4  # for which a node may have no lease, as after a restart of Redis
_MAX_DETOURS = 4
_DEADLINE_GRACE = 5  # lets the node report the deadline itself, and say more


@dataclass
class Sent:
    operation: Operation[Any]
    task: Task[Any, Any]
    request: Request
    node: str
    deadline: float
    convert: Callable[[Any], Any]
    report: Callable[[str], None] = lambda _: None
    detours: int | None = 0
    """How often it has been sent to another node, or None if it must not be."""
    sent_at: float = field(default_factory=time.monotonic)
    resend_after: float = _FIRST_RESEND_SECONDS
    absent_since: float | None = None
    bounced: AenvError | None = None

    @property
    def id(self) -> str:
        """Of its task. Each detour has its own, as the first node may yet see the earlier one."""
        return f"{self.operation.id}{DETOUR}{self.detours}" if self.detours else self.operation.id


class Dispatcher:
    """`send` may be called from any thread. The rest runs on the client's loop."""

    def __init__(self, app: Celery, redis: Any, router: Router) -> None:
        self._app: Any = app
        self._router = router
        self._nudge = asyncio.Event()
        self._redis = redis
        self._nodes = NodeRecords(redis)
        self._prefix = f"op-{secrets.token_hex(8)}-"
        self._numbers = count(1)
        self._open: dict[str, Sent] = {}
        self._bulky: list[str] = []

    def next_id(self) -> str:
        return f"{self._prefix}{next(self._numbers)}"

    def send(self, sent: Sent) -> None:
        self._open[sent.id] = sent
        try:
            self._publish(sent)
        except BrokerUnavailable as error:
            self._fail(sent, error)

    async def start(self) -> None:
        subscription = await self._subscribe()
        self._tasks = [
            asyncio.create_task(self._listen(subscription)),
            asyncio.create_task(self._watch()),
        ]

    async def stop(self) -> None:
        for task in self._tasks:
            task.cancel()
        await asyncio.wait(self._tasks)
        with suppress(BrokerUnavailable):
            await self._drop_bulky_results()
        for sent in list(self._open.values()):
            self._fail(sent, errors.IllegalState("the fleet was closed; the operation carries on"))

    async def revoke(self, operation: str) -> None:
        for sent in [sent for sent in list(self._open.values()) if sent.operation.id == operation]:
            if await self._withdraw(sent):
                self._fail(sent, errors.Revoked(f"{sent.task.method} was revoked before it began"))

    async def _withdraw(self, sent: Sent) -> bool:
        """Make sure that no node begins it, if none has."""
        seconds = claim_seconds(sent.deadline - time.time())
        with reaching_redis():
            return bool(await self._redis.set(claim_key(sent.id), WITHDRAWN, nx=True, ex=seconds))

    def _publish(self, sent: Sent) -> None:
        about = getattr(sent.request, "sandbox", None) or getattr(sent.request, "snapshot", "")
        with reaching_redis():
            self._app.send_task(
                sent.task.name,
                # As text, which kombu leaves alone; it revives objects from some dictionaries.
                args=(sent.request.model_dump_json(), sent.deadline),
                argsrepr=about,  # all that Flower shows, as a command may hold secrets
                task_id=sent.id,
                queue=node_queue(sent.node, sent.task.lane),
                add_to_parent=False,
            )
        sent.sent_at = time.monotonic()

    async def _subscribe(self) -> Any:
        subscription = self._redis.pubsub()
        try:
            with reaching_redis():
                await subscription.psubscribe(f"{RESULT_PREFIX}{self._prefix}*")
                if not await subscription.get_message(timeout=SOCKET_TIMEOUT):
                    raise BrokerUnavailable("Redis is unavailable: it did not answer in time")
        except BaseException:
            await subscription.aclose()
            raise
        return subscription

    async def _listen(self, subscription: Any) -> None:
        try:
            while True:
                try:
                    with reaching_redis():  # it subscribes again whenever it reconnects
                        message = await subscription.get_message(True, timeout=SOCKET_TIMEOUT)
                except BrokerUnavailable:
                    await asyncio.sleep(_CHECK_SECONDS / 4)
                else:
                    if message:
                        self._receive(message["data"])
        finally:
            await subscription.aclose()

    def _receive(self, stored: str) -> None:
        meta = json.loads(stored)
        if not (sent := self._open.get(meta["task_id"])):
            return
        if len(stored) > _BULKY_BYTES:
            self._bulky.append(RESULT_PREFIX + sent.id)
        if meta["status"] == PROGRESS:
            sent.operation.progress = meta["result"]
            sent.report(meta["result"])
        elif meta["status"] == states.SUCCESS:
            try:
                result = sent.task.result.model_validate(meta["result"])
            except ValidationError as error:
                self._fail(sent, AenvError(f"the node's result is not understood: {error}"))
            else:
                self._open.pop(sent.id, None)
                sent.operation._succeed(sent.convert(result))
        elif meta["status"] in states.READY_STATES:
            failure = _stored_error(meta["result"])
            if not isinstance(failure, SandboxMoved) or not _may_detour(sent):
                self._fail(sent, failure)
            elif not sent.bounced:
                sent.bounced = failure
                self._nudge.set()

    def _fail(self, sent: Sent, error: AenvError) -> None:
        self._open.pop(sent.id, None)
        sent.operation._fail(error)

    async def _watch(self) -> None:
        last_contact = time.monotonic()
        while True:
            with suppress(TimeoutError):
                async with asyncio.timeout(_CHECK_SECONDS):
                    await self._nudge.wait()
            self._nudge.clear()
            try:
                await self._drop_bulky_results()
                await self._check_slow_operations()
                last_contact = time.monotonic()
            except BrokerUnavailable as error:
                for sent in list(self._open.values()):
                    sent.absent_since = None
                    if time.monotonic() - max(last_contact, sent.sent_at) > OUTAGE_SECONDS:
                        self._fail(sent, error)
            except Exception:  # this task is what ends every wait, so it must not end itself
                log.exception("cannot check the open operations")

    async def _drop_bulky_results(self) -> None:
        """Once they have arrived, so that commands' output does not pile up in Redis."""
        keys, self._bulky = self._bulky, []
        if keys:
            with reaching_redis():
                await self._redis.unlink(*keys)

    async def _check_slow_operations(self) -> None:
        slow = list(self._open.values())
        if not slow:
            return
        nodes = {node: await self._nodes.find(node) for node in {sent.node for sent in slow}}
        transaction = self._redis.pipeline()
        transaction.mget(claim_key(sent.id) for sent in slow)
        transaction.mget(RESULT_PREFIX + sent.id for sent in slow)
        with reaching_redis():
            claims, results = await transaction.execute()
        for sent, claim, stored in zip(slow, claims, results, strict=True):
            if stored:
                self._receive(stored)
            if sent.id in self._open:
                await self._chase(sent, nodes[sent.node], claim)

    async def _chase(self, sent: Sent, node: NodeInfo | None, claim: str | None) -> None:
        now, method = time.monotonic(), sent.task.method
        sent.absent_since = None if node else sent.absent_since or now
        if sent.bounced:
            await self._detour(
                sent, await self._router.follow(sent.request, sent.node) or sent.node
            )
        elif sent.absent_since:
            await self._go_round(sent, give_up=now - sent.absent_since >= _ABSENCE_SECONDS)
        elif time.time() > sent.deadline + _DEADLINE_GRACE:
            self._fail(sent, DeadlineExceeded(f"node {sent.node} did not end {method} in time"))
        elif node and claim != node.boot_id and now - sent.sent_at >= sent.resend_after:
            sent.resend_after *= 2
            await asyncio.to_thread(self._publish, sent)

    async def _go_round(self, sent: Sent, *, give_up: bool) -> None:
        """Its node is down."""
        obstacle = other = None
        try:
            if _may_detour(sent):
                other = await self._router.instead_of(sent.node, sent.task, sent.request)
        except (NoCapacity, NoCompatibleNode) as error:
            obstacle = error
        except (NodeUnavailable, errors.NotFound):
            pass
        if not (other or give_up):
            return
        withdrawn = await self._withdraw(sent)
        if other and (withdrawn or sent.task.repeatable):
            await self._detour(sent, other)
        elif give_up:
            began = "did not begin" if withdrawn else "may have begun"
            account = f"node {sent.node} is down; {sent.task.method} {began}"
            self._fail(
                sent,
                type(obstacle)(f"{account}: {obstacle}") if obstacle else NodeUnavailable(account),
            )

    async def _detour(self, sent: Sent, node: str) -> None:
        if self._open.pop(sent.id, None):
            detours = (sent.detours or 0) + 1
            again = replace(sent, node=node, detours=detours, absent_since=None, bounced=None)
            self._open[again.id] = again
            await asyncio.to_thread(self._publish, again)


def _may_detour(sent: Sent) -> bool:
    return sent.detours is not None and sent.detours < _MAX_DETOURS


def _stored_error(stored: dict[str, Any]) -> AenvError:
    """From Celery's form of an exception, without importing whatever it names."""
    kind = getattr(errors, stored["exc_type"], None)
    message = " ".join(map(str, stored["exc_message"]))
    if isinstance(kind, type) and issubclass(kind, AenvError):
        return kind(message)
    return AenvError(f"{stored['exc_type']}: {message}")
