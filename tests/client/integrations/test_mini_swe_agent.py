import json
import signal

import pytest

from aenv_client.integrations._sizing import Size, size_for
from aenv_client.integrations._transcript import Transcript
from tests.rigs import oci
from tests.rigs.networked import another_node
from tests.rigs.waiting import eventually

CLASS = "aenv_client.integrations.mini_swe_agent.AenvEnvironment"
SUBMIT = "echo COMPLETE_TASK_AND_SUBMIT_FINAL_OUTPUT"


@pytest.fixture(scope="module")
def seen(frameworks, tmp_path_factory):
    image = oci.busybox_image(
        entrypoint=["sh", "-c", 'echo "$@" >/tmp/started; exec "$@"', "sh"],
        cmd=["false"],
        healthcheck={"Test": ["CMD", "false"]},
    )
    layout = oci.write_layout(tmp_path_factory.mktemp("serving"), image)
    frameworks.fleet.pull(f"oci:{layout}", name="serving").get()
    seen = json.loads(frameworks.run("python", "-m", "mini_probes", status=-signal.SIGKILL).stdout)
    yield seen
    frameworks.fleet.cancel_job(frameworks.fleet.sandbox(seen["held"]).get().info.job).get()


def cause_of_end(frameworks, sandbox):
    box = frameworks.fleet.sandbox(sandbox).get()
    return eventually(lambda: box.refresh().get().cause, 120, 0.5).message


def scripted(folder, command):
    reply = {"role": "assistant", "content": "", "extra": {"actions": [{"command": command}]}}
    model = {"model_class": "deterministic", "model_name": "script", "outputs": [reply]}
    (folder / "model.yaml").write_text(json.dumps({"model": model}))
    return "-c", folder / "model.yaml"


@pytest.mark.long
def test_the_example_rewards_only_the_right_solution(frameworks):
    lines = frameworks.example("mini_swe_agent_runs.py")
    assert lines == ["right: reward 1.0", "wrong: reward 0.0"]


def test_the_command_line_selects_it_and_leaves_nothing(frameworks, tmp_path):
    config = "-c", "mini.yaml", "-c", "environment.image=base"
    script = scripted(tmp_path, f"{SUBMIT}; hostname; echo $PAGER")
    unattended = "--yolo", "--exit-immediately", "--task", "Say your name.", "-o", tmp_path / "run"
    frameworks.run("mini", "--environment-class", CLASS, *config, *script, *unattended)
    info = json.loads((tmp_path / "run").read_text())["info"]
    assert info["submission"] == f"{info['sandbox_id']}\ncat\n"
    assert "closed" in cause_of_end(frameworks, info["sandbox_id"])


@pytest.mark.long
def test_swebench_leaves_out_an_instance_that_never_had_its_chance(frameworks, tmp_path):
    images = {"fine": "base", "imageless": f"oci:{tmp_path}/missing", "lost": "base"}
    (tmp_path / "data").mkdir()
    (tmp_path / "data" / "test.jsonl").write_text(
        "\n".join(
            json.dumps({"instance_id": name, "image_name": image, "problem_statement": name})
            for name, image in images.items()
        )
    )
    out, config = tmp_path / "out", ("-c", "swebench.yaml", *scripted(tmp_path, f"{SUBMIT}; pwd"))
    config += "-c", "model.model_class=mini_model.CancellingModel"
    data = "--subset", tmp_path / "data", "--split", "test"
    frameworks.run("python", "-m", "aenv_client.integrations.swebench", *data, *config, "-o", out)
    predictions = json.loads((out / "preds.json").read_text())
    assert {name: p["model_patch"] for name, p in predictions.items()} == {"fine": "/testbed\n"}
    lost = json.loads((out / "lost" / "lost.traj.json").read_text())
    assert lost["info"]["exit_status"] == "EpisodeLost"


def test_commands_get_the_configured_folder_variables_and_network(seen):
    assert seen["settings"]["output"] == "/srv/new config host unset unset\n"
    assert seen["egress"] == ["web.test"]


def test_the_entrypoint_runs_with_another_cmd_and_need_not_be_healthy(seen):
    assert seen["entrypoint"] == "sleep infinity\n"


def test_both_streams_come_in_order(seen):
    assert seen["streams"] == {"output": "1\n2\n3\ufffd", "returncode": 4, "exception_info": ""}


def test_the_model_is_told_of_a_timeout_or_a_malformed_command(seen):
    assert (seen["timeout"]["output"], seen["timeout"]["returncode"]) == ("/etc\n", -1)
    assert "timed out after 3 seconds" in seen["timeout"]["exception_info"]
    assert "NUL" in seen["malformed"]["exception_info"]


def test_only_a_command_that_succeeds_submits(seen):
    assert seen["submission"] == {"exit_status": "Submitted", "submission": "a\r\n\nb"}
    assert seen["failed submission"]["returncode"] == 1


def test_template_variables_describe_the_guest(seen):
    wanted = {"system": "Linux", "node": seen["lost"]["sandbox_id"], "cwd": "/srv/new", "extra": 1}
    assert {name: seen["variables"][name] for name in wanted} == wanted


def test_a_lost_machine_ends_the_run_and_is_named_in_its_trajectory(seen):
    assert seen["lost"]["exit_status"] == "EpisodeLost"
    assert seen["lost"]["config"]["environment_type"] == CLASS
    assert seen["lost"]["config"]["environment"]["image"] == "base"


def test_a_crash_of_its_own_making_is_the_agents(seen):
    assert seen["crashed"]["exit_status"] == "GuestCrashed"


def test_stalling_until_the_sandbox_is_killed_earns_no_retry(seen):
    assert seen["stalled"]["exit_status"] == "SandboxKilled"


def test_the_default_size_has_room_for_a_test_suite(seen):
    assert seen["size"] == "2 vCPU and 4096 MiB"


def test_a_size_is_the_tasks_then_the_sources_then_what_a_node_can_back(frameworks, tmp_path):
    fleet = frameworks.fleet

    def size(source, vcpu=None, memory_mb=None, **labels):
        return tuple(
            fleet._session.run(size_for(fleet, Size(vcpu, memory_mb), source, labels)).get()
        )

    (tmp_path / "Dockerfile").write_text("FROM base")
    template = fleet.build(tmp_path, name="sized", memory_mb=320).get()
    assert (size("sized"), size("sized", 1, 640)) == ((2, 320), (1, 640))
    template.delete().get()
    assert size("127.0.0.1:1/never/pulled:1", 4) == (4, 4096)
    with fleet.create().get() as box:
        snapshot = box.snapshot().get()
    assert size(snapshot.id) == (None, None)
    snapshot.delete().get()
    small = {"labels": {"pool": "small"}, "memory_limit_mb": 1000}
    with another_node(frameworks.target, "small", network={}, **small):
        assert (size("base", pool="small"), size("base")) == ((2, 896), (2, 4096))


def test_a_wrong_config_is_refused(seen):
    assert seen["no image"].endswith("give the environment either an image or a dockerfile")
    assert seen["docker's key"] == "InvalidRequest: run_args: unknown key"


def test_a_dropped_environment_takes_its_sandbox(seen):
    assert seen["dropped"] == "killed"


@pytest.mark.long
def test_a_killed_process_takes_its_sandbox(frameworks, seen):
    assert "lease" in cause_of_end(frameworks, seen["held"])


@pytest.mark.parametrize(
    ("pieces", "text"),
    [(["ab", "cé", "f"], "abcéf"), (["abcd", "efgh", "i"], "abc\n[3 bytes were left out]\nghi")],
)
def test_long_output_loses_its_middle(pieces, text):
    transcript = Transcript(limit=6)
    for piece in pieces:
        transcript.add(piece.encode())
    assert str(transcript) == text
