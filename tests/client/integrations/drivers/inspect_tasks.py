"""`inspect_tasks.py` runs a real `eval` of the task on its stdin, and prints what came of it.

A sample's input is a script for the mock model: each line is a command, or else one of `FAULTS`.
"""

import json
import os
import signal
import sys
from collections import Counter
from contextlib import suppress

import anyio
import faults
from inspect_ai import Task, eval
from inspect_ai.dataset import Sample
from inspect_ai.log import list_eval_logs, read_eval_log
from inspect_ai.model import ModelOutput, ModelUsage, get_model
from inspect_ai.scorer import Score, mean, scorer
from inspect_ai.solver import generate, solver, use_tools
from inspect_ai.tool import bash, text_editor, tool
from inspect_ai.util import ComposeConfig, SandboxEnvironmentSpec, sandbox

from aenv_client.integrations.inspect.environment import AenvEnvironment

attempts = Counter()
shown_errors = []


async def lose_it():
    faults.kill_vmm(sandbox().as_type(AenvEnvironment).sandbox)


async def lose_it_once():
    attempts["lose_it_once"] += 1
    if attempts["lose_it_once"] == 1:
        await lose_it()


async def hide_a_loss():
    await lose_it()
    with suppress(Exception):
        await sandbox().exec(["true"])


async def be_kept_waiting():
    faults.kill_vmm(box := sandbox().as_type(AenvEnvironment).sandbox, signal.SIGSTOP)
    try:
        await anyio.sleep(600)
    finally:
        faults.kill_vmm(box, signal.SIGCONT)


async def interrupt():
    os.kill(os.getpid(), signal.SIGINT)
    await sandbox().exec(["sleep", "600"])


async def visit():
    (port,) = (await sandbox("web").connection()).ports
    async with await anyio.connect_tcp("127.0.0.1", port.mappings[0].host_port) as stream:
        await stream.send(b"GET /answer HTTP/1.0\r\n\r\n")
        return b"".join([piece async for piece in stream]).decode().rpartition("\r\n")[2]


async def write_below_a_file():
    await sandbox().write_file("/etc/passwd/below", "")


FAULTS = {
    each.__name__: each
    for each in (lose_it_once, hide_a_loss, be_kept_waiting, interrupt, visit, write_below_a_file)
}


@tool
def fault():
    async def execute(name: str):
        """Bring about a fault.

        Args:
            name: Which one.
        """
        return await FAULTS[name]() or ""

    return execute


def respond(messages, *_):
    results = [message for message in messages if message.role == "tool"]
    shown_errors.extend(result.error.type for result in results[-1:] if result.error)
    match messages[0].text.splitlines()[len(results) :]:
        case []:
            output = ModelOutput.from_content("mock", "done")
        case [line, *_] if line in FAULTS:
            output = ModelOutput.for_tool_call("mock", "fault", {"name": line})
        case [line, *_] if line.startswith("{"):
            output = ModelOutput.for_tool_call("mock", "text_editor", json.loads(line))
        case [line, *_]:
            output = ModelOutput.for_tool_call("mock", "bash", {"command": line})
    output.usage = ModelUsage()  # or Inspect would download a tokenizer
    return output


@solver
def finish():
    async def solve(state, _):
        if command := state.metadata.get("solver runs"):
            await sandbox().exec([command])
        return state

    return solve


@scorer(metrics=[mean()])
def answer():
    async def score(state, _):
        if state.metadata.get("careless"):
            return Score(value=0)
        if state.metadata.get("absent"):
            return Score(value=int(not (await sandbox().exec(["cat", "/tmp/answer"])).success))
        await sandbox().write_file("/tmp/grade", '[ "$(cat /tmp/answer)" = 42 ]')
        return Score(value=int((await sandbox().exec(["sh", "/tmp/grade"])).success))

    return score


def outcome(sample):
    return {
        "score": str(sample.scores["answer"].value) if sample.scores else None,
        "error": sample.error and sample.error.message,
        "retries": [retry.message for retry in sample.error_retries],
        "seen": [m.error.type if m.error else m.text for m in sample.messages if m.role == "tool"],
    }


def sample_of(name, fields):
    config = fields.pop("config", None)
    config = ComposeConfig(**config) if isinstance(config, dict) else config
    return Sample(id=name, sandbox=SandboxEnvironmentSpec("docker", config), **fields)


def main(samples, editor=False, **options):
    tools = [bash(timeout=120), fault(), *([text_editor()] if editor else [])]
    task = Task(
        [sample_of(*each) for each in samples.items()],
        solver=[use_tools(tools), generate(), finish()],
        scorer=answer(),
    )
    model = get_model("mockllm/model", custom_outputs=respond)
    usual = {"sandbox": "aenv", "display": "none", "fail_on_error": False, "retry_on_error": 1}
    eval(task, model, **usual | options)  # which returns no log after an interrupt
    (log,) = map(read_eval_log, list_eval_logs())
    report = {
        "status": log.status,
        "error": log.error and log.error.message,
        "mean": log.results.scores[0].metrics["mean"].value if log.results else None,
        "shown errors": shown_errors,
        "samples": {sample.id: outcome(sample) for sample in log.samples or ()},
    }
    print(json.dumps(report))


main(**json.load(sys.stdin))
