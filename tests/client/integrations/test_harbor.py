import json

import pytest

from tests.rigs.networked import another_node
from tests.rigs.paths import CHECKOUT
from tests.rigs.waiting import eventually

ON_AENV = "--env", "aenv_client.integrations.harbor:AenvEnvironment"
EXAMPLE_TASK = CHECKOUT / "examples" / "harbor_task"
GRADE = """#!/bin/bash
rm -f /tmp/alive; sleep 0.5
[[ $(cat /tmp/answer) == 42 && ! -e /tmp/alive ]] && reward=1 || reward=0
echo $reward >/logs/verifier/reward.txt
"""
UNSIZED = '[environment]\ndocker_image = "base"\n'
PREBUILT = f"{UNSIZED}cpus = 1\nmemory_mb = 256\n"
GRADED_APART = f'artifacts = ["/tmp/answer"]\n{PREBUILT}[verifier]\nenvironment_mode = "separate"'
FURNISHED = f"""{PREBUILT}
workdir = "/srv/not there yet"
storage_mb = 64
network_mode = "no-network"
env = {{GREETING = "hello"}}
[agent]
user = "nobody"
"""
TASKS = {
    "furnished": ("look_around", FURNISHED, {"notes.txt": "uploaded"}),
    "overrun": ("overrun", f"{PREBUILT}[agent]\ntimeout_sec = 3", {}),
    "apart": ("solve", GRADED_APART, {}),
    "lost": ("lose_the_machine", PREBUILT, {}),
    "hidden": ("hide_the_loss", GRADED_APART, {}),
    "unawares": ("lose_it_unawares", GRADED_APART, {}),
    "compose": ("solve", "", {"docker-compose.yaml": "services: {main: {pid: host}}"}),
    "unbuildable": ("solve", "", {"Dockerfile": "FROM base\nCOPY missing /"}),
    "late": ("stall_and_lose_it", f"{PREBUILT}[agent]\ntimeout_sec = 10", {}),
    "delayed": ("be_kept_waiting", f"{PREBUILT}[agent]\ntimeout_sec = 20", {}),
    "delayed command": ("have_a_command_kept_waiting", PREBUILT, {}),
    "unsized": ("measure", UNSIZED, {}),
}
FILL = "$ for size in 1G 32M 1M 4K; do while fallocate -l $size /fill$((++n)); do :; done; done"
CRASH = "$ echo b >/proc/sysrq-trigger"
BROKEN_RM = "$ rm /bin/rm; printf '#!/bin/sh\\n%s' >/bin/rm; chmod +x /bin/rm"
SABOTAGE = {
    "crash": (CRASH, PREBUILT, "GuestCrashed"),
    "crash, graded apart": (CRASH, GRADED_APART, "GuestCrashed"),
    "full disk": (FILL, PREBUILT, "AddTestsDirError"),
    "stall": ("$ sleep 999", PREBUILT, "Command timed out"),
    "no room for tests": ("$ touch /tests", PREBUILT, "AddTestsDirError"),
    "no reward": ("$ rm -r /logs/verifier", PREBUILT, "DownloadVerifierDirError"),
    "empty reward": (BROKEN_RM % "echo {} >/logs/verifier/reward.json", PREBUILT, "no error"),
    "odd reward": ("$ mkdir /logs/verifier/reward.json", PREBUILT, "reward.json"),
    "no shell": ("$ rm /bin/bash", PREBUILT, "Failed to remove"),
    "endless tests": (
        "$ mkfifo /tmp/answer",
        f"{PREBUILT}[verifier]\ntimeout_sec = 10",
        "timed out",
    ),
}


def write_task(folder, script, config, environment):
    files = {"instruction.md": script, "task.toml": config, "tests/test.sh": GRADE}
    for name in ("environment", "solution", "tests"):
        (folder / name).mkdir(parents=True)
    for name, text in (files | {f"environment/{n}": t for n, t in environment.items()}).items():
        (folder / name).write_text(text)


def run_job(frameworks, tasks, folder, *options):
    """Returns the job's statistics, and each task's result."""
    where = "--path", tasks, "--jobs-dir", folder, "--job-name", "job"
    frameworks.run("harbor", "run", *ON_AENV, *where, "--quiet", *options)
    trials = [json.loads(file.read_text()) for file in folder.glob("job/*/result.json")]
    stats = json.loads((folder / "job" / "result.json").read_text())["stats"]
    return stats, {trial["task_name"]: trial for trial in trials}


def outcome(trial):
    reward = trial["verifier_result"]["rewards"]["reward"] if trial["reward_valid"] else None
    return reward, (trial["exception_info"] or {}).get("exception_type")


@pytest.fixture(scope="module")
def job(frameworks, tmp_path_factory):
    folder = tmp_path_factory.mktemp("harbor")
    for name, task in TASKS.items():
        write_task(folder / "tasks" / name, *task)
    options = "--agent", "harbor_agent:Agent", "--ek", 'labels={"pool": "evals"}'
    return run_job(frameworks, folder / "tasks", folder, *options)


@pytest.fixture
def trials(job):
    return job[1]


@pytest.fixture
def seen(trials):
    assert outcome(trials["furnished"]) == (1, None), trials["furnished"]["exception_info"]
    return trials["furnished"]["agent_result"]["metadata"]


@pytest.mark.long
def test_the_example_rewards_only_the_right_solution(frameworks):
    lines = frameworks.example("harbor_trials.py")
    assert lines == ["right: {'reward': 1.0}", "wrong: {'reward': 0.0}"]


def test_commands_get_the_tasks_user_folder_and_variables(seen):
    assert seen["defaults"] == ["nobody", "/srv/not", "there", "yet", "hello", "uploaded"]
    assert seen["chosen"] == ["0", "/etc", "$(hi)"]
    assert seen["labels"] == {"pool": "evals"}
    assert seen["timeout"] == "Command timed out after 1 seconds"


def test_output_is_streamed_and_returned_as_text(seen):
    output = {"stdout": "é\ufffd!", "stderr": "oh\n"}
    assert seen["streamed"] == output
    assert seen["result"] == output | {"return_code": 3}


def test_files_come_back_without_links_that_lead_out(seen):
    assert seen["files"] == ["again", "empty", "inner", "new", "new/copy", "run é"]
    assert seen["copy"] == ["#!/bin/sh", "0o100755"]
    assert seen["missing"] == "NotFound"


def test_each_network_mode_is_enforced(seen):
    assert seen["no-network"] == ["refused", "refused"]
    assert seen["allowlist"] == ["reached", "refused"]
    assert seen["public"] == ["reached", "reached"]


def test_an_agent_out_of_time_is_stopped_and_graded(trials):
    assert outcome(trials["overrun"]) == (1, "AgentTimeoutError")


def test_a_separate_verifier_gets_the_agents_files(trials):
    assert outcome(trials["apart"]) == (1, None)


def test_a_lost_machine_is_never_scored(job):
    stats, trials = job
    for name in ("lost", "unawares", "hidden", "late"):
        assert outcome(trials[name]) == (None, "RuntimeRequestError")
        policy = {"should_retry": True, "should_grade": False, "has_valid_reward": False}
        assert trials[name]["exception_info"]["policy"] == policy
        assert "SandboxFailed" in trials[name]["exception_info"]["exception_message"]
    assert [evaluation["metrics"] for evaluation in stats["evals"].values()] == [[{"mean": 1}]]


@pytest.mark.parametrize("task", ["delayed", "delayed command"])
def test_a_timeout_that_the_host_caused_is_not_scored(trials, task):
    assert outcome(trials[task]) == (None, "RuntimeRequestError")
    assert "waiting for" in trials[task]["exception_info"]["exception_message"]


def test_a_task_that_gives_no_size_has_room_for_a_test_suite(trials):
    seen = trials["unsized"]["agent_result"]["metadata"]
    cpus, _, memory_kb, _ = seen["size"]
    assert (cpus, seen["web"]) == ("2", "reached")
    assert 3.7 < int(memory_kb) / 2**20 < 4


def test_what_an_agent_breaks_is_counted_as_0_and_never_retried(frameworks, tmp_path):
    write_task(tmp_path / "tasks" / "honest", "solve", PREBUILT, {})
    for number, (command, config, _) in enumerate(SABOTAGE.values()):
        write_task(tmp_path / "tasks" / f"task-{number}", command, config, {})
    options = "--agent", "harbor_agent:Agent", "--max-retries", 2
    stats, trials = run_job(frameworks, tmp_path / "tasks", tmp_path, *options)
    for number, (name, (_, _, reason)) in enumerate(SABOTAGE.items()):
        error = (trial := trials[f"task-{number}"])["exception_info"]
        assert outcome(trial)[0] == 0, (name, error)
        assert reason in (error["exception_message"] if error else "no error"), name
    (evaluation,) = stats["evals"].values()
    assert evaluation["metrics"] == [{"mean": pytest.approx(1 / len(trials))}]
    assert stats["n_retries"] == 0


@pytest.mark.long
def test_a_closed_default_stays_closed_unless_the_task_says_otherwise(frameworks, tmp_path):
    configs = {
        "silent": PREBUILT,
        "public": f'{PREBUILT}network_mode = "public"',
        "legacy": f"{PREBUILT}allow_internet = true",
        "agent": f'{PREBUILT}[agent]\nnetwork_mode = "public"',
        "verifier": f'{PREBUILT}[verifier]\nnetwork_mode = "public"',
    }
    for name, config in configs.items():
        write_task(tmp_path / "tasks" / name, "measure", config, {})
        (tmp_path / "tasks" / name / "tests" / "test.sh").write_text(
            "#!/bin/bash\n(: </dev/tcp/web.test/80); echo $((!$?)) >/logs/verifier/reward.txt"
        )
    options = "--agent", "harbor_agent:Agent", "--ek", 'labels={"pool": "strict"}'
    network, labels = {"default_egress": "closed"}, {"pool": "strict"}
    with another_node(frameworks.target, "strict", network=network, labels=labels):
        _, trials = run_job(frameworks, tmp_path / "tasks", tmp_path, *options)
    seen = {n: (t["agent_result"]["metadata"]["web"], outcome(t)[0]) for n, t in trials.items()}
    assert seen == {
        "silent": ("refused", 0),
        "public": ("reached", 1),
        "legacy": ("reached", 1),
        "agent": ("reached", 0),
        "verifier": ("refused", 1),
    }


def test_a_trial_whose_network_fails_is_not_scored(frameworks, tmp_path):
    write_task(tmp_path / "task", "lose_the_network", PREBUILT, {})
    _, trials = run_job(frameworks, tmp_path / "task", tmp_path, "--agent", "harbor_agent:Agent")
    assert outcome(trials["task"]) == (None, "RuntimeRequestError")
    assert "NoNetwork" in trials["task"]["exception_info"]["exception_message"]
    eventually(lambda: not frameworks.fleet.nodes().get()[0].network_fault)


@pytest.mark.parametrize(
    ("name", "reason"),
    [("compose", "services.main.pid is not supported"), ("unbuildable", "Dockerfile line 2")],
)
def test_a_task_that_cannot_start_says_why_and_spares_the_rest(trials, name, reason):
    assert outcome(trials[name]) == (None, "SandboxBuildFailedError")
    assert reason in trials[name]["exception_info"]["exception_message"]


def test_a_job_leaves_nothing_behind(frameworks, job):
    assert frameworks.fleet.sandboxes().get() == []
    assert frameworks.fleet.jobs().get() == []


@pytest.mark.long
def test_a_trial_can_be_resized_and_kept(frameworks, tmp_path):
    options = "--override-cpus", 2, "--override-memory-mb", 320, "--override-storage-mb", 20480
    _, trials = run_job(frameworks, EXAMPLE_TASK, tmp_path, "--no-delete", *options)
    assert outcome(trials["harbor_task"]) == (1, None)
    assert frameworks.fleet.sandboxes().get() == []
    (snapshot,) = frameworks.fleet.snapshots().get()
    with frameworks.fleet.create(snapshot).get() as box:
        assert (str(box.info.resources), box.info.disk_mb) == ("2 vCPU and 320 MiB", 20480)
        assert box.exec("./leap 1900").get().stdout == b"no\n"
    snapshot.delete().get()


@pytest.mark.long
def test_a_trial_that_no_node_can_take_says_why(frameworks, tmp_path):
    write_task(tmp_path / "task", "", PREBUILT, {})
    options = "--agent", "nop", "--ek", 'labels={"pool": "other"}'
    _, trials = run_job(frameworks, tmp_path / "task", tmp_path, *options)
    assert outcome(trials["task"]) == (None, "RuntimeRequestError")
    assert "labels pool=other" in trials["task"]["exception_info"]["exception_message"]
    assert frameworks.fleet.jobs().get() == []


@pytest.mark.long
def test_start_env_opens_a_shell(frameworks, tmp_path):
    write_task(tmp_path, "", f'{PREBUILT}workdir = "/srv"', {})
    start = "task", "start-env", "--path", tmp_path, *ON_AENV
    assert "in /srv" in frameworks.run("harbor", *start, stdin="echo in $PWD").stdout


@pytest.mark.long
@pytest.mark.parametrize(
    ("options", "reason"),
    [
        (("--override-gpus", 1), "does not support GPU"),
        (("--mounts", '[{"type": "bind", "source": "/srv", "target": "/srv"}]'), "cannot mount"),
        (("--ek", "colour=red"), "Unknown option 'colour'"),
    ],
    ids=["gpus", "mounts", "unknown"],
)
def test_what_aenv_lacks_is_refused(frameworks, tmp_path, options, reason):
    where = "--path", EXAMPLE_TASK, "--jobs-dir", tmp_path
    done = frameworks.run("harbor", "run", *ON_AENV, *where, *options, status=1)
    assert reason in done.stdout + done.stderr
