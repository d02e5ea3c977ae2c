"""Random operations, issued together, must have outcomes that some order of them explains."""

import os
import random
from concurrent.futures import ThreadPoolExecutor
from itertools import pairwise, permutations

import pytest

from aenv_broker.lifecycle import MOVES
from aenv_client import AenvError, State
from tests.rigs.targets import NODE_SETTINGS

SEEDS = range(int(os.environ.get("MODEL_SEEDS", "2")))
ROUNDS = int(os.environ.get("MODEL_ROUNDS", "15"))
HANG_SECONDS = 120

RUNNING, PAUSED, KILLED = State.RUNNING, State.PAUSED, State.KILLED
# From each state: an operation's outcome, and the state that it leaves.
MODEL = {
    RUNNING: {
        **dict.fromkeys(("snapshot", "fork", "rollback", "update"), ("ok", RUNNING)),
        **dict.fromkeys(("pause", "release"), ("ok", PAUSED)),
        "resume": ("illegal_state", RUNNING),
    },
    PAUSED: {
        **dict.fromkeys(("snapshot", "fork", "pause"), ("sandbox_paused", PAUSED)),
        **dict.fromkeys(("resume", "rollback"), ("ok", RUNNING)),
        **dict.fromkeys(("release", "update"), ("ok", PAUSED)),
    },
}
COMMANDS = {RUNNING: "ok", PAUSED: "sandbox_paused", KILLED: "sandbox_killed"}
CHOICES = (*MODEL[RUNNING], "resume", "exec", "exec", "exec")


def step(state, name):
    if name == "kill":
        return "ok", KILLED
    return ("sandbox_killed", KILLED) if state == KILLED else MODEL[state][name]


def explanations(start, outcomes, end):
    """The states passed through, for each order that gives these outcomes and this end."""
    for order in permutations(outcomes):
        states = [start]
        for name, outcome in order:
            expected, state = step(states[-1], name)
            if outcome != expected:
                break
            states.append(state)
        else:
            if states[-1] == end:
                yield states


def outcome_of(operation):
    operation.get(HANG_SECONDS, propagate=False)
    return operation.result.code if isinstance(operation.result, AenvError) else "ok"


class Subject:
    """A sandbox, and what its file /log must hold: one line for each command that ran."""

    def __init__(self, fleet):
        self.box = fleet.create(timeout=None).get()
        self.box.write_file("/log", "").get()
        self.snapshot, self.saved_lines = self.box.snapshot().get(), set()
        self.state, self.lines = RUNNING, set()

    def begin(self, name, line):
        box = self.box
        return {
            "exec": lambda: box.exec(["sh", "-c", f"echo {line} >> /log"]),
            "release": lambda: box.pause(durability="node"),
            "rollback": lambda: box.rollback(self.snapshot),
            "update": lambda: box.update(metadata={"by": line}),
        }.get(name, getattr(box, name, None))()

    def play(self, calls):
        with ThreadPoolExecutor(len(calls)) as threads:
            begun = list(zip(calls, threads.map(lambda c: self.begin(*c), calls), strict=True))
        changes = [(name, outcome_of(op)) for (name, _), op in begun if name != "exec"]
        end = self.box.refresh().get().state
        passed = {state for way in explanations(self.state, changes, end) for state in way}
        assert passed, f"from {self.state}, no order explains {changes} and {end}"

        if end == PAUSED:  # so that frozen commands end, and the log can be read
            self.box.resume().get(HANG_SECONDS)
            passed.add(RUNNING)
        commands = {line: outcome_of(op) for (name, line), op in begun if name == "exec"}
        names = {name for name, _ in changes}
        allowed = {COMMANDS[state] for state in passed}
        allowed |= {"sandbox_paused", "sandbox_reset"} if "rollback" in names else set()
        allowed |= {"sandbox_paused"} if "kill" in names and names & {"pause", "release"} else set()
        assert set(commands.values()) <= allowed, (self.state, changes, commands)
        if end != KILLED:
            self._check_log(commands, rolled_back="rollback" in names)
        self._tidy([op for (name, _), op in begun if name == "fork" and op.successful()], end)

    def _check_log(self, commands, rolled_back):
        log = self.box.read_file("/log").get(HANG_SECONDS).decode().split()
        ran = {line for line, outcome in commands.items() if outcome == "ok"}
        assert len(log) == len(set(log)), "a command ran twice"
        if rolled_back:
            assert self.saved_lines <= set(log) <= self.saved_lines | ran
        else:
            assert set(log) == self.lines | ran
        self.lines = set(log)

    def _tidy(self, forks, end):
        for (child,) in (fork.get() for fork in forks):
            assert child.exec(["true"]).get(HANG_SECONDS).exit_code == 0
            child.kill().get(HANG_SECONDS)
        self.state = end
        if end == PAUSED:
            self.box.pause().get(HANG_SECONDS)

    def save(self):
        self.snapshot, self.saved_lines = self.box.snapshot().get(HANG_SECONDS), self.lines

    def recorded_states(self):
        return [State(line.split()[1].rstrip(":")) for line in self.box.logs().get().splitlines()]


@pytest.mark.only("qemu")
def test_the_model_can_object():
    both_paused_it = [("pause", "ok"), ("pause", "ok")]
    assert not list(explanations(RUNNING, both_paused_it, PAUSED))
    assert list(explanations(RUNNING, [*both_paused_it, ("resume", "ok")], PAUSED))


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.long_in_lab
def test_concurrent_operations_follow_the_lifecycle(target, fleet, seed):
    dice, subject = random.Random(seed), Subject(fleet)
    for number in range(ROUNDS):
        names = dice.choices(CHOICES, k=dice.randint(2, 6))
        if number == ROUNDS - 1:
            names.insert(dice.randint(0, len(names)), "kill")
        elif subject.state == RUNNING and dice.random() < 0.2:
            subject.save()
        subject.play([(name, f"{number}.{place}") for place, name in enumerate(names)])

    for before, after in pairwise(subject.recorded_states()):
        assert after == before or after in MOVES[before]
    assert not fleet.sandboxes().get()
    assert not target.sh('find "$NODE/vms" -name handover.json')  # which a spare has not
    assert len(target.sh('ls "$NODE/vms"').split()) <= NODE_SETTINGS["spare_vmms"]
