"""Asking every node, through Redis, which layers it has used while a collection looked around."""

import asyncio
import json
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager, suppress
from typing import Any

from aenv_broker.concurrency import cancel_all, start_task
from aenv_broker.errors import BrokerUnavailable, NodeUnavailable
from aenv_broker.models import new_id
from aenv_broker.records import NodeRecords
from aenv_workers.system.background import every

_QUESTION = "aenv:roll-call"
_QUESTION_SECONDS, _RENEWAL_SECONDS = 600, 30
_ANSWER_SECONDS = 120
_LISTEN_SECONDS, _POLL_SECONDS = 0.5, 0.1
_BEGIN, _BEGIN_THOROUGHLY, _END = "begin", "begin thoroughly", "end"

Answers = dict[str, list[str]]
"""Each live node's layers."""


class Newcomer(NodeUnavailable):
    """A node started during the watch, and cannot say what it used before."""


class PinQuery:
    def __init__(self, redis: Any) -> None:
        self._redis = redis
        self._nodes = NodeRecords(redis)
        self._watch = ""

    @asynccontextmanager
    async def watching(self, *, is_thorough: bool) -> AsyncIterator[Answers]:
        """Yields what they use now. If it `is_thorough`, they first let go of what is a cache."""

        async def renew() -> None:
            await self._redis.expire(_QUESTION, _QUESTION_SECONDS)

        self._watch, renewing = new_id("watch"), start_task(every(_RENEWAL_SECONDS, renew))
        try:
            yield await self._ask(_BEGIN_THOROUGHLY if is_thorough else _BEGIN)
        finally:
            await cancel_all([renewing])
            with suppress(BrokerUnavailable):
                await self._redis.delete(_QUESTION)

    async def end(self) -> Answers:
        """What they have used at any time of the watch."""
        return await self._ask(_END)

    async def answer(
        self,
        node: str,
        begin_watch: Callable[[bool], Awaitable[set[str]]],
        end_watch: Callable[[], Awaitable[set[str]]],
    ) -> None:
        """Answer for ever. The two are as those of `PinCounts`, for all of the node's workers."""
        answered: str | None = None
        while True:
            await asyncio.sleep(_LISTEN_SECONDS)
            with suppress(BrokerUnavailable):
                if (question := await self._redis.get(_QUESTION)) == answered:
                    continue
                previous, answered = answered or "", None
                watch, _, round_ = (question or "").partition(" ")
                held: set[str] | None = await end_watch()
                if round_.startswith(_BEGIN):
                    held = await begin_watch(round_ == _BEGIN_THOROUGHLY)
                elif not previous.startswith(f"{watch} {_BEGIN}"):
                    held = None
                if question:
                    key, layers = f"{_QUESTION}:{question}", None if held is None else list(held)
                    reply = self._redis.pipeline().hset(key, node, json.dumps(layers))
                    await reply.expire(key, _ANSWER_SECONDS).execute()
                answered = question

    async def _ask(self, round_: str) -> Answers:
        question = f"{self._watch} {round_}"
        deadline = asyncio.get_running_loop().time() + _ANSWER_SECONDS
        await self._redis.set(_QUESTION, question, ex=_QUESTION_SECONDS)
        while True:
            live = {node.id for node in await self._nodes.all()}
            silent = live.difference(await self._redis.hkeys(f"{_QUESTION}:{question}"))
            if await self._redis.get(_QUESTION) != question:
                raise BrokerUnavailable("Redis lost its data during the collection")
            if not silent:
                break
            if asyncio.get_running_loop().time() > deadline:
                raise NodeUnavailable(f"node {min(silent)} does not say which layers it uses")
            await asyncio.sleep(_POLL_SECONDS)
        stored = await self._redis.hgetall(f"{_QUESTION}:{question}")
        await self._redis.delete(f"{_QUESTION}:{question}")
        answers = {node: json.loads(answer) for node, answer in stored.items()}
        if newcomer := next((node for node, held in answers.items() if held is None), None):
            raise Newcomer(f"node {newcomer} started during the collection; run it again")
        return answers
