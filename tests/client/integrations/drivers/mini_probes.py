"""Prints what mini-swe-agent's environment does, as JSON. It then dies holding a sandbox."""

import json
import os
import signal
import time

from faults import kill_vmm
from minisweagent.agents.default import DefaultAgent
from minisweagent.environments import get_environment
from minisweagent.exceptions import Submitted
from minisweagent.models.test_models import DeterministicModel, make_output

CLASS = "aenv_client.integrations.mini_swe_agent.AenvEnvironment"
SUBMIT = "echo COMPLETE_TASK_AND_SUBMIT_FINAL_OUTPUT"
COMMANDS = {
    "settings": "echo $PWD $GIVEN $FORWARDED ${PRIVATE-unset} ${UNSET-unset}",
    "streams": r"echo 1; echo 2 >&2; printf '3\xff'; exit 4",
    "malformed": "echo \0",
    "failed submission": f"{SUBMIT}; false",
    "submission": f"echo; {SUBMIT}; printf 'a\\r\\n\\nb'",
}


def new(**config):
    usual = {"interpreter": ["bash", "-c"], "vcpu": 1, "memory_mb": 256}
    return get_environment({"environment_class": CLASS, **usual, **config})


def attempt(work, *arguments, **options):
    try:
        return work(*arguments, **options)
    except Submitted as submitted:
        return submitted.messages[0]["extra"]
    except Exception as error:
        return f"{type(error).__name__}: {error}"


def run_agent(environment, command):
    model = DeterministicModel(outputs=[make_output("", [{"command": command}])])
    agent = DefaultAgent(model, environment, system_template="", instance_template="")
    attempt(agent.run)
    return agent.serialize()["info"]


def final_state(sandbox):
    deadline = time.monotonic() + 120
    while sandbox.refresh().get().state != "killed" and time.monotonic() < deadline:
        time.sleep(0.2)
    return sandbox.info.state


os.environ |= {"GIVEN": "host", "FORWARDED": "host", "PRIVATE": "host"}
environment = new(
    image="base",
    cwd="/srv/new",
    env={"GIVEN": "config"},
    forward_env=["GIVEN", "FORWARDED", "UNSET"],
    egress={"allow": ["web.test"]},
    timeout=300,
)
seen = {name: attempt(environment.execute, {"command": c}) for name, c in COMMANDS.items()}
seen["timeout"] = environment.execute({"command": "pwd; sleep 999"}, "/etc", timeout=3)
seen["variables"] = environment.get_template_vars(extra=1)
seen["egress"] = environment.sandbox.info.egress.allow
kill_vmm(environment.sandbox)
seen["lost"] = run_agent(environment, SUBMIT)
served = new(image="serving", interpreter=["sh", "-c"])
seen["entrypoint"] = served.execute({"command": "cat /tmp/started"})["output"]
served.cleanup()
seen["no image"] = attempt(new)
seen["docker's key"] = attempt(new, image="base", run_args=["--network=none"])
seen["crashed"] = run_agent(new(image="base"), "echo b >/proc/sysrq-trigger")
seen["stalled"] = run_agent(new(image="base", sandbox_timeout=15), "sleep 999")
seen["size"] = str(new(image="base", vcpu=None, memory_mb=None).sandbox.info.resources)
seen["dropped"] = final_state(new(image="base").sandbox)
seen["held"] = (held := new(image="base")).sandbox.id
print(json.dumps(seen), flush=True)
os.kill(os.getpid(), signal.SIGKILL)
