"""The code interpreter and E2B's default template, by the real SDK.

The templates take minutes to make, so CI runs the interpreter's server on the host instead.
"""

import base64
import json
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from textwrap import dedent

import e2b
import httpx
import pytest
from e2b_code_interpreter import Sandbox
from packaging.version import Version

from tests.rigs import head_start, npm
from tests.rigs.embedded import Embedded
from tests.rigs.waiting import eventually

AWKWARD = 'it\'s "$(odd)" \\ `!x` 世界\nand more'
pytestmark = pytest.mark.timeout(1800)  # the first to want a template waits for it

READ = {
    "python": "import os; print(os.environ.get('{}', 'unset'))",
    "js": "console.log(process.env.{} ?? 'unset')",
    "bash": 'echo "${{{}-unset}}"',
}


@pytest.fixture(scope="module", autouse=True)
def e2b_environment():
    """In place of the shared stack's."""
    with pytest.MonkeyPatch.context() as patch:
        for name in [name for name in os.environ if name.startswith("E2B_")]:
            patch.delenv(name)
        patch.setenv("E2B_API_URL", "http://127.0.0.1:1")
        yield patch


@pytest.fixture(scope="module")
def stack(tmp_path_factory, e2b_environment):
    """With the gateway's usual settings, and the variables that `aenv env` gives."""
    stack = Embedded(head_start.give_to_home(tmp_path_factory.mktemp("interpreter") / "home"))
    parts = {"redis_port": 0, "flower_enabled": False}
    with stack.running(gateway={"port": 0}, node={"vmm": "qemu"}, stack=parts):
        for line in stack.output("env").splitlines():
            name, _, value = line.removeprefix("export ").partition("=")
            e2b_environment.setenv(name, value.strip("'"))
        yield stack


def once_made(kind, **options):
    """With the SDK's usual timeout, which must never be what ends the wait."""

    def attempt():
        try:
            return kind.create(timeout=3600, **options)
        except e2b.ServiceBusyException as error:
            assert "is being made" in str(error)
            return None

    return eventually(attempt, 1500)


@pytest.fixture(scope="module")
def in_guest(stack):
    with once_made(Sandbox, envs={"GIVEN": AWKWARD}) as box:
        box.connection_config.request_timeout = 600  # an emulated kernel is slow to start
        yield box


@pytest.fixture(scope="module")
def on_host(tmp_path_factory):
    home = tmp_path_factory.mktemp("interpreter")
    module = "aenv_workers.templates.interpreter"
    argv = [sys.executable, "-m", module, "0", home, variables := home / "variables"]
    env = {"PATH": npm.PATH, "NODE_PATH": npm.installed("typescript@4.8"), "IPYTHONDIR": home}
    with subprocess.Popen(argv, env=os.environ | env, stdout=subprocess.PIPE) as server:
        try:
            url = f"http://127.0.0.1:{int(server.stdout.readline().split()[-1])}"
            variables.write_text(f"GIVEN={AWKWARD}\0")
            yield Sandbox(
                sandbox_id="host",
                sandbox_domain="localhost",
                envd_version=Version("0.5.0"),
                envd_access_token=None,
                traffic_access_token=None,
                connection_config=e2b.ConnectionConfig(sandbox_url=url, request_timeout=600),
            )
        finally:
            server.kill()


@pytest.fixture(
    scope="module", params=["on_host", pytest.param("in_guest", marks=pytest.mark.long)]
)
def box(request):
    return request.getfixturevalue(request.param)


def ran(box, code, **options):
    execution = box.run_code(dedent(code), **options)
    assert not execution.error, execution.error
    return execution


def printed(box, code, **options):
    return "".join(ran(box, code, **options).logs.stdout)


def chart(box, code):
    [result] = ran(box, f"import matplotlib.pyplot as plt\n{dedent(code)}\nplt.show()").results
    assert base64.b64decode(result.png).startswith(b"\x89PNG")
    return result.chart.to_dict()


@pytest.mark.parametrize(
    ("language", "first", "second"),
    [
        (None, "import asyncio; x = await asyncio.sleep(0, 41)", "print(x + 1)"),
        ("js", "const x = await Promise.resolve(41)", "console.log(x + 1)"),
        ("js", "import { sep as y } from 'path'", "console.log(y.charCodeAt(0) - 5)"),
        ("ts", "import os from 'os'; const x: number = 41", "console.log(x + os.EOL.length)"),
        ("bash", "PROMPT_COMMAND=; declare x=41; next() {\n echo $((x + 1))\n}", "next"),
    ],
)
def test_state_lasts(box, language, first, second):
    count = ran(box, first, language=language).execution_count
    assert ran(box, first, language=language).execution_count == count + 1
    assert printed(box, second, language=language) == "42\n"


def test_output_is_streamed_whole_and_includes_the_childrens(box):
    code = """
        import os, signal, time
        signal.signal(signal.SIGUSR1, lambda *_: woken.append(1))
        woken = []
        print(os.getpid())
        while not woken: time.sleep(0.05)
        os.system("printf 'child\\\\377' >&2")
        print("é" * 1_000_000, end="")
    """

    def wake(message):
        if message.line.strip().isdecimal():
            ran(box, f"kill -USR1 {message.line}", language="bash")

    logs = ran(box, code, on_stdout=wake).logs
    assert ("".join(logs.stdout[1:]), logs.stderr) == ("é" * 1_000_000, ["child\ufffd"])
    assert printed(box, "!echo $((6 * 7))").strip() == "42"
    assert len(printed(box, "console.log('x'.repeat(1e6))", language="js")) == 1_000_001


@pytest.mark.parametrize(
    ("language", "code", "name", "value", "traced"),
    [
        (None, "def inner():\n  {}['k']\ninner()", "KeyError", "'k'", "in inner"),
        (None, "1 +", "SyntaxError", "invalid syntax", "1 +"),
        (None, "raise SystemExit(3)", "SystemExit", "3", ""),
        (None, "input()", "EOFError", "EOF", "input()"),
        (None, "%nothing", "UsageError", "not found", ""),
        ("js", "(function inner() { null.x })()", "TypeError", "null", "at inner"),
        ("js", "Promise.reject('no')", "Error", "no", ""),
        ("js", "1 +", "SyntaxError", "Unexpected", ""),
        ("ts", "let x: = 1", "SyntaxError", "Type expected", ""),
        ("bash", "cat; (exit 3)", "ExitStatus", "3", ""),
        ("bash", "echo 'open", "ExitStatus", "", ""),
    ],
)
def test_an_error_is_described_and_the_kernel_lives(box, language, code, name, value, traced):
    execution = box.run_code(code, language=language)
    error = execution.error
    assert (error.name, value in error.value, traced in error.traceback) == (name, True, True), (
        error
    )
    assert "\x1b" not in error.traceback
    assert ran(box, "", language=language).execution_count == execution.execution_count + 1


def test_results_come_in_each_of_their_formats(box):
    code = """
        import numpy, pandas
        from IPython.display import HTML
        from PIL import Image
        display(HTML("<b>x</b>"), {"a": numpy.arange(2), 1: float("nan")}, [object()])
        display({"text/latex": "$x$", "my/own": [1]}, raw=True)
        Image.new("RGB", (2, 2)).save("saved.png")
        pandas.DataFrame({"n": [1.5, None], "day": pandas.to_datetime(["2020-01-02", None])})
    """
    html, data, opaque, raw, image, frame = ran(box, code).results
    assert (html.html, html.is_main_result) == ("<b>x</b>", False)
    assert (data.json, opaque.formats()) == ({"a": [0, 1], "1": None}, ["text"])
    assert (raw.latex, raw.extra) == ("$x$", {"my/own": [1]})
    assert base64.b64decode(image.png).startswith(b"\x89PNG")
    assert frame.data == {"n": [1.5, None], "day": ["2020-01-02T00:00:00", None]}
    assert frame.is_main_result and "<table" in frame.html
    assert [ran(box, "'text'", language=each).text for each in ("python", "js")] == ["text"] * 2
    assert ran(box, "({a: [1]})", language="js").results[0].json == {"a": [1]}
    assert ran(box, "1;").results == []


def test_lines_and_dots_become_charts(box):
    code = """
        import datetime
        days = [datetime.date(2020, 1, day) for day in (1, 2)]
        plt.plot(days, [1, 100], label="mine"); plt.plot(days, [2, float("nan")]); plt.axhline(5)
        plt.yscale("log"); plt.title("T"); plt.ylabel("Speed (m/s)"); plt.grid()
    """
    line, days = chart(box, code), ["2020-01-01T00:00:00", "2020-01-02T00:00:00"]
    facts = [line[key] for key in ("type", "title", "x_label", "y_unit", "x_scale", "y_scale")]
    assert facts == ["line", "T", None, "m/s", "datetime", "log"]
    assert line["elements"] == [
        {"label": "mine", "points": [[days[0], 1], [days[1], 100]]},
        {"label": "Line 1", "points": [[days[0], 2], [days[1], None]]},
    ]
    assert days[0] in line["x_ticks"] and len(line["x_ticks"]) == len(line["x_tick_labels"])
    code = "import pandas; pandas.Series([1, 2], pandas.date_range('2020', periods=2)).plot()"
    assert chart(box, code)["elements"][0]["points"] == [[days[0], 1], [days[1], 2]]
    dots = chart(box, "plt.colorbar(plt.scatter(['a', 'b'], [1, 2], c=[1, 2]))")
    assert (dots["type"], dots["x_scale"]) == ("scatter", "categorical")
    assert dots["elements"][0]["points"] == [["a", 1], ["b", 2]]


def test_bars_pies_and_boxes_become_charts(box):
    code = """
        import pandas
        figure, axes = plt.subplots(1, 6); figure.suptitle("All")
        axes[0].barh(["a", "b"], [3, 4], label="sold"); axes[0].set_ylabel("Who")
        pandas.DataFrame({"x": [1], "y": [2]}, ["row"]).plot.bar(ax=axes[1])
        axes[2].hist([0, 0, 4], bins=2)
        axes[3].pie([3, 1], labels=["most", "rest"], shadow=True)
        axes[4].boxplot([[1, 2, 3, 4, 100], [5, 6, 7]], patch_artist=True)
        axes[4].set_xticklabels(["one", "two"])
    """
    whole = chart(box, code)
    assert (whole["type"], whole["title"]) == ("superchart", "All")
    assert whole["elements"][0]["x_label"] == "Who"
    shown = [(c["type"], [tuple(e.values()) for e in c["elements"]]) for c in whole["elements"]]
    assert shown == [
        ("bar", [("a", "sold", 3), ("b", "sold", 4)]),
        ("bar", [("row", "x", 1), ("row", "y", 2)]),
        ("bar", [("1", "Group 0", 2), ("3", "Group 0", 1)]),
        ("pie", [("most", 270, 1), ("rest", 90, 1)]),
        ("box_and_whisker", [("one", 1, 2, 3, 4, 4, [100]), ("two", 5, 5.5, 6, 6.5, 7, [])]),
        ("unknown", []),
    ]
    [with_mean] = chart(box, "plt.boxplot([1, 2, 3, 4, 100], showmeans=True)")["elements"]
    assert with_mean["outliers"] == [100]


@pytest.mark.parametrize("language", READ)
def test_a_calls_variables_hide_the_sandboxs_for_that_call(box, language):
    def read(name, **envs):
        return printed(box, READ[language].format(name), language=language, envs=envs)[:-1]

    assert [read("GIVEN"), read("GIVEN", GIVEN="other"), read("GIVEN")] == [
        AWKWARD,
        "other",
        AWKWARD,
    ]
    assert [read("ONCE", ONCE=AWKWARD), read("ONCE")] == [AWKWARD, "unset"]


@pytest.mark.parametrize(
    ("language", "code"),
    [
        ("python", "kept = 7\nwhile True: pass"),
        ("python", "import asyncio; kept = 7; await asyncio.sleep(2.5); kept = 8"),
        ("js", "kept = 7; while (true);"),
        ("js", "kept = 7; await new Promise(() => {})"),
        ("bash", "kept=7; spin() { while :; do sleep 999; done; }; spin; kept=8"),
    ],
)
def test_a_timeout_interrupts_the_code_and_keeps_the_state(box, language, code):
    ran(box, "", language=language)
    with pytest.raises(e2b.TimeoutException):
        box.run_code(code, language=language, timeout=2)
    if "asyncio" in code:
        ran(box, "await asyncio.sleep(1)")
    show = {"python": "print(kept)", "js": "console.log(kept)", "bash": "echo $kept"}[language]
    assert printed(box, show, language=language) == "7\n"


def test_contexts_are_apart_and_can_be_restarted_while_stuck_and_removed(box):
    ran(box, "outside = 1")
    context = box.create_code_context(cwd="/usr")
    assert (context.language, context.cwd) == ("python", "/usr")
    assert box.list_code_contexts()[-1] == context
    assert box.run_code("outside", context=context).error.name == "NameError"
    assert ran(box, "import os; os.getcwd()", context=context).text == "/usr"

    def restart(_):
        restarts.append(threads.submit(box.restart_code_context, context))

    with ThreadPoolExecutor(1) as threads:
        restarts, stuck = [], "print('stuck')\nwhile True: pass"
        assert box.run_code(stuck, context=context, on_stdout=restart).error.name == "KernelDied"
        restarts[0].result()
    afresh = box.run_code("os", context=context)
    assert (afresh.error.name, afresh.execution_count) == ("NameError", 1)

    box.remove_code_context(context)
    assert context not in box.list_code_contexts()
    with pytest.raises(e2b.NotFoundException):
        box.run_code("1", context=context)


@pytest.mark.parametrize("trace", ["echo $LINENO", "printf {}"])
def test_what_a_trap_prints_is_no_report(box, trace):
    context = box.create_code_context(language="bash")
    ran(box, f"trap '{trace}' DEBUG; true", context=context)
    assert box.run_code("(exit 3)", context=context).error.value == "3"


def test_the_answer_to_a_queued_call_begins_at_once(on_host):
    def post(code):
        url = f"{on_host._jupyter_url}/execute"
        return httpx.stream("POST", url, json={"code": code}, timeout=60, trust_env=False)

    with post("while True: pass"), post("1") as queued:
        assert json.loads(next(queued.iter_lines())) == {"type": "keepalive"}
    assert ran(on_host, "2").text == "2"  # as the loop was interrupted when its caller left


def test_a_kernel_that_exits_is_reported_and_replaced(box):
    execution = box.run_code("sleep 5 & echo last; exit 4", language="bash")
    assert (execution.error.name, "exited with 4" in execution.error.value) == ("KernelDied", True)
    assert execution.logs.stdout == ["last\n"]
    assert printed(box, "echo again", language="bash") == "again\n"


def test_what_cannot_be_done_is_refused_by_name(on_host):
    with pytest.raises(e2b.SandboxException, match=r"400.*bash, and not 'r'"):
        on_host.run_code("1", language="r")
    with pytest.raises(e2b.SandboxException, match=r"400.*no folder '/missing'"):
        on_host.create_code_context(cwd="/missing")
    bodies = [[], {"code": 1}, {"env_vars": {"A=": ""}}, {"env_vars": {"A": "\0"}}, {"env_vars": 1}]
    for body in ("{", *map(json.dumps, bodies)):
        reply = httpx.post(f"{on_host._jupyter_url}/execute", content=body, trust_env=False)
        assert reply.status_code == 400, body


@pytest.mark.long
def test_forks_pauses_and_snapshots_keep_the_state(in_guest):
    dice = "import numpy, random; print(random.random(), numpy.random.rand())"
    report = "import os; print(state, os.environ['E2B_SANDBOX_ID'], os.getcwd())"
    with Sandbox.create(network={"allow_public_traffic": False}, timeout=3600) as box:
        with Sandbox.create() as other:
            assert len({*printed(box, dice).split(), *printed(other, dice).split()}) == 4
        ran(box, "state = 1")
        [child] = box.fork()
        snapshot = box.create_snapshot(request_timeout=600)
        ran(box, "state = 2")
        box.pause(request_timeout=600)
        box.connect(timeout=3600, request_timeout=600)
        with child, Sandbox.create(snapshot.snapshot_id, request_timeout=600) as restored:
            for each, state in ((box, 2), (child, 1), (restored, 1)):
                assert printed(each, report) == f"{state} {each.sandbox_id} /home/user\n"


@pytest.mark.long
def test_the_server_outlives_a_lack_of_memory_and_being_killed(in_guest):
    with Sandbox.create(timeout=3600) as box:
        hog = "hog = [bytearray(b'x') * (64 << 20) for _ in range(99)]"
        assert box.run_code(hog).error.name == "KernelDied"
        assert ran(box, "import os; os.getuid()", timeout=600).text == "0"
        box.commands.run(
            "kill -9 $(pgrep -xf '/usr/bin/python3 -Pm aenv_interpreter .*')", user="root"
        )
        wait = "sleep 1; until curl -fs localhost:49999/health; do sleep 1; done"
        box.commands.run(wait, timeout=600)
        assert ran(box, "6 * 7").text == "42"


@pytest.mark.long
def test_a_template_built_on_the_interpreter_has_it(in_guest):
    template = e2b.Template().from_template("code-interpreter-v1").set_envs({"MINE": "yes"})
    e2b.Template.build(template.run_cmd("echo 'value = 42' > own.py"), "own", memory_mb=1024)
    with Sandbox.create("own") as box:
        assert printed(box, "import os, own; print(own.value, os.getenv('MINE'))") == "42 yes\n"


@pytest.mark.long
def test_the_javascript_sdk_runs_code(in_guest, tmp_path):
    (tmp_path / "node_modules").symlink_to(npm.installed("@e2b/code-interpreter"))
    script = """
        import { Sandbox } from "@e2b/code-interpreter";
        const box = await Sandbox.create({ envs: { A: "b" } });
        const code = "import os, matplotlib.pyplot as p; print(os.getenv('A')); p.bar(['x'], [2]);";
        const { logs, results } = await box.runCode(code, { timeoutMs: 600_000 });
        const contexts = await box.listCodeContexts();
        console.log(JSON.stringify([logs.stdout, results[0].chart.type, contexts.length]));
        await box.kill();
    """
    argv, env = ["node", "--input-type=module", "-e", script], os.environ | {"PATH": npm.PATH}
    output = subprocess.check_output(argv, env=env, cwd=tmp_path, timeout=900)
    assert json.loads(output) == [["b\n"], "bar", 2]


@pytest.mark.long
def test_the_default_template_has_node_and_a_compiler(stack):
    script = """
        cd /code; echo 'int main() { return 0; }' > none.c; gcc none.c -o /usr/local/bin/none
        none && node -p '6 * 7' && which npm g++ make && whoami
    """
    with once_made(e2b.Sandbox) as box:
        said = box.commands.run(script, timeout=600).stdout.split()
        assert said == ["42", "/usr/bin/npm", "/usr/bin/g++", "/usr/bin/make", "user"]
        assert box.get_info().template_id == "base"
    made = stack.json("template", "list")
    stack.output("pull", "e2b-base")
    assert {each["id"] for each in stack.json("template", "list")} == {each["id"] for each in made}

    log = []
    with pytest.raises(e2b.BuildException):
        template = e2b.Template().from_base_image().run_cmd("which node; exit 1")
        e2b.Template.build(template, "on-base", on_build_logs=log.append)
    assert "/usr/bin/node" in [entry.message for entry in log]
