"""The first release's real stack fills a home, and today's takes it over.

That release's documented programs then run, unchanged, on today's code.
"""

import gzip
import json
import re
import sys
from pathlib import Path
from types import SimpleNamespace

import httpx
import pytest

from aenv_broker.settings import load_settings
from aenv_client import Fleet, errors
from tests.rigs import head_start, oci
from tests.rigs.embedded import Embedded
from tests.rigs.networked import sealed_host
from tests.rigs.release import SCRIPTS, Release, output_of
from tests.rigs.tunnel_target import caller_seen_by_target, running_target

CONFIG = {
    "node": {"vmm": "qemu", "default_resources": {"memory_mb": 256}},
    "stack": {"flower_enabled": False, "redis_port": 0},
}


@pytest.fixture(scope="module")
def release(tmp_path_factory):
    return Release(tmp_path_factory.mktemp("release"))


@pytest.fixture(scope="module")
def left(release, tmp_path_factory):
    """What the release left behind when it was stopped."""
    stack = release.stack(tmp_path_factory.mktemp("upgrade") / "home")
    tasks = release.folder / "examples/rollout/tasks.jsonl"
    first = json.loads(tasks.read_text().splitlines()[0])
    part = tasks.with_name("part.jsonl")
    part.write_text(json.dumps(first | {"variants": first["variants"][:1]}))
    with stack.running(**CONFIG):
        made = json.loads(release.python("populate.py", stack=stack))
        stack.output("rollout", part, "--out", results := stack.home.parent / "results.jsonl")
        key = stack.output("key", "create", "ci")
    assert (stack.processes(), stack.mounts()) == ([], [])
    return SimpleNamespace(**made, home=stack.home, tasks=tasks, results=results, key=key)


@pytest.fixture(scope="module")
def stack(left):
    with Embedded(left.home).running(**CONFIG, gateway={"port": 0}) as stack:
        yield stack
    assert (stack.processes(), stack.mounts()) == ([], [])


@pytest.fixture(scope="module")
def fleet(stack):
    with Fleet.connect(stack.redis_url) as fleet:
        yield fleet


def said(box, command):
    result = box.exec(command).get()
    assert result.exit_code == 0, result
    return result.stdout.decode()


def word_remembered_in(box, left):
    (found,) = [each for each in box.processes().get() if each.tag == "remembers"]
    assert found.process.id == left.process
    found.process.write("\n").get()
    return found.process.wait().get().stdout.split()[-1]


def test_the_store_is_sound_and_a_collection_loses_nothing(stack, fleet):
    """It comes first, so that the tests below use what the collection left."""

    def named_items():
        """All that is stored under `base` is the release's boot of it, which is only a cache."""
        items = fleet.store.usage().get().items
        return {(item.kind, item.name) for item in items if item.name != "base"}

    before = named_items()
    assert {kind for kind, _ in before} == {"template", "snapshot", "paused"}
    assert stack.output("store", "verify").startswith("clean")
    assert fleet.store.gc().get().layers > 0
    assert named_items() == before
    assert fleet.store.verify().get().clean


@pytest.mark.long
def test_a_long_history_that_the_release_stored_is_compacted(release, tmp_path):
    write = "dd if=/dev/urandom of=/f bs=1M count=4 conv=notrunc 2> /dev/null; sync; cksum /f"
    with release.stack(tmp_path / "home").running(**CONFIG) as old:
        sandbox = old.output("run")
        for turn in range(8):
            if turn:
                old.output("resume", sandbox)
            checksum = old.output("exec", sandbox, "--", "sh", "-c", write)
            old.output("pause", sandbox, "--durability", "repository")
    with Embedded(old.home).running(**CONFIG) as stack, Fleet.connect(stack.redis_url) as fleet:
        before = fleet.store.usage().get().total_bytes
        assert fleet.store.gc().get().compacted == 1
        assert before - fleet.store.usage().get().total_bytes > 7 * (8 << 20)
        (box := fleet.sandbox(sandbox).get()).resume().get()
        assert said(box, "echo 3 > /proc/sys/vm/drop_caches; cksum /f").strip() == checksum
        assert fleet.store.verify().get().clean


def test_the_paused_sandbox_resumes_with_its_process_files_and_watch(fleet, left):
    with fleet.sandbox(left.sandbox).get() as box:
        assert (box.info.state, box.info.metadata) == ("paused", {"owner": "ada"})
        box.resume().get()
        assert said(box, "echo $COLOUR; cat /work/note") == "green\nafter the snapshot"
        assert "note" in {event.name for event in box.watching(left.watch).poll().get()}

        box.pause(durability="repository").get()  # today's layers on top of the release's
        box.resume().get()
        assert word_remembered_in(box, left) == b"swordfish"


def test_the_snapshot_restores_and_its_old_envd_does_everything(fleet, left):
    assert fleet.snapshot("ready").get().id == left.snapshot
    with fleet.create("ready").get() as box:
        assert said(box, "md5sum /proc/1/exe") == left.envd
        assert said(box, "hostname; cat /work/note") == f"{box.id}\nbefore the snapshot"
        result = box.exec("cat; echo no >&2; sleep 600 & exit 3", stdin="yes").get()
        assert (result.exit_code, result.stdout, result.stderr) == (3, b"yes", b"no\n")
        assert box.exec("sleep 600", timeout=0.2).get().timed_out

        with box.watch("/work").get() as watch:
            box.write_file("/work/draft", "new").get()
            box.move("/work/draft", "/work/page").get()
            assert ("moved_to", "page") in {(x.kind, x.name) for x in watch.poll().get()}
        assert box.read_file("/work/page").get() == b"new"
        assert [each.path for each in box.list_files("/work").get()] == ["/work/note", "/work/page"]

        serve = (
            "import socket; listener = socket.create_server(('127.0.0.1', 7000)); print(flush=True)"
            "\nwhile peer := listener.accept()[0]: peer.send(peer.recv(9).upper())"
        )
        server = box.spawn(["python3", "-S", "-c", serve], tag="server").get()
        next(iter(server.stream()))
        assert {each.tag for each in box.processes().get()} >= {"remembers", "server"}

        (child,) = box.fork().get()
        with child:
            assert said(child, "hostname; cat /work/page") == f"{child.id}\nnew"
            for each in (box, child):
                with each.connect(7000).get() as connection:
                    connection.write(b"ping").get()
                    assert connection.read().get() == b"PING"
                assert word_remembered_in(each, left) == b"swordfish"


def test_the_old_envd_names_the_way_to_a_shell_and_a_tunnel(fleet):
    with fleet.create("ready").get() as box, running_target() as server:
        for refused in (box.shell(), box.tunnel(9000, to=server.address)):
            with pytest.raises(errors.IncompatibleSnapshot, match=r"resume\(reboot=True\)"):
                refused.get()
        box.pause().get()
        box.resume(reboot=True).get()
        assert box.shell().get().run("cat /work/note").get().stdout == b"before the snapshot"
        with box.tunnel(9000, to=f"http://{server.address}").get():
            assert caller_seen_by_target(box, 9000) == box.id


def test_the_template_starts_with_todays_envd(fleet, left):
    assert fleet.template("app:1").get().info.id == left.template
    with fleet.create("app:1").get() as box:
        assert (
            said(box, "echo $MADE_BY $PWD; cat greeting shouted") == "release /app\nhello\nHELLO\n"
        )
        assert said(box, "md5sum /proc/1/exe") != left.envd


def test_the_key_opens_the_gateway(stack, left):
    def status(key):
        url = f"{stack.api_url}/sandboxes"
        return httpx.get(url, headers={"X-API-Key": key}, timeout=60, trust_env=False).status_code

    assert (status(left.key), status("e2b_" + "0" * 40)) == (200, 401)


def test_the_example_rollout_carries_on_in_the_same_file(stack, left):
    (earlier,) = left.results.read_text().splitlines()
    summary = stack.json("rollout", left.tasks, "--out", left.results)
    assert (summary["from_earlier_runs"], summary["episodes"]) == (1, 5)
    lines = left.results.read_text().splitlines()
    assert lines[0] == earlier
    assert sorted((x["task"], x["variant"], x["reward"]) for x in map(json.loads, lines)) == [
        ("slug", "accents", 1),
        ("slug", "cheat", 0),
        ("slug", "words", 2 / 3),
        ("unique", "1", 0),
        ("unique", "2", 1),
    ]
    collected = left.results.parent / json.loads(earlier)["files"]["/work/slug.py"]
    assert "re.findall" in collected.read_text()


@pytest.mark.long
def test_best_of_16_runs(release, stack, tmp_path):
    write_stand_in_for_inflection(tmp_path)
    offline = {"PIP_NO_INDEX": "1", "PIP_FIND_LINKS": str(tmp_path), "PIP_NO_CACHE_DIR": "1"}
    command = sys.executable, release.folder / "examples/best_of_16.py", "--connect", "--forks", "2"
    printed = output_of(*command, env=stack.env | offline | {"COLUMNS": "120"})
    assert "With the bug, 2 of 4 tests pass" in printed
    rows = re.findall(r"(\d)/4\W+([\d.]+)\W+(yes|no)", printed)
    assert rows == [("3", "0.750", "yes"), ("4", "1.000", "yes")]


def write_stand_in_for_inflection(folder):
    """A source distribution that pip can read with no index, and with four tests instead of 455."""
    metadata = "Metadata-Version: 2.1\nName: inflection\nVersion: 0.5.1\n"
    files = {
        "pyproject.toml": (
            "[build-system]\nrequires = []\nbuild-backend = 'backend'\nbackend-path = ['.']\n"
        ),
        "backend.py": (
            "from pathlib import Path\n"
            "def prepare_metadata_for_build_wheel(folder, config_settings=None):\n"
            "    (info := Path(folder, 'inflection-0.5.1.dist-info')).mkdir()\n"
            f"    (info / 'METADATA').write_text({metadata!r})\n"
            "    return info.name\n"
        ),
        "inflection/__init__.py": "def is_teen(number): return number % 100 in (11, 12, 13)\n",
        "test_inflection.py": (
            "from inflection import is_teen\n"
            "def test_1(): assert not is_teen(1)\n"
            "def test_11(): assert is_teen(11)\n"
            "def test_21(): assert not is_teen(21)\n"
            "def test_113(): assert is_teen(113)\n"
        ),
    }
    members = (oci.file(f"inflection-0.5.1/{name}", text) for name, text in files.items())
    (folder / "inflection-0.5.1.tar.gz").write_bytes(gzip.compress(oci.tar_of(*members)))


def test_the_snapshot_outlasts_a_collection_of_all_else(fleet):
    fleet.store.gc(caches=True).get()
    assert fleet.store.verify().get().clean
    with fleet.create("ready").get() as box:
        assert box.read_file("/work/note").get() == b"before the snapshot"


def test_the_readmes_python_example_runs(release, tmp_path):
    (example,) = re.findall(
        r"```python\n(.*?)```", (release.folder / "README.md").read_text(), re.S
    )
    env = Embedded(tmp_path / "home").env | {"AENV_NODE_SPARE_VMMS": "0"}
    printed = output_of(sys.executable, "-c", example, env=env, cwd=tmp_path)
    assert printed.strip() == repr([b"41\n"] * 16)


@pytest.mark.long
def test_the_examples_for_harbor_and_mini_swe_agent_run(release, tmp_path):
    if not (python := Path(sys.prefix, "integrations/bin/python")).exists():
        pytest.skip("scripts/setup.sh --tests installs Harbor and mini-swe-agent")
    stack = Embedded(head_start.give_to_home(tmp_path / "home"))
    env = stack.env | {
        "HOME": str(tmp_path),
        "HARBOR_TELEMETRY": "off",
        "LITELLM_LOCAL_MODEL_COST_MAP": "True",
        "MSWEA_SILENT_STARTUP": "1",
    }

    def lines_of(example):
        script = release.folder / "examples" / example
        return output_of(python, script, env=env, cwd=tmp_path).splitlines()

    with sealed_host(), stack.running(**CONFIG):
        assert lines_of("harbor_trials.py") == ["right: {'reward': 1.0}", "wrong: {'reward': 0.0}"]
        assert lines_of("mini_swe_agent_runs.py") == ["right: reward 1.0", "wrong: reward 0.0"]


def test_the_example_configurations_load(release):
    files = sorted((release.folder / "examples/config").iterdir())
    assert len([load_settings(file, environ={}) for file in files]) == 3


@pytest.fixture(scope="module")
def interfaces(release):
    today = output_of(sys.executable, "-P", SCRIPTS / "interface.py")
    return json.loads(release.python("interface.py")), json.loads(today)


@pytest.mark.parametrize(
    ("part", "sample"),
    [
        ("client", "Sandbox.exec(timeout=)"),
        ("command", "aenv snapshot create --name VALUE"),
        ("gateway", "POST /sandboxes/{}/fork"),
        ("settings", "storage.overlaybd.s3.bucket"),
    ],
)
def test_all_that_the_release_offered_is_still_there(interfaces, part, sample):
    then, now = (set(each["offered"][part]) for each in interfaces)
    assert sample in then
    assert sorted(then - now) == []


@pytest.mark.parametrize("part", ["client", "command"])
def test_nothing_demands_an_argument_that_it_did_not(interfaces, part):
    then, now = (each["demanded"][part] for each in interfaces)
    assert {name: new for name in then if (new := set(now[name]) - set(then[name]))} == {}
