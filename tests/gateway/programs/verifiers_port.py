"""Has verifiers start a server in a sandbox, and prints its URL and what it serves there."""

import asyncio
import socket

import httpx
from verifiers.v1.runtimes import E2BConfig, provision_runtime

look_up = socket.getaddrinfo  # not every resolver knows names under `localhost`
socket.getaddrinfo = lambda _, *rest, **options: look_up("127.0.0.1", *rest, **options)


async def main():
    async with provision_runtime(E2BConfig()) as runtime:
        await runtime.write("page", b"served")
        await runtime.run_background(["python3", "-m", "http.server", "8000"], {}, "/tmp/log")
        url = await runtime.expose(8000)
        for _ in range(120):
            if (reply := await asyncio.to_thread(httpx.get, f"{url}/page", timeout=60)).is_success:
                break
            await asyncio.sleep(1)
        print(url, reply.text)


asyncio.run(main())
