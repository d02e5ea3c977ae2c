"""Requests to one guest's envd, carried across whatever breaks the connection.

A request stays pending until it is answered, and is sent again on each new connection. envd makes
that safe. So a snapshot, a pause or a new VMM only delays a caller.
"""

import asyncio
import os
import secrets
import time
from collections.abc import AsyncGenerator, AsyncIterator, Awaitable, Callable
from contextlib import aclosing, asynccontextmanager, suppress
from itertools import count
from typing import Protocol

from aenv_broker.concurrency import excusing, start_task
from aenv_broker.errors import (
    AenvError,
    DeadlineExceeded,
    GuestError,
    GuestUnresponsive,
    as_aenv_error,
)
from aenv_broker.retry import doubling
from aenv_broker.rpc import Streams
from aenv_tasks.data_port import MAX_WAITING_SECONDS
from aenv_workers.guest import protocol
from aenv_workers.guest.protocol import FRAME_END, Field, Op, Reply, ReplyDecoder, encode_request

SILENCE_SECONDS = 60
"""How long a running guest may answer nothing at all while a request waits."""
BURST_BYTES = 4 << 20  # of junk: more than the longest reply, which is junk until it is whole
BYTES_PER_SECOND = 256 << 10

_DELIMITER_BYTES = 16  # a frame costs more to look at than its length says
_FRAMING_BYTES = 128  # at least the header and both delimiters
_UNTIMED_SHARE = 1 / 4  # of a deadline, so that a call that ends in good time reads no delay
_MAX_IN_FLIGHT = 2048  # fewer than the outcomes that envd remembers
_STALL_SECONDS = 20  # longer than any request asks envd to wait
_FIRST_HELLO_SECONDS, _HANDSHAKE_SECONDS = 1, 20
_FIRST_RETRY, _LAST_RETRY = 0.005, 0.2
_HOST_TROUBLE_SECONDS = 10  # for which a lack of descriptors, say, is given time to pass
_OVERSLEPT_SECONDS = 5
_SEED_BYTES = 32
_READ_BYTES = 64 << 10  # decoded in one turn of the event loop
_MAX_UNREAD_BYTES = 8 << 20  # of requests that nobody waits for any more
_RESENT_BYTES_PER_SECOND = 32 << 20

# All that a guest can do to a connection: refuse it, drop it, ignore it, or let its backlog fill.
_HANG_UPS = (ConnectionError, TimeoutError, BlockingIOError)

Connect = Callable[[], Awaitable[Streams]]


class Link(Protocol):
    """A `GuestLink`, or one that leads through it to another of the guest's roots."""

    account_lock: asyncio.Lock

    async def call(self, operation: Op, *fields: Field) -> Reply: ...


class GuestLink:
    def __init__(
        self, hostname: str = "", last_pid: int = 0, tunnel_ports: Callable[[], list[int]] = list
    ) -> None:
        """The first two are set at the first connection. By default the guest keeps its own."""
        self._identity = hostname, last_pid
        self._tunnel_ports = tunnel_ports
        self.account_lock = asyncio.Lock()
        """Held while the guest's accounts are being changed."""
        # A random start, so that no id repeats one that the guest saw from an earlier link.
        self._ids = count(secrets.randbits(62) + 1)
        self._pending: dict[int, tuple[bytes, asyncio.Future[Reply | AenvError]]] = {}
        self._pending_bytes = self._resent_bytes = 0
        self._junk = JunkAllowance()
        self._room = asyncio.Semaphore(_MAX_IN_FLIGHT)
        self._connection: asyncio.Task[None] | None = None
        self._connect: Connect | None = None
        self._writer: asyncio.StreamWriter | None = None
        self._identified: asyncio.Future[Reply | AenvError] | None = None
        self._last_heard = self._connected_at = 0.0
        self._closed: AenvError | None = None
        self._delayed_seconds: Callable[[], float] = float
        self._earlier_delays = 0.0
        self._suspended_at: float | None = time.monotonic()
        self._suspended_seconds = 0.0

    def open(self, connect: Connect, delayed_seconds: Callable[[], float] = float) -> None:
        """Keep a connection open from now on. Each new one resets the guest's clock and entropy.

        `delayed_seconds` counts the time that the host takes, which is not the guest's silence.
        """
        if delayed_seconds != self._delayed_seconds:  # it is on another machine
            self._earlier_delays = self._delays()
        if self._suspended_at is not None:
            self._suspended_seconds += time.monotonic() - self._suspended_at
        self._connect, self._delayed_seconds, self._suspended_at = connect, delayed_seconds, None
        if not self._closed and (not self._connection or self._connection.done()):
            self._last_heard, self._resent_bytes = time.monotonic(), 0
            if not self._identified or self._identified.done():
                self._identified = asyncio.get_running_loop().create_future()
            self._connection = start_task(self._stay_connected(connect))

    async def ready(self) -> None:
        """Wait until the guest has its identity."""
        if self._closed or not self._identified:
            raise self._closed or GuestError("the link was never opened")
        await self._await(self._identified)

    async def suspend(self) -> None:
        """Drop the connection. Requests wait, without running out of time, until `open`."""
        if connection := self._connection:
            self._connection, self._suspended_at = None, time.monotonic()
            connection.cancel()
            await asyncio.wait([connection])

    def close(self, cause: AenvError) -> None:
        self._closed = cause
        if self._connection:
            self._connection.cancel()
        self._fail_all(cause)

    async def call(self, operation: Op, *fields: Field) -> Reply:
        async with self._room:
            if self._closed:
                raise self._closed
            if self._connect and self._connection and self._connection.done():  # it gave up
                self.open(self._connect, self._delayed_seconds)
            request = next(self._ids)
            frame = encode_request(request, operation, *fields)
            answer = asyncio.get_running_loop().create_future()
            self._pending[request] = frame, answer
            self._pending_bytes += len(frame)
            try:
                self._send(frame)
                return await self._await(answer)
            finally:
                del self._pending[request]
                self._pending_bytes -= len(frame)

    @asynccontextmanager
    async def deadline(
        self, seconds: float, action: str, asked: float = 0, waited: Callable[[], float] = float
    ) -> AsyncIterator[None]:
        """For a wait on the guest, which was `asked` to take so long. What it `waited` is excused.

        The guest is blamed if it then ran for as long as it may be silent, and for longer than the
        host delayed it. Otherwise the failure is ours.
        """
        began, untimed = self._running_time(), max(asked, seconds * _UNTIMED_SHARE)
        delays_before: float | None = None

        def start_timing() -> None:
            nonlocal delays_before
            delays_before = self._delays()

        timer = asyncio.get_running_loop().call_later(untimed, start_timing)
        try:
            async with excusing(seconds, waited) as limit:
                yield
        except TimeoutError:
            if not limit.expired():
                raise
            delayed = self._delays() - (delays_before or 0)
            if self._running_time() - began - untimed - delayed >= max(SILENCE_SECONDS, delayed):
                raise GuestUnresponsive(f"the guest did not {action} in {seconds:.0f} s") from None
            raise DeadlineExceeded(f"the guest was held up, and did not {action} in time") from None
        finally:
            timer.cancel()

    def _running_time(self) -> float:
        """A clock that stands still while the link is suspended."""
        return (self._suspended_at or time.monotonic()) - self._suspended_seconds

    def _delays(self) -> float:
        return self._earlier_delays + self._delayed_seconds()

    def _fail_all(self, cause: AenvError) -> None:
        for answer in (self._identified, *(answer for _, answer in self._pending.values())):
            _settle(answer, cause)

    def _send(self, frame: bytes) -> None:
        if self._writer and not self._writer.is_closing():
            self._writer.write(frame)
            # A guest can answer requests without reading them, since it can guess their ids.
            unread = self._writer.transport.get_write_buffer_size() - self._pending_bytes
            if unread > _MAX_UNREAD_BYTES:
                self._writer.transport.abort()

    async def _await(self, answer: asyncio.Future[Reply | AenvError]) -> Reply:
        asked, delays_before = time.monotonic(), None
        while not answer.done():
            silence = time.monotonic() - max(asked, self._last_heard) if self._connection else 0
            if silence < _STALL_SECONDS:
                delays_before = None
            else:  # and only now, as it is slow to read
                delays = self._delays()
                delays_before = delays if delays_before is None else delays_before
                if (excused := delays - delays_before) >= MAX_WAITING_SECONDS:
                    raise DeadlineExceeded(f"the host has held the guest up for {excused:.0f} s")
                silence -= excused
            if silence >= SILENCE_SECONDS:
                raise GuestUnresponsive(f"the guest has answered nothing for {SILENCE_SECONDS} s")
            stalled = min(silence, time.monotonic() - self._connected_at) >= _STALL_SECONDS
            if stalled and self._writer:  # the fault may be the VMM's, so try a new connection
                self._writer.transport.abort()
            seconds = min(max(SILENCE_SECONDS - silence, 1), _STALL_SECONDS)
            overslept_at = time.monotonic() + seconds + _OVERSLEPT_SECONDS
            await asyncio.wait([answer], timeout=seconds)
            if time.monotonic() > overslept_at:  # we stood still, and could not have heard it
                asked = time.monotonic()
        if isinstance(outcome := answer.result(), AenvError):
            raise outcome
        return outcome

    async def _stay_connected(self, connect: Connect) -> None:
        """A failure of our own ends it, and the requests that wait. The next starts it again."""
        delays, give_up_at = doubling(_FIRST_RETRY, _LAST_RETRY), None
        began = time.monotonic()
        while True:
            patience = min(_FIRST_HELLO_SECONDS + time.monotonic() - began, _HANDSHAKE_SECONDS)
            try:
                with suppress(*_HANG_UPS):
                    await self._converse(connect, patience)
                give_up_at = None
            except GuestError as error:
                _settle(self._identified, error)
            except Exception as error:  # noqa: BLE001
                self._last_heard = now = time.monotonic()  # the silence is not the guest's
                give_up_at = give_up_at or now + _HOST_TROUBLE_SECONDS
                if now >= give_up_at or not isinstance(error, OSError):
                    return self._fail_all(as_aenv_error(error))
            # Hanging up must not be a cheap way to make us send everything again.
            resent, self._resent_bytes = self._resent_bytes, 0
            await asyncio.sleep(next(delays) + resent / _RESENT_BYTES_PER_SECOND)

    async def _converse(self, connect: Connect, patience: float) -> None:
        """Just after a restore, Firecracker's guest may forget a connection without closing it."""
        async with asyncio.timeout(patience):
            reader, writer = await connect()
        try:
            async with aclosing(_replies(reader, self._junk)) as replies:
                async with asyncio.timeout(_HANDSHAKE_SECONDS):
                    _settle(self._identified, await self._handshake(replies, writer, patience))
                self._writer, self._connected_at = writer, time.monotonic()
                writer.write(b"".join(frame for frame, _ in self._pending.values()))
                self._resent_bytes = self._pending_bytes
                async for reply in replies:
                    if (pending := self._pending.get(reply.request)) and not pending[1].done():
                        self._last_heard = time.monotonic()
                        self._junk.refund(reply)
                        pending[1].set_result(reply)
        finally:
            self._writer = None
            writer.transport.abort()

    async def _handshake(
        self, replies: AsyncIterator[Reply], writer: asyncio.StreamWriter, patience: float
    ) -> Reply:
        """Firecracker may accept a connection and then drop it, so nothing else is sent before."""

        async def ask(operation: Op, *fields: Field) -> Reply:
            request = next(self._ids)
            writer.write(encode_request(request, operation, *fields))
            async for reply in replies:
                if reply.request == request:
                    return reply
            raise ConnectionResetError

        async with asyncio.timeout(patience):
            version = (await ask(Op.HELLO)).number()
        if version != protocol.VERSION:
            raise GuestError(f"the guest's envd speaks protocol {version}, which is unknown here")
        fresh, ports = (time.time_ns(), os.urandom(_SEED_BYTES)), self._tunnel_ports()
        identified = await ask(Op.IDENTIFY, *fresh, *self._identity, len(ports), *ports)
        if identified.error:
            raise GuestError(f"the guest refused its clock or entropy: errno {identified.error}")
        self._identity = "", 0
        return identified


class JunkAllowance:
    """A limit on how much of the host's time a guest can waste with bytes that answer nothing.

    A token bucket: all that arrives is charged, and what proves to be an answer is refunded.
    """

    def __init__(self) -> None:
        self._balance: float = BURST_BYTES
        self._refilled_at = time.monotonic()
        self._was_full = False

    def charge(self, received: bytes) -> None:
        now = time.monotonic()
        earned, self._refilled_at = (now - self._refilled_at) * BYTES_PER_SECOND, now
        cost = len(received) + _DELIMITER_BYTES * received.count(FRAME_END)
        self._balance = min(self._balance + earned, BURST_BYTES) - cost
        self._was_full = len(received) == _READ_BYTES

    def refund(self, answer: Reply) -> None:
        self._balance += 2 * answer.remaining + _FRAMING_BYTES  # every byte may have been escaped

    async def wait(self) -> None:
        """Until more may be read. After a full read, the other guests have a turn first."""
        if self._balance < 0 or self._was_full:
            repaid_at = self._refilled_at - self._balance / BYTES_PER_SECOND
            await asyncio.sleep(repaid_at - time.monotonic())


async def _replies(
    reader: asyncio.StreamReader, junk: JunkAllowance
) -> AsyncGenerator[Reply, None]:
    decoder = ReplyDecoder()
    while True:
        await junk.wait()
        if not (received := await reader.read(_READ_BYTES)):
            return
        junk.charge(received)
        for reply in decoder.feed(received):
            yield reply


def _settle(answer: asyncio.Future[Reply | AenvError] | None, outcome: Reply | AenvError) -> None:
    if answer and not answer.done():
        answer.set_result(outcome)
