"""A task's instruction is a command, or names a script whose findings end up in the result."""

import asyncio
import signal
import subprocess
from contextlib import suppress
from pathlib import Path
from tempfile import TemporaryDirectory

from faults import kill_vmm
from harbor.agents.base import BaseAgent
from harbor.models.task.config import NetworkPolicy

from aenv_client import Fleet

FETCH = "(exec 3<>/dev/tcp/{}/80) 2>/dev/null && echo reached || echo refused"


class Agent(BaseAgent):
    @staticmethod
    def name():
        return "scripted"

    def version(self):
        return "1"

    async def setup(self, environment):
        if environment.environment_name == "overrun":  # so that its reward needs no speed
            await solve(environment, {})

    async def run(self, instruction, environment, context):
        context.metadata = {}
        if instruction.startswith("$ "):
            await environment.exec(instruction[2:], timeout_sec=1 if "sleep" in instruction else 0)
        else:
            await globals()[instruction.strip()](environment, context.metadata)


async def look_around(environment, seen):
    for probe in (_commands, _files, _network):
        await probe(environment, seen)
    await solve(environment, seen)


async def solve(environment, _):
    await environment.exec("echo 42 >/tmp/answer")


async def overrun(environment, seen):
    await environment.exec("while :; do : >/tmp/alive; sleep 0.1; done")


async def lose_the_machine(environment, seen):
    await solve(environment, seen)
    kill_vmm(environment.sandbox)
    await environment.exec("true")


async def hide_the_loss(environment, seen):
    """Harbor records only this script's own error, which is one that it grades after."""
    with suppress(Exception):
        await lose_the_machine(environment, seen)
    raise ValueError("the agent gave up")


async def lose_it_unawares(environment, seen):
    await solve(environment, seen)
    kill_vmm(environment.sandbox)


async def stall_and_lose_it(environment, seen):
    await lose_it_unawares(environment, seen)
    await asyncio.sleep(600)


async def be_kept_waiting(environment, seen):
    kill_vmm(environment.sandbox, signal.SIGSTOP)
    try:
        await asyncio.sleep(600)
    finally:
        kill_vmm(environment.sandbox, signal.SIGCONT)


async def have_a_command_kept_waiting(environment, seen):
    await solve(environment, seen)
    running = asyncio.create_task(environment.exec("sleep 999", timeout_sec=15))
    await asyncio.sleep(2)
    with suppress(TimeoutError):
        await asyncio.wait_for(be_kept_waiting(environment, seen), 15)
    await asyncio.gather(running, return_exceptions=True)


async def lose_the_network(environment, seen):
    await solve(environment, seen)
    await asyncio.to_thread(subprocess.run, ["nft", "flush", "ruleset"], check=True)


async def measure(environment, seen):
    seen["size"] = (await environment.exec("nproc; grep MemTotal /proc/meminfo")).stdout.split()
    seen["web"] = (await environment.exec(FETCH.format("web.test"))).stdout.strip()
    await solve(environment, seen)


async def ask_the_server(environment, seen):
    """The server's page says which boot it comes from."""
    said = await environment.exec("wget -qO- localhost:8000/boot; echo $GREETING")
    seen["said"], seen["build"] = said.stdout.split(), await _build_of(environment)
    await environment.exec("wget -qO /tmp/answer localhost:8000/answer")


async def use_the_sidecar(environment, seen):
    await ask_the_server(environment, seen)
    await environment.exec("wget -qO- web:8000/cgi-bin/order")
    await environment.exec("while :; do echo >/shared/alive; sleep 0.1; done &>/dev/null &")
    seen["limit"] = (await environment.exec("cat /sys/fs/cgroup/memory.max")).stdout.strip()
    there = await environment.service_exec("hostname; echo ${GREETING-none} $MODE", service="web")
    seen["there"] = there.stdout.split()
    vault = await environment.exec("wget -qO/dev/null localhost:9000/serve || echo refused")
    seen["vault"] = vault.stdout.strip()
    seen["memory_mb"] = environment.sandbox.info.resources.memory_mb


async def end_the_service(environment, seen):
    await solve(environment, seen)
    await environment.exec("kill 1; sleep 999")
    seen["after"] = (await environment.exec("true")).model_dump()


async def _build_of(environment):
    with await asyncio.to_thread(Fleet.connect) as fleet:
        return str((await fleet.template(environment.sandbox.info.source)).info.created_at)


async def _commands(environment, seen):
    async def say(command, **options):
        return (await environment.exec(command, **options)).stdout.split()

    seen["defaults"] = await say("whoami; pwd; echo $GREETING; cat notes.txt")
    seen["chosen"] = await say(
        "id -u; pwd; echo $GREETING", user=0, cwd="/etc", env={"GREETING": "$(hi)"}
    )
    seen["labels"] = environment.sandbox.info.labels
    seen["streamed"] = streamed = {"stdout": "", "stderr": ""}

    async def listen(text, stream):
        streamed[stream] += text

    with environment.scoped_output_callback(listen):
        halves = r"printf '\xc3'; sleep 0.3; printf '\xa9\xff!'; echo oh >&2; sleep 999 & exit 3"
        seen["result"] = (await environment.exec(halves)).model_dump()
    try:
        await environment.exec("sleep 999", timeout_sec=1)
    except RuntimeError as error:
        seen["timeout"] = str(error)


async def _files(environment, seen):
    with TemporaryDirectory() as folder:
        there, back = Path(folder, "there"), Path(folder, "back")
        (there / "empty").mkdir(parents=True)
        (there / "run é").write_text("#!/bin/sh")
        (there / "run é").chmod(0o755)
        (there / "inner").symlink_to("run é")
        (there / "outer").symlink_to(folder)
        await environment.upload_dir(there, "/srv/a b")
        await environment.upload_file(there / "run é", "/srv/a b/new/copy")
        await environment.download_dir("/srv/a b", back)
        await environment.download_file("/srv/a b/new/copy", back / "again")
        await environment.download_file("/srv/a b/inner", back / "by a link")
        seen["files"] = sorted(str(path.relative_to(back)) for path in back.rglob("*"))
        seen["copy"] = (back / "again").read_text(), oct((back / "again").stat().st_mode)
        try:
            await environment.download_file("/missing", back / "missing")
        except Exception as error:
            seen["missing"] = type(error).__name__


async def _network(environment, seen):
    async def try_both():
        both = "; ".join(map(FETCH.format, ("web.test", "other.test")))
        return (await environment.exec(both)).stdout.split()

    seen["no-network"] = await try_both()
    for mode, hosts in (("allowlist", ["web.test"]), ("public", [])):
        await environment.set_network_policy(NetworkPolicy(network_mode=mode, allowed_hosts=hosts))
        seen[mode] = await try_both()
