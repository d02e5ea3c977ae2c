"""Keeps a workspace of openai-agents in each of its three ways, and prints what came back."""

import asyncio
import io
from pathlib import Path

from agents.extensions.sandbox.e2b import E2BSandboxClient, E2BSandboxClientOptions
from agents.sandbox import LocalSnapshotSpec


async def keep(**options):
    client = E2BSandboxClient()
    first = await client.create(
        options=E2BSandboxClientOptions(sandbox_type="e2b", **options),
        snapshot=LocalSnapshotSpec(base_path=Path.cwd()),
    )
    async with first:
        await first.write(Path("note"), io.BytesIO(b"inside"))
        await first.exec("echo outside > /tmp/note")
        sandbox = first.state.sandbox_id
    async with await client.resume(first.state) as second:
        second.state.pause_on_exit = False
        found = await second.exec("cat /tmp/note note")
        print(second.state.sandbox_id == sandbox, *found.stdout.decode().split())


for options in ({}, {"workspace_persistence": "snapshot"}, {"pause_on_exit": True}):
    asyncio.run(keep(**options))
