"""Tasks that start something: by an ENTRYPOINT, or by a Compose file."""

import json
import re
import subprocess
from pathlib import Path

import pytest

from tests.client.integrations.test_harbor import outcome, run_job, write_task
from tests.rigs import oci

AGENT = "--agent", "harbor_agent:Agent"
SIZED = '[environment]\ncpus = 1\nmemory_mb = 256\nenv = {GREETING = "hello"}\n'
PREBUILT = f'{SIZED}docker_image = "tools"\n'
# It is idle for a while first, so that only its health says when it is ready.
SERVE = """#!/bin/sh -e
echo started >/logs/agent/server.log
mkdir -p /tmp/www/cgi-bin && cd /tmp/www
echo 42 >answer
cat /proc/sys/kernel/random/uuid >boot
printf '#!/bin/sh\\necho ordered >/tmp/orders; echo' >cgi-bin/order && chmod +x cgi-bin/order
(sleep 3; httpd -p 8000) &
exec "$@"
"""
PROBE = "wget -qO- localhost:8000/answer"
DOCKERFILE = f"""FROM tools
ENTRYPOINT ["serve"]
CMD ["false"]
HEALTHCHECK CMD {PROBE}
"""
COMPOSE = f"""
x-apart: &apart {{network_mode: none, mem_limit: 128m}}
services:
  vault: {{<<: *apart, image: tools, command: httpd -f -p 9000 -h /bin}}
  main:
    depends_on: {{web: {{condition: service_healthy}}}}
    volumes: [shared:/shared]
  web:
    image: tools
    user: nobody
    command: [serve, sleep, infinity]
    environment: ["MODE=${{GREETING}}-${{CPUS}}"]
    volumes: [shared:/shared, "${{HOST_AGENT_LOGS_PATH}}:${{ENV_AGENT_LOGS_PATH}}"]
    healthcheck: {{test: "{PROBE}"}}
volumes: {{shared: {{}}}}
"""
GRADED_APART = f"""
artifacts = [
    "/tmp/answer",
    {{source = "/tmp/orders", service = "web"}},
    {{source = "/tmp/idle", service = "web"}},
]
{SIZED}network_mode = "no-network"
[verifier]
environment_mode = "separate"
environment = {{docker_image = "tools", cpus = 1, memory_mb = 256}}
[[verifier.collect]]
service = "web"
user = "root"
command = "rm /shared/alive; sleep 1; test -e /shared/alive || touch /tmp/idle"
"""
GRADE_THE_SIDECAR = """#!/bin/bash
[[ $(cat /tmp/answer /tmp/orders /tmp/idle 2>&1) == $'42\\nordered' ]]
echo $((!$?)) >/logs/verifier/reward.txt
"""


@pytest.fixture(scope="module", autouse=True)
def tools(frameworks, tmp_path_factory):
    """Busybox, with the bash that Harbor needs."""
    libraries = re.findall(r"/\S+", subprocess.check_output(["ldd", "/bin/bash"], text=True))
    files = {path: Path(path).read_bytes() for path in ("/bin/bash", *libraries)}
    files |= {"/bin/serve": SERVE, "/tests/test.sh": GRADE_THE_SIDECAR}
    own = (oci.file(path[1:], content, mode=0o755) for path, content in files.items())
    image = oci.busybox_image(oci.layer(*own))
    layout = oci.write_layout(tmp_path_factory.mktemp("tools"), image)
    frameworks.fleet.pull(f"oci:{layout}", name="tools").get()


def write_tasks(folder):
    write_task(folder / "entrypoint", "ask_the_server", SIZED, {"Dockerfile": DOCKERFILE})
    files = {"Dockerfile": "FROM tools", "docker-compose.yaml": COMPOSE}
    write_task(folder / "compose", "use_the_sidecar", GRADED_APART, files)


def trials_in(folder):
    found = {"entrypoint": [], "compose": []}
    for file in folder.glob("job/*/result.json"):
        trial = json.loads(file.read_text())
        assert outcome(trial) == (1, None), trial["exception_info"]
        logs = sorted(path.name for path in file.with_name("agent").iterdir())
        found[trial["task_name"]].append(trial["agent_result"]["metadata"] | {"logs": logs})
    return found


@pytest.fixture(scope="module")
def tasks(tools, tmp_path_factory):
    write_tasks(folder := tmp_path_factory.mktemp("tasks"))
    return folder


@pytest.fixture(scope="module")
def seen(frameworks, tasks, tmp_path_factory):
    """Two trials of each task, one at a time. All have earned 1."""
    folder = tmp_path_factory.mktemp("services")
    run_job(frameworks, tasks, folder, *AGENT, "--n-attempts", 2, "--n-concurrent", 1)
    return trials_in(folder)


@pytest.mark.parametrize("task", ["entrypoint", "compose"])
def test_a_service_is_healthy_for_the_agent_and_has_written_its_log(seen, task):
    trial = seen[task][0]
    assert trial["said"][1:] == ["hello"]
    assert trial["logs"] == ["server.log"]


@pytest.mark.parametrize("task", ["entrypoint", "compose"])
def test_trials_that_do_not_overlap_share_a_build_and_a_boot(seen, task):
    first, second = seen[task]
    assert (first["build"], first["said"]) == (second["build"], second["said"])


def test_main_has_the_tasks_size_and_a_sidecar_only_the_variables_that_it_names(seen):
    assert seen["compose"][0]["limit"] == str(256 << 20)
    assert seen["compose"][0]["there"] == ["web", "none", "hello-1"]


def test_a_service_keeps_the_network_and_the_memory_that_it_asks_for(seen):
    assert seen["compose"][0]["vault"] == "refused"
    assert seen["compose"][0]["memory_mb"] == 256 + 128 + 1024


@pytest.mark.long
def test_another_job_shares_the_boot(frameworks, tasks, seen, tmp_path):
    run_job(frameworks, tasks, tmp_path, *AGENT)
    for task, (trial,) in trials_in(tmp_path).items():
        assert trial["build"] != seen[task][0]["build"]
        assert trial["said"] == seen[task][0]["said"]


@pytest.mark.long
def test_an_agent_that_ends_its_own_service_is_scored_and_not_retried(frameworks, tmp_path):
    files = {"docker-compose.yaml": "services: {main: {init: true}}"}
    write_task(tmp_path / "task", "end_the_service", PREBUILT, files)
    stats, trials = run_job(frameworks, tmp_path / "task", tmp_path, *AGENT, "--max-retries", 2)
    assert (outcome(trials["task"]), stats["n_retries"]) == ((0, "NonZeroAgentExitCodeError"), 0)
    after = trials["task"]["agent_result"]["metadata"]["after"]
    assert after["return_code"] == 1
    assert "the service main is not running" in after["stderr"]


@pytest.mark.long
def test_a_task_that_cannot_work_is_named_and_not_scored(frameworks, tmp_path):
    def sidecar(command):
        services = {"db": {"image": "tools", "command": ["sh", "-c", command]}}
        return {"docker-compose.yaml": json.dumps({"services": services})}

    sick = "FROM tools\nHEALTHCHECK --interval=1s --retries=1 CMD echo unwell; false"
    from_db = f'artifacts = [{{source = "/tmp/a.txt", service = "db"}}]\n{PREBUILT}'
    tasks = {
        "exited with 3": (SIZED, {"Dockerfile": "FROM tools\nENTRYPOINT exit 3"}),
        "unwell": (SIZED, {"Dockerfile": sick}),
        "the service db exited with 4": (PREBUILT, sidecar("exit 4")),
        "the service db is not running": (from_db, sidecar("touch /tmp/a.txt")),
    }
    for number, task in enumerate(tasks.values()):
        write_task(tmp_path / "tasks" / f"task-{number}", "solve", *task)
    _, trials = run_job(frameworks, tmp_path / "tasks", tmp_path, *AGENT, "--n-concurrent", 2)
    for number, reason in enumerate(tasks):
        trial = trials[f"task-{number}"]
        assert outcome(trial)[0] is None, reason
        assert reason in trial["exception_info"]["exception_message"]
