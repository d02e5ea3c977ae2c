"""The far end of a link, played by a test."""

import asyncio
import socket
from contextlib import suppress

from aenv_workers.guest.link import GuestLink
from aenv_workers.guest.protocol import Op, ReplyDecoder, encode_request

HANDSHAKE = {Op.HELLO: (1,), Op.IDENTIFY: ()}


# A reply is framed as a request is, with the error number in place of the operation.
def encode_reply(request, *fields, error=0):
    return encode_request(request, error, *fields)


async def requests(reader):
    """The id and the operation of each."""
    decoder = ReplyDecoder()
    while received := await reader.read(65536):
        for request in decoder.feed(received):
            yield request.request, request.error


async def shake_hands(reader, writer):
    """Returns the id of the last request."""
    async for request, operation in requests(reader):
        writer.write(encode_reply(request, *HANDSHAKE[operation]))
        if operation == Op.IDENTIFY:
            return request
    raise ConnectionResetError


def linked_to(guest, use, delayed_seconds=float):
    """Run `use(link)`, with `guest(reader, writer)` serving each of the link's connections."""

    async def serve(connection):
        reader, writer = await asyncio.open_unix_connection(sock=connection)
        with suppress(OSError):
            await guest(reader, writer)
        writer.close()

    async def main():
        guests = []

        async def connect():
            ours, theirs = socket.socketpair()
            guests.append(asyncio.create_task(serve(theirs)))
            return await asyncio.open_unix_connection(sock=ours)

        link = GuestLink()
        link.open(connect, delayed_seconds)
        async with asyncio.timeout(20):
            await link.ready()
            return await use(link)

    return asyncio.run(main())


def against(answers, use, delayed_seconds=float):
    """The guest answers only these operations: with these fields, or with this error number."""
    answers = HANDSHAKE | answers

    async def guest(reader, writer):
        async for request, operation in requests(reader):
            if isinstance(answer := answers.get(operation), int):
                writer.write(encode_reply(request, error=answer))
            elif answer is not None:
                writer.write(encode_reply(request, *answer))

    return linked_to(guest, use, delayed_seconds)
