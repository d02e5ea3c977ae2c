import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

from tests.client.integrations.conftest import Frameworks
from tests.rigs import debian, oci
from tests.rigs.paths import CHECKOUT

PROGRAMS = Path(sys.prefix, "inspect", "bin")
DRIVERS = Path(__file__).with_name("drivers")
TOOLS = oci.busybox_image(
    oci.layer(oci.file("bin/bash", '#!/bin/sh\nshift\nexec sh "$@"\n', mode=0o755))  # less --login
)
SMALL = "x-aenv: {vcpu: 1, memory_mb: 256, labels: {pool: evals}}\n"
IDLE = "image: tools, command: tail -f /dev/null, init: true"
ALONE = f"{SMALL}services:\n  default: {{{IDLE}, network_mode: none, %s}}"
TWO_SERVICES = f"""{SMALL}
services:
  seed: {{image: tools, command: sh -c 'echo 42 >/www/answer', volumes: ["www:/www"]}}
  web:
    image: tools
    x-local: true
    command: sh -c 'cat /proc/sys/kernel/random/uuid >/www/boot; exec httpd -f -h /www'
    volumes: ["www:/www"]
    ports: ["80"]
    depends_on: {{seed: {{condition: service_completed_successfully}}}}
    labels: {{sign: "="}}
    healthcheck: {{test: nc 127.0.0.1 80 </dev/null, interval: 1s, retries: 60}}
  worker: {{{IDLE}, x-default: true, working_dir: /srv}}
volumes: {{www: }}
"""
BOOT_ID = "/proc/sys/kernel/random/boot_id"
SOLVE = "wget -qO /tmp/answer web/answer"
WRECK = "echo 42 >/tmp/answer; kill 1; sleep 99"
# Root may read and write any file, under Docker too.
NOT_FOR_ROOT = {
    "test_read_file_not_allowed",
    "test_write_binary_file_without_permissions",
    "test_write_text_file_without_permissions",
}


class Inspect(Frameworks):
    def __init__(self, target, home):
        super().__init__(target, home)
        if inherited := os.environ.get("PYTHONPATH"):
            self.env["PYTHONPATH"] += os.pathsep + inherited
        (home / "hosts").write_text("127.0.0.1\n")  # a run may end before it connects to any

    def drive(self, driver, *arguments, **options):
        self.done = self.run(PROGRAMS / "python", DRIVERS / driver, *arguments, **options)
        return json.loads(self.done.stdout.splitlines()[-1])

    def eval(self, samples, **options):
        return self.drive("inspect_tasks.py", stdin=json.dumps({"samples": samples, **options}))

    def write(self, name, text):
        (path := self.home / name).parent.mkdir(exist_ok=True)
        path.write_text(text)
        return name

    def holdings(self):
        templates = [t for t in self.fleet.templates().get() if t.name.startswith("inspect/")]
        return [*templates, *self.fleet.sandboxes().get(), *self.fleet.jobs().get()]


@pytest.fixture(scope="module")
def tools(frameworks, tmp_path_factory):
    if not PROGRAMS.exists():
        pytest.skip("scripts/setup.sh --tests installs Inspect")
    layout = oci.write_layout(tmp_path_factory.mktemp("tools"), TOOLS)
    return frameworks.fleet.pull(f"oci:{layout}", name="tools").get()


@pytest.fixture(scope="session")
def stock(tmp_path_factory):
    return oci.write_layout(tmp_path_factory.mktemp("stock"), debian.stock("procps", "adduser"))


@pytest.fixture
def inspect(frameworks, tools, tmp_path):
    inspect = Inspect(frameworks.target, tmp_path)
    before = set(map(repr, inspect.holdings()))
    yield inspect
    assert set(map(repr, inspect.holdings())) <= before


def test_an_eval_on_two_services_counts_the_agents_failures_and_not_the_fleets(inspect):
    inspect.write("compose.yaml", TWO_SERVICES)
    report = inspect.eval(
        {
            "right": {
                "input": f"wget -qO- web/boot\n{SOLVE}\npwd; cat x\nvisit",
                "files": {"x": "y"},
            },
            "wrong": {"input": "wget -qO- web/boot\nwrite_below_a_file"},
            "lost": {"input": f"lose_it_once\n{SOLVE}"},
            "hidden": {"input": "hide_a_loss", "metadata": {"careless": True}},
            "wrecked": {"input": f"{WRECK}\ntrue", "metadata": {"solver runs": "true"}},
            "covered up": {"input": WRECK, "metadata": {"absent": True}},
        }
    )
    samples = report["samples"]
    assert {name: (each["score"], len(each["retries"])) for name, each in samples.items()} == {
        "right": ("1", 0),
        "wrong": ("0", 0),
        "lost": ("1", 1),
        "hidden": ("nan", 1),
        "wrecked": ("0", 0),
        "covered up": ("0", 0),
    }, report
    assert report["mean"] == 0.4
    assert [name for name, each in samples.items() if each["error"]] == ["hidden"]
    assert "SandboxFailed" in samples["hidden"]["error"]
    assert "SandboxFailed" in samples["lost"]["retries"][0]
    assert sorted(report["shown errors"]) == ["sandbox_unavailable", "unknown"]
    boot, *seen = samples["right"]["seen"]
    assert seen == ["", "/srv\ny", "42\n"]
    assert re.fullmatch(r"[-0-9a-f]{36}\n", boot) and samples["wrong"]["seen"][0] == boot


def test_whoever_does_not_choose_aenv_pays_for_none_of_it(inspect):
    script = """if True:
        import sys
        from inspect_ai.util._sandbox.registry import registry_find_sandboxenv
        before = set(sys.modules)
        assert registry_find_sandboxenv("aenv").is_docker_compatible()
        print(*sorted(name for name in set(sys.modules) - before if "inspect_ai" not in name))
    """
    done = inspect.run(PROGRAMS / "python", "-c", script)
    loaded = [name for name in done.stdout.split() if "." not in name or "aenv" in name]
    assert loaded == ["aenv_client", "aenv_client.integrations", "aenv_client.integrations.inspect"]
    assert not done.stderr


@pytest.mark.long
@pytest.mark.parametrize("user", ["root", "nobody"])
def test_inspects_own_checks(stock, inspect, user):
    inspect.fleet.pull(f"oci:{stock}", name="stock").get()
    compose = ALONE.replace("tools", "stock") % f"user: {user}, working_dir: /tmp"
    outcomes = inspect.drive("inspect_checks.py", "aenv", inspect.write("compose.yaml", compose))
    failed = {name: error for name, error in outcomes.items() if error}
    assert len(outcomes) > 50
    assert failed.keys() == (NOT_FOR_ROOT if user == "root" else set()), failed


@pytest.mark.long
def test_each_kind_of_config(inspect, tools):
    usual = tools.tag("python:3.12-bookworm").get()
    dockerfile = """FROM tools
        RUN printf '#!/bin/sh\\necho "$@" >/tmp/ran; exec "$@"' >/start; chmod +x /start
        ENTRYPOINT ["/start"]
        CMD ["false"]
        HEALTHCHECK --interval=1s --retries=60 CMD sleep 2; touch /tmp/checked
    """
    # A kernel makes its boot id up when that is first read, so the boot itself must read it.
    keys = f'environment: ["A=$SAMPLE_METADATA_A_B"], healthcheck: {{test: cat {BOOT_ID}}}'
    variable = inspect.write("a-compose.yaml", ALONE % keys)
    model = {"image": "tools", "command": "sleep 9999", "mem_limit": "64m", "cpus": 1}
    look = f"echo $A; cat {BOOT_ID}"
    report = inspect.eval(
        {
            "none": {"input": "ls /sys/class/net"},
            "built": {
                "input": "cat /tmp/ran; ls /tmp/checked",
                "config": inspect.write("image/my.Dockerfile", dockerfile),
            },
            "model": {
                "input": "nproc; cat /sys/fs/cgroup/memory.max",
                "config": {"services": {"default": model}},
            },
            "one": {"input": look, "config": variable, "metadata": {"a b": 1}},
            "same": {"input": look, "config": variable, "metadata": {"a b": 1, "other": 2}},
            "two": {"input": look, "config": variable, "metadata": {"a b": "$2"}},
        }
    )
    usual.delete().get()
    assert report["status"] == "success", report
    seen = {name: "".join(each["seen"]).splitlines() for name, each in report["samples"].items()}
    assert seen["none"] == ["lo"], report
    assert seen["built"] == ["tail -f /dev/null", "/tmp/checked"]
    assert seen["model"] == ["1", str(64 << 20)]
    assert (seen["one"][0], seen["two"][0]) == ("1", "$2")
    assert seen["one"] == seen["same"] and seen["one"][1] != seen["two"][1]


@pytest.mark.long
@pytest.mark.parametrize(
    ("compose", "cause"),
    [
        (ALONE % "pid: host", "services.default.pid is not supported"),
        (ALONE % "runtime: '${SAMPLE_METADATA_RUNTIME:-runc}'", "runtime: nvidia is not supported"),
        (f"services: {{main: {{{IDLE}}}}}", "x-default"),
        ("services: {default: {image: mine, x-local: true}}", "mine is x-local"),
        (f"x-aenv: {{gpus: 1}}\nservices: {{default: {{{IDLE}}}}}", "x-aenv: gpus"),
    ],
    ids=["key", "one sample's value", "no default", "local image", "option"],
)
def test_what_cannot_run_is_refused_before_any_sample(inspect, compose, cause):
    inspect.write("compose.yaml", compose)
    last = {"input": "true", "metadata": {"runtime": "nvidia"}}
    report = inspect.eval({"first": {"input": "true"}, "last": last})
    assert (report["status"], report["samples"]) == ("error", {})
    assert cause in report["error"]


@pytest.mark.long
def test_a_crash_a_full_disk_and_a_time_limit_are_the_agents(inspect):
    inspect.write("compose.yaml", ALONE % "privileged: true, tmpfs: '/tmp:size=64k'")
    report = inspect.eval(
        {
            "crash": {"input": "echo 42 >/tmp/answer; echo b >/proc/sysrq-trigger"},
            "full": {"input": "cat /dev/zero >/tmp/fill"},
            "late": {"input": "echo 42 >/tmp/answer; sleep 999"},
        },
        time_limit=30,
    )
    outcomes = {
        name: (s["score"], s["error"], s["retries"]) for name, s in report["samples"].items()
    }
    assert outcomes == {"crash": ("0", None, []), "full": ("0", None, []), "late": ("1", None, [])}


@pytest.mark.long
def test_time_that_the_host_took_is_not_the_agents(inspect):
    inspect.write("compose.yaml", ALONE % "")
    report = inspect.eval({"slow": {"input": "be_kept_waiting"}}, time_limit=25, retry_on_error=0)
    assert report["samples"]["slow"]["score"] == "nan", report
    assert "its node kept" in report["samples"]["slow"]["error"]


@pytest.mark.long
def test_inspect_can_inject_its_own_tools(inspect):
    inspect.write("compose.yaml", ALONE.replace("tools", "base").replace("256", "512") % "")
    create = {"command": "create", "path": "/tmp/answer", "file_text": "42"}
    report = inspect.eval({"edit": {"input": json.dumps(create)}}, editor=True)
    assert report["mean"] == 1, report


@pytest.mark.long
def test_an_interrupt_leaves_nothing(inspect):
    inspect.write("compose.yaml", ALONE % "")
    report = inspect.eval({"busy": {"input": "sleep 999"}, "impatient": {"input": "interrupt"}})
    assert report["status"] == "cancelled"
    assert not any(each["score"] for each in report["samples"].values())


@pytest.mark.long
def test_what_is_not_cleaned_up_is_kept_until_it_is(inspect, tools):
    inspect.write("compose.yaml", ALONE % "")
    inspect.eval({"kept": {"input": "echo 42 >/tmp/answer"}}, sandbox_cleanup=False)
    (snapshot,) = re.findall(r"kept: aenv snapshot restore (\S+)", inspect.done.stdout)
    with inspect.fleet.create(snapshot).get() as box:
        assert box.read_file("/tmp/answer").get() == b"42\n"

    with inspect.fleet.job() as running:
        orphan = tools.tag(f"inspect/{'0' * 16}:job-{'0' * 16}").get()
        in_use = tools.tag(f"inspect/{'0' * 16}:{running.id}").get()
        done = inspect.run(PROGRAMS / "inspect", "sandbox", "cleanup", "aenv")
        in_use.delete().get()
    assert done.stdout.splitlines() == [f"Deleted {snapshot}", f"Deleted {orphan.name}"]


@pytest.mark.long
@pytest.mark.skipif(not PROGRAMS.exists(), reason="scripts/setup.sh --tests installs Inspect")
def test_the_provider_fits_inspects_own_types(tmp_path):
    python = "--python-executable", PROGRAMS / "python", "--python-version", "3.12"
    mypy = sys.executable, "-m", "mypy", *python, "--cache-dir", tmp_path
    subprocess.run([*mypy, "client/aenv_client/integrations/inspect"], cwd=CHECKOUT, check=True)
