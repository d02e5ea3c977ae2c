"""Asking every node, through Redis, which layers it has used while a collection looked around."""

import asyncio
import json
from collections.abc import Awaitable, Callable
from contextlib import suppress
from typing import Any, Literal

from aenv_broker.errors import BrokerUnavailable, NodeUnavailable
from aenv_broker.records import NodeRecords

_QUESTION = "aenv:roll-call"
_QUESTION_SECONDS = 6 * 3600
_ANSWER_SECONDS = 120
_LISTEN_SECONDS, _POLL_SECONDS = 0.5, 0.1

Watch = Callable[[], Awaitable[set[str]]]
Round = Literal["begin", "end"]


class PinQuery:
    def __init__(self, redis: Any) -> None:
        self._redis = redis
        self._nodes = NodeRecords(redis)

    async def ask(self, collection: str, round_: Round) -> dict[str, list[str]]:
        """Each live node's layers: at the beginning, or at any time from then to the end."""
        question = f"{collection} {round_}"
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
            raise NodeUnavailable(f"node {newcomer} started during the collection; run it again")
        return answers

    async def dismiss(self) -> None:
        with suppress(BrokerUnavailable):
            await self._redis.delete(_QUESTION)

    async def answer(self, node: str, begin_watch: Watch, end_watch: Watch) -> None:
        """Answer for ever. The two are as those of `PinCounts`, for all of the node's workers."""
        answered = None
        while True:
            await asyncio.sleep(_LISTEN_SECONDS)
            with suppress(BrokerUnavailable):
                if (question := await self._redis.get(_QUESTION)) == answered:
                    continue
                previous, answered = answered, None
                collection, _, round_ = (question or "").partition(" ")
                held: set[str] | None = await end_watch()
                if round_ == "begin":
                    held = await begin_watch()
                elif previous != f"{collection} begin":
                    held = None
                if question:
                    key, layers = f"{_QUESTION}:{question}", None if held is None else list(held)
                    reply = self._redis.pipeline().hset(key, node, json.dumps(layers))
                    await reply.expire(key, _ANSWER_SECONDS).execute()
                answered = question
