"""Holds commands open through the Python SDK, ends them all with one more, and prints their output.

Usage: open_commands.py sync|async SANDBOX COUNT COMMAND ENDING
"""

import asyncio
import json
import sys

from e2b import AsyncSandbox, Sandbox

kind, sandbox, count, command, ending = sys.argv[1:]
OPTIONS = {"shell": ["/bin/sh", "-c"], "timeout": 600}


def hold():
    box = Sandbox.connect(sandbox)
    held = [
        box.commands.run(command, envs={"N": str(n)}, background=True, **OPTIONS)
        for n in range(int(count))
    ]
    box.commands.run(ending, **OPTIONS)
    return [each.wait().stdout for each in held]


async def hold_async():
    box = await AsyncSandbox.connect(sandbox)
    held = await asyncio.gather(
        *(
            box.commands.run(
                command, envs={"N": str(n)}, background=True, request_timeout=300, **OPTIONS
            )
            for n in range(int(count))
        )
    )
    await box.commands.run(ending, **OPTIONS)
    return [(await each.wait()).stdout for each in held]


print(json.dumps(hold() if kind == "sync" else asyncio.run(hold_async())))
