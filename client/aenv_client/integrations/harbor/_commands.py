"""Running one of Harbor's commands to its end."""

import asyncio
import codecs
from contextlib import suppress

from harbor.environments.base import ExecResult, OutputCallback

from aenv_broker.errors import AenvError
from aenv_client import Operation, Process
from aenv_client.integrations._losses import EpisodeLost, LossTracker
from aenv_client.integrations._transcript import Transcript
from aenv_tasks.collecting import CUT_NOTICE

_STREAMS = ("stdout", "stderr")


async def finish(
    spawning: Operation[Process], on_output: OutputCallback | None, losses: LossTracker
) -> ExecResult | None:
    """None if it timed out. If the wait for it is given up, it is killed."""
    try:
        return await _follow(await spawning, on_output)
    except asyncio.CancelledError:
        # Or an agent that is out of time would work on, and see the tests arrive.
        # If the fleet cannot do it, the fleet may be what used up the time: `losses` notes that.
        with suppress(AenvError, EpisodeLost), losses.watching():
            await (await spawning).kill()
        raise


async def _follow(process: Process, on_output: OutputCallback | None) -> ExecResult | None:
    kept = {name: Transcript() for name in _STREAMS}
    decoders = {name: codecs.getincrementaldecoder("utf-8")("replace") for name in _STREAMS}
    async for chunk in (stream := process.stream()):
        kept[chunk.stream].add(chunk.data)
        if on_output and (text := decoders[chunk.stream].decode(chunk.data)):
            await on_output(text, chunk.stream)
    assert stream.exit
    if stream.exit.timed_out:
        return None
    if stream.exit.truncated:
        kept["stderr"].add(CUT_NOTICE)
    return ExecResult(
        stdout=str(kept["stdout"]), stderr=str(kept["stderr"]), return_code=stream.exit.exit_code
    )
