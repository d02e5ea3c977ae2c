import asyncio
import itertools
import os
import signal
import subprocess
import sys
import threading
from collections import Counter
from contextlib import suppress

import pytest

from aenv_broker.records.jobs import JobRecords
from aenv_client import AenvError, Grader, SandboxSpec
from aenv_client.errors import (
    GuestCrashed,
    IllegalState,
    InvalidRequest,
    JobEnded,
    NodeUnavailable,
    SnapshotLost,
    WaitTimeout,
)
from aenv_client.rollouts import _supply
from tests.rigs.waiting import eventually

SAYS_YES = Grader("grep -q yes /work/answer", paths=["/work"])


@pytest.fixture(autouse=True)
def short_pauses(monkeypatch):
    monkeypatch.setattr(_supply, "_FIRST_PAUSE", 0.05)


def run(box, script):
    return box.exec(script).get().stdout.decode().strip()


def prepare(box, task):
    box.write_file("/work/task", str(task)).get()


def test_each_fork_acts_on_one_set_up_and_is_graded_even_beyond_the_fleets_room(fleet, busybox):
    set_ups = []

    def setup(box, task):
        set_ups.append(task)
        prepare(box, task)

    def act(episode):
        answer = "yes" if episode.fork else "no"
        return run(episode.box, f"echo {answer} >> /work/answer; cat /work/task /work/answer")

    results = list(
        fleet.map(
            act, ["a", "b"], source=busybox, setup=setup, forks=3, grader=SAYS_YES, concurrency=6
        )
    )
    assert sorted(set_ups) == ["a", "b"]
    assert sorted((r.index, r.task, r.fork, r.value, r.reward, r.retried) for r in results) == [
        (index, task, fork, f"{task}{'yes' if fork else 'no'}", float(fork > 0), ())
        for index, task in enumerate("ab")
        for fork in range(3)
    ]


def test_async_functions_run_on_the_callers_loop_and_results_come_as_they_end(fleet, busybox):
    async def main():
        loop, first_seen = asyncio.get_running_loop(), asyncio.Event()

        async def tasks():
            yield "slow"
            yield "quick"

        async def act(episode):
            assert asyncio.get_running_loop() is loop
            if episode.task == "slow":
                await first_seen.wait()
            return (await episode.box.exec("echo $WHO")).stdout

        def source(task):
            return SandboxSpec(busybox, env={"WHO": task})

        async for result in fleet.map(act, tasks(), source=source):
            first_seen.set()
            yield result.value

    async def collect():
        return [value async for value in main()]

    assert asyncio.run(collect()) == [b"quick\n", b"slow\n"]


def test_endless_tasks_are_drawn_lazily_and_a_break_leaves_nothing(fleet, busybox):
    tasks, crowds, released = itertools.count(), [], threading.Event()

    def act(episode):
        crowds.append(len(fleet.sandboxes().get()))
        if episode.index or episode.fork:
            released.wait(60)

    for _ in fleet.map(act, tasks, source=busybox, setup=prepare, forks=2, concurrency=1):
        eventually(lambda: len(crowds) == 2)
        assert fleet.snapshots().get()
        break
    assert (fleet.sandboxes().get(), fleet.snapshots().get()) == ([], [])
    released.set()
    assert crowds == [1, 1]
    assert next(tasks) <= 3


def test_cancelling_the_loop_leaves_nothing(fleet, busybox):
    async def main():
        acting = asyncio.Event()

        async def act(episode):
            acting.set()
            await episode.box.exec("sleep 600")

        async def consume():
            async for _ in fleet.map(act, range(9), source=busybox, concurrency=2):
                pass

        consuming = asyncio.create_task(consume())
        await acting.wait()
        consuming.cancel()
        await asyncio.wait([consuming])
        assert await fleet.sandboxes() == []

    asyncio.run(main())


def test_the_callers_and_the_guests_faults_are_reported_and_not_retried(fleet, busybox):
    def setup(box, task):
        if task == "bad set-up":
            raise KeyError(task)

    def act(episode):
        match episode.task:
            case "raises":
                raise ZeroDivisionError
            case "exits":
                raise SystemExit(3)
            case "panics":
                run(episode.box, "reboot -f")
            case "overruns":
                run(episode.box, "sleep 600")
            case "stalls":
                episode.box.exec("sleep 60").get(timeout=1)
            case "its process stalls":
                asyncio.run(asyncio.wait_for(episode.box.spawn("sleep 60").get().wait(), 1))
            case "its model stalls":
                raise TimeoutError

    def kind_of(error):
        return WaitTimeout if isinstance(error, WaitTimeout) else type(error)

    def outcomes(tasks, **options):
        results = list(fleet.map(act, tasks, grader=SAYS_YES, **({"source": busybox} | options)))
        for result in results:
            assert (result.reward, result.retried) == (
                0 if result.failure.blame == "guest" else None,
                (),
            )
        return Counter(
            (r.failure.stage, r.failure.blame, kind_of(r.failure.error)) for r in results
        )

    assert outcomes(["raises", "exits", "panics"]) == {
        ("act", "caller", ZeroDivisionError): 1,
        ("act", "caller", RuntimeError): 1,
        ("act", "guest", GuestCrashed): 1,
    }
    assert outcomes(["overruns"], timeout=0.5) == {("act", "guest", WaitTimeout): 1}
    assert outcomes(["stalls"]) == {("act", "guest", WaitTimeout): 1}
    assert outcomes(["its process stalls"]) == {("act", "guest", TimeoutError): 1}
    assert outcomes(["its model stalls"]) == {("act", "caller", TimeoutError): 1}
    assert outcomes(["bad set-up"], setup=setup, forks=3) == {("setup", "caller", KeyError): 3}
    assert outcomes([0, 1], source={}.__getitem__) == {("setup", "caller", KeyError): 2}
    assert outcomes([0], source=SandboxSpec(vcpu=0)) == {("setup", "caller", InvalidRequest): 1}


def test_a_bug_in_grading_is_logged_and_is_not_the_callers(fleet, busybox, monkeypatch, caplog):
    monkeypatch.setattr("aenv_client.rollouts.grading.reward.decide", None)
    (result,) = fleet.map(repr, [0], source=busybox, grader=SAYS_YES, retries=0)
    assert (result.reward, result.failure.blame) == (None, "infrastructure")
    assert "TypeError" in caplog.text


def test_a_lost_sandbox_is_retried_afresh_however_the_function_takes_it(target, fleet, busybox):
    def act(episode):
        lines = run(episode.box, "echo yes >> /work/answer; wc -l < /work/answer")
        if episode.attempt == 1:
            os.kill(target.vmm_pid(episode.box), signal.SIGKILL)
            eventually(lambda: episode.box.refresh().get().cause)
            if episode.fork == 0:
                run(episode.box, "true")
            if episode.fork == 1:
                raise ValueError("unrelated, it seems")
        return lines

    results = list(fleet.map(act, [0], source=busybox, setup=prepare, forks=3, grader=SAYS_YES))
    assert [r.failure for r in results] == [None] * 3
    assert [(r.value, r.reward, len(r.retried)) for r in results] == [("1", 1.0, 1)] * 3


def test_a_failed_call_that_the_function_swallows_is_never_a_reward_of_0(
    fleet, busybox, monkeypatch
):
    async def unreachable(*_):
        raise NodeUnavailable("for a moment")

    def act(episode):
        with monkeypatch.context() as patch, suppress(AenvError):
            if episode.attempt == 1:
                patch.setattr(fleet._session.data, "call", unreachable)
            episode.box.write_file("/work/answer", "yes").get()

    (result,) = fleet.map(act, [0], source=busybox, grader=SAYS_YES)
    assert (result.reward, [type(f.error) for f in result.retried]) == (1, [NodeUnavailable])


def test_retries_are_bounded_and_end_without_a_reward(fleet, busybox):
    def act(episode):
        try:
            raise NodeUnavailable(f"attempt {episode.attempt}")
        except AenvError as error:
            raise RuntimeError("the agent's framework wraps it") from error

    (result,) = fleet.map(act, [0], source=busybox, grader=SAYS_YES, retries=2)
    assert (result.reward, result.failure.blame, len(result.retried)) == (None, "infrastructure", 2)
    assert str(result.failure.error.__cause__) == "attempt 3"


def test_a_lost_set_up_is_made_again_and_the_agents_work_is_kept(fleet, busybox):
    set_ups, acts = [], []

    def act(episode):
        acts.append(episode.box.write_file("/work/answer", "yes").get())
        episode.start.delete().get()

    (result,) = fleet.map(
        act, [0], source=busybox, setup=lambda box, task: set_ups.append(task), grader=SAYS_YES
    )
    assert (result.reward, len(set_ups), len(acts)) == (1, 2, 1)
    assert [(f.stage, type(f.error)) for f in result.retried] == [("grade", SnapshotLost)]


def test_a_cancelled_job_stops_the_map_without_a_false_result(fleet, busybox):
    def act(episode):
        fleet.cancel_job(episode.box.info.job).get()

    with pytest.raises(JobEnded, match="cancelled"):
        next(iter(fleet.map(act, range(9), source=busybox, concurrency=1)))


def test_a_job_whose_lease_ran_out_is_replaced(fleet, busybox):
    def act(episode):
        session, job = fleet._session, episode.box.info.job
        if episode.attempt == 1:
            session.run(JobRecords(session.redis).end(job, "was not renewed")).get()
            eventually(lambda: not fleet.jobs().get())
        return run(episode.box, "cat /work/task")

    (result,) = fleet.map(act, [7], source=busybox, setup=prepare)
    assert (result.value, type(result.retried[0].error)) == ("7", JobEnded)


def test_a_script_that_never_finishes_its_loop_still_exits(target, fleet, busybox):
    script = f"""if True:
        from aenv_client import Fleet
        with Fleet.connect({target.redis_url!r}) as fleet:
            results = iter(fleet.map(id, range(99), source={busybox.name!r}, concurrency=1))
            next(results)
    """
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, timeout=300)
    assert (done.returncode, done.stderr) == (0, b"")


def test_tasks_drawn_before_their_iterator_failed_get_their_results(fleet, busybox):
    def tasks():
        yield "fine"
        raise OSError("the data set is damaged")

    results = fleet.map(lambda episode: episode.task, tasks(), source=busybox)
    each = iter(results)
    assert next(each).value == "fine"
    with pytest.raises(OSError, match="damaged"):
        next(each)
    with pytest.raises(IllegalState, match="only once"):
        list(results)


@pytest.mark.parametrize(
    "wrong",
    [{"forks": 0}, {"concurrency": 0}, {"retries": -1}, {"tasks": "abc"}, {"grader": "make test"}],
    ids=lambda wrong: next(iter(wrong)),
)
def test_malformed_arguments_raise_from_the_call(fleet, wrong):
    with pytest.raises(InvalidRequest, match=next(iter(wrong))):
        fleet.map(**{"act": print, "tasks": []} | wrong)


def test_async_with_can_close_a_plain_loop_that_has_ended(fleet):
    async def run_to_the_end():
        others = set(threading.enumerate())
        async with fleet.map(repr, []) as results:
            assert list(results) == []
            for thread in set(threading.enumerate()) - others:
                if thread.name == "aenv-map":
                    thread.join()  # so that its event loop is closed

    asyncio.run(run_to_the_end())
