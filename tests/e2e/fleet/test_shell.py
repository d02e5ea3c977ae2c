import signal

import pytest

from aenv_client import errors
from tests.rigs import oci
from tests.rigs.guest import sh
from tests.rigs.waiting import eventually

STATE = "cd /tmp; A=1; export B=2; f() { echo f$A; }; sleep 600 >/dev/null 2>&1 & JOB=$!"
SHOW_STATE = "kill -0 $JOB && echo $PWD $(f) $(sh -c 'echo $B')"
SHOWN = "/tmp f1 2"

# Each command, with its exit code and its stdout.
AWKWARD = [
    ("cat <<'END'\n$x \"\nEND", 0, b'$x "\n'),
    ("echo 'unclosed", 2, b""),
    ("if then", 2, b""),
    ("echo $(", 2, b""),
    ("# only a comment", 0, b""),
    ("no-such-program", 127, b""),
    ("printf 'no newline'; (exit 7)", 7, b"no newline"),
    ("echo $?", 0, b"7\n"),
    ("read line", 1, b""),
    (r"printf '\000\300\333\377'", 0, b"\0\xc0\xdb\xff"),
    ("echo hi!there", 0, b"hi!there\n"),
    ("return 4; echo no", 4, b""),
    ("exec >/dev/null 2>&- <&-; echo no", 0, b""),
    ("exec 3>&1 4>&1 5>&1 6>&1 7>&1 8>&1 9>&1; exec 3>&- 4>&- 5>&- 6>&- 7>&- 8>&- 9>&-", 0, b""),
    ("for n in 1 2 3 4 5 6 7 8 9; do echo $n$n 0; echo $n 0; done >&2; (exit 3)", 3, b""),
    ("printf() { :; }; command() { :; }; IFS=0; OLD=$PATH; PATH=; set -C; false", 1, b""),
    ("unset -f printf; unset IFS; PATH=$OLD; PS1=; trap : INT URG", 0, b""),
    ("set -e; echo on", 0, b"on\n"),
    ("false; echo still", 0, b"still\n"),
]
STUCK = [
    "kill -STOP $$; sleep 600; echo no",
    "trap '' INT TERM; while :; do :; done; echo no",
    "g() { while :; do sh -c \"trap '' INT TERM; sleep 601\" | cat; done; }; g; echo no",
    "(setsid sleep 602 &); mkfifo /tmp/p$$; read line </tmp/p$$; echo no",
]


def said(shell, command):
    result = shell.run(command).get()
    assert result.exit_code == 0, result
    return result.stdout.decode().strip()


def with_state(box, **options):
    shell = box.shell(**options).get()
    said(shell, STATE)
    return shell


def assert_sturdy(shell):
    for command, *expected in AWKWARD:
        result = shell.run(command, timeout=120).get()
        assert [result.exit_code, result.stdout] == expected, (command, result)
    for command in STUCK:
        result = shell.run(f"echo begun; {command}", timeout=1).get()
        assert (result.timed_out, result.exit_code, result.stdout) == (True, 137, b"begun\n")
    assert said(shell, SHOW_STATE) == SHOWN
    assert said(shell, "cat /proc/[0-9]*/comm 2>/dev/null | grep -c ^sleep") == "1"


@pytest.mark.long_in_lab
def test_state_outlives_a_timeout_a_pause_a_fork_and_a_rollback(box):
    shell = with_state(box)
    assert shell.run("while :; do :; done", timeout=0.2).get().timed_out
    snapshot = box.snapshot().get()
    box.pause().get()
    box.resume().get()
    (child,) = box.fork().get()
    inherited = child.shell(shell.id).get()
    assert said(inherited, f"{SHOW_STATE}; A=child; kill $JOB") == SHOWN
    assert said(shell, f"{SHOW_STATE}; A=later") == SHOWN
    box.rollback(snapshot).get()
    assert (said(shell, SHOW_STATE), said(inherited, "f")) == (SHOWN, "fchild")


@pytest.mark.long_in_lab
def test_bash_survives_what_agents_do(box):
    shell = with_state(box, user="user")
    assert_sturdy(shell)
    result = shell.run("set -euo pipefail; g() { sh -c 'exit 7'; echo no; }; g; echo no").get()
    assert (result.exit_code, result.stdout) == (7, b"")
    assert shell.run("echo $UNSET; echo no").get().stdout == b""
    assert shell.run("set +u -x; echo traced").get().stderr == b"++ echo traced\n"
    assert shell.run("set +x").get().stderr == b"++ set +x\n"
    assert said(shell, "whoami; echo out >/dev/stdout; test -c /dev/stdin") == "user\nout"
    assert shell.run("read a; cat", stdin="one\ntwo").get().stdout == b"two"
    assert len(said(shell, f"cat <<END\n{'x' * 300_000}\nEND")) == 300_000
    flood = shell.run("head -c 3000000 /dev/zero; echo end >&2", max_output=1000).get()
    assert (len(flood.stdout), flood.stdout_truncated, flood.stderr) == (1000, True, b"end\n")


@pytest.mark.only("qemu")
def test_dash_survives_what_agents_do(box):
    assert_sturdy(with_state(box, program="/bin/dash"))


@pytest.mark.long
@pytest.mark.only("qemu")
def test_busybox_survives_what_agents_do(fleet, tmp_path):
    layout = oci.write_layout(tmp_path / "image", oci.busybox_image(oci.layer(oci.folder("tmp"))))
    template = fleet.pull(f"oci:{layout}").get()
    with fleet.create(template).get() as box:
        assert_sturdy(with_state(box))
    template.delete().get()


@pytest.mark.long_in_lab
def test_a_jobs_later_output_reaches_no_other_command(box):
    shell = box.shell().get()
    job = "mkfifo go; (read <go; echo late; echo late >&2; touch wrote; exit 9) & echo started"
    first = shell.run(job).get()
    assert (first.stdout, first.left_open) == (b"started\n", True)
    second = shell.run("echo >go; wait; ls wrote").get()
    assert (second.exit_code, second.stdout, b"late\n" in second.stderr) == (0, b"wrote\n", False)


@pytest.mark.long_in_lab
def test_commands_take_turns_and_one_that_times_out_in_line_never_runs(box):
    shell = box.shell().get()
    slow = shell.run("touch begun; sleep 600")
    eventually(lambda: box.exec("test -e begun").get().exit_code == 0)
    assert shell.run("ORDER=late", timeout=0.1).get().timed_out
    runs = [shell.run(f"ORDER+=' {number}'") for number in range(63)]
    with pytest.raises(errors.IllegalState, match="too many"):
        shell.run("ORDER=refused").get()
    box.process(slow.id).kill().get()
    assert (slow.get().signal, slow.get().timed_out) == (signal.SIGKILL, False)
    assert [run.get().exit_code for run in runs] == [0] * 63
    assert said(shell, "echo $ORDER") == " ".join(map(str, range(63)))


@pytest.mark.long_in_lab
def test_a_command_runs_once_through_a_fork_a_pause_and_a_workers_restart(box, target):
    shell = box.shell().get()
    running = shell.run("mkfifo go; echo ran >>log; read word <go; echo $word")
    eventually(lambda: box.exec("test -e log").get().exit_code == 0)
    (child,) = box.fork().get()
    box.pause().get()
    box.resume().get()
    target.restart_worker()
    for each, word in ((box, "parent"), (child, "child")):
        sh(each, f"echo {word} >go")
    assert running.get().stdout == b"parent\n"
    assert child.process(running.id).wait().get().stdout == b"child\n"
    assert said(shell, "cat log") == said(child.shell(shell.id).get(), "cat log") == "ran"


@pytest.mark.long_in_lab
def test_a_shell_that_has_ended_says_so_and_leaves_nothing(box):
    def traces():
        return box.exec("ls -d ran /dev/.shell* /sys/fs/cgroup/shell*; pgrep sleep").get().stdout

    for command, code in (("exit 3", 3), ("exec sh -c 'exit 4'", 4), ("kill -9 $$", 137)):
        shell = box.shell().get()
        ending, behind = shell.run(f"sleep 0.2; {command}"), shell.run("touch ran")
        assert ending.get().exit_code == code
        for refused in (behind, shell.run("touch ran"), box.shell(shell.id)):
            with pytest.raises(errors.ShellEnded):
                refused.get()
    with with_state(box) as shell:
        assert traces().count(shell.id.encode()) == 2
    with pytest.raises(errors.ShellEnded):
        shell.run("touch ran").get()
    eventually(lambda: not traces())

    with pytest.raises(errors.NotFound):
        box.shell("shell-" + "0" * 16).get()
    with pytest.raises(errors.ShellEnded, match="No such file"):
        box.shell(program="/bin/missing").get()
    with pytest.raises(errors.UnknownUser):
        box.shell(user="nobody-at-all").get()
    for wrong in (
        lambda: box.shell("../etc"),
        lambda: box.shell(shell.id, cwd="/"),
        lambda: shell.run("a\0b"),
        lambda: shell.run("x" * (1 << 20) + "x"),
    ):
        with pytest.raises(errors.InvalidRequest):
            wrong()


@pytest.mark.long
@pytest.mark.only("qemu")
def test_a_shell_outlives_a_fork_bomb_and_a_lack_of_memory_but_not_deafness(box):
    shell = with_state(box, user="user")
    bomb = "(ulimit -u 60; b() { b | b & }; b) 2>/dev/null; while :; do :; done"
    assert shell.run(bomb, timeout=3).get().timed_out
    eventually(lambda: said(shell, "pgrep -c bash") == "1")
    assert shell.run("tail /dev/zero").get().oom_killed
    assert not shell.run(SHOW_STATE).get().oom_killed
    assert shell.run("trap '' INT URG; while :; do :; done", timeout=0.5).get().timed_out
    with pytest.raises(errors.ShellEnded):
        shell.run("true").get()
