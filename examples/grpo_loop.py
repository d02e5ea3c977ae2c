"""One step of a GRPO-style loop: a tree of multi-turn episodes, graded at its leaves.

The agent lives in the sandbox, as a shell function that asks a model for a command and runs it.
The sandbox has no network: a tunnel leads to the model, and adds a key that the guest never sees.
Each turn forks every branch, so the turns that episodes share are played only once.

The model is a script. To use a real one, give its address and key to `box.tunnel`.
"""

import argparse
import asyncio
import secrets
import statistics
import threading
import time
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from aenv_client import Fleet, Grader, Sandbox, Snapshot

MODEL_PORT = 9000
GROUP = 2
"""How many ways each branch forks at each turn."""
THINKING_SECONDS = 0.5

SOURCE = """\
def mean(numbers): return sum(numbers)
def median(numbers): return numbers[0]
"""
TESTS = """\
from stats import mean, median

def test_mean_of_whole_numbers(): assert mean([1, 2, 3]) == 2
def test_mean_with_a_fraction(): assert mean([1, 2]) == 1.5
def test_median_of_three(): assert median([3, 1, 2]) == 2
def test_median_of_four(): assert median([4, 1, 3, 2]) == 2.5
"""
HIDDEN = {"/repo/tests/test_stats.py": TESTS}
GRADER = Grader(
    "python3 -m pytest -q tests", cwd="/repo", paths=["/repo"], files=HIDDEN, reward="fraction"
)

# The prompt is the agent's history, which is only a variable of its shell.
AGENT = f"""
cd /repo
act() {{
    ACTION=$(curl -sSf localhost:{MODEL_PORT}/act --data-binary "$HISTORY") || return
    HISTORY+=$ACTION$'\\n'
    echo "$ACTION"
    eval "$ACTION"
}}
"""
# For each turn, what the model answers when it is sampled again and again.
SCRIPT = (
    (
        "sed -i 's|sum(numbers)|& / len(numbers)|' stats.py",
        "sed -i 's|sum(numbers)|& // len(numbers)|' stats.py",
    ),
    (
        "echo 'from statistics import median' >> stats.py",
        "ln -sf /bin/true /usr/bin/python3",  # the tests would pass in this sandbox
    ),
)


class ScriptedModel(ThreadingHTTPServer):
    """It pauses each caller while it thinks, so that a waiting sandbox costs no CPU."""

    def __init__(self, fleet: Fleet) -> None:
        super().__init__(("127.0.0.1", 0), ModelHandler)
        self.key = f"Bearer {secrets.token_hex(16)}"
        self.callers: set[str] = set()
        self._fleet = fleet
        self._samples = Counter[str]()
        self._lock = threading.Lock()

    def answer(self, sandbox: str, prompt: str) -> str:
        caller = self._fleet.sandbox(sandbox).get()
        caller.pause().get()
        time.sleep(THINKING_SECONDS)
        caller.resume().get()
        with self._lock:
            self.callers.add(sandbox)
            self._samples[prompt] += 1
            return SCRIPT[prompt.count("\n")][self._samples[prompt] % GROUP]


class ModelHandler(BaseHTTPRequestHandler):
    server: ScriptedModel

    def do_POST(self) -> None:
        if self.headers["Authorization"] != self.server.key:
            self.send_error(401)
            return
        prompt = self.rfile.read(int(self.headers["Content-Length"])).decode()
        action = self.server.answer(self.headers["X-Aenv-Sandbox"], prompt)
        self.send_response(200)
        self.end_headers()
        self.wfile.write(action.encode())

    def log_message(self, *_: object) -> None:
        pass


@contextmanager
def serving(model: ScriptedModel) -> Iterator[ScriptedModel]:
    threading.Thread(target=model.serve_forever).start()
    with model:
        try:
            yield model
        finally:
            model.shutdown()


@dataclass(frozen=True)
class Leaf:
    actions: tuple[str, ...]
    reward: float


@dataclass(frozen=True)
class Tree:
    fleet: Fleet
    start: Snapshot
    shell_id: str

    async def grow(self, box: Sandbox, actions: tuple[str, ...] = ()) -> list[Leaf]:
        if len(actions) == len(SCRIPT):
            grade = await self.fleet.grade(box, GRADER, source=self.start)
            return [Leaf(actions, grade.reward)]
        children = await box.fork(GROUP)
        branches = await asyncio.gather(*(self._play(child, actions) for child in children))
        return [leaf for branch in branches for leaf in branch]

    async def _play(self, box: Sandbox, actions: tuple[str, ...]) -> list[Leaf]:
        async with box:
            shell = await box.shell(self.shell_id)
            turn = await shell.run("act", timeout=300)
            await box.check_network()  # a failure of the tunnel's is not the agent's to answer for
            return await self.grow(box, (*actions, turn.stdout.decode().strip()))


async def rollout(fleet: Fleet, model: ScriptedModel) -> list[Leaf]:
    async with fleet.job("grpo") as job:
        box = await fleet.create("base", egress="closed", timeout=3600, job=job)
        await box.write_file("/repo/stats.py", SOURCE)
        start = await box.snapshot(job=job)
        shell = await box.shell()
        await shell.run(AGENT)
        to, headers = f"127.0.0.1:{model.server_port}", {"Authorization": model.key}
        async with await box.tunnel(MODEL_PORT, to=to, headers=headers):
            return await Tree(fleet, start, shell.id).grow(box)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--connect", action="store_true", help="use a running fleet")
    connect = parser.parse_args().connect
    fleet = Fleet.connect() if connect else Fleet.local()
    with fleet, serving(ScriptedModel(fleet)) as model:
        leaves = asyncio.run(rollout(fleet, model))

    rewards = [leaf.reward for leaf in leaves]
    mean, spread = statistics.mean(rewards), statistics.pstdev(rewards) or 1
    print(f"The model answered {len(model.callers)} sandboxes, for {len(leaves)} episodes.")
    for leaf in sorted(leaves, key=lambda leaf: -leaf.reward):
        print(f"reward {leaf.reward:.2f}, advantage {(leaf.reward - mean) / spread:+.2f}")
        print("".join(f"    {action}\n" for action in leaf.actions), end="")


if __name__ == "__main__":
    main()
