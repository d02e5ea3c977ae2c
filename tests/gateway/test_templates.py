"""Template builds, by the real E2B SDK."""

import asyncio
import io
import tarfile

import e2b
import pytest
from e2b import AsyncTemplate, Template, TemplateBuildStatus
from e2b.exceptions import BuildException, TemplateException, TemplateNotFoundException

from tests.rigs import oci
from tests.rigs.embedded import Embedded
from tests.rigs.gateways import running_gateway
from tests.rigs.registry import running_registry
from tests.rigs.waiting import eventually

LOGIN = ("someone", "a: password")
AWKWARD = "a 'b' \"c\" \\d $(e) `f` $$ <<EOF #g\nRUN h"


@pytest.fixture(scope="module")
def registry(tmp_path_factory):
    with running_registry(tmp_path_factory.mktemp("registry"), LOGIN) as registry:
        yield registry


@pytest.fixture(scope="module")
def image(registry):
    return registry.push("small:1", oci.busybox_image(env=["KEPT=yes"], workdir="/ignored"))


@pytest.fixture(scope="module")
def context(tmp_path_factory):
    folder = tmp_path_factory.mktemp("context")
    for name in (
        "app/main.py",
        "app/deep/x.txt",
        "app/skipped.log",
        "odd [1] $x.txt",
        "index.html",
    ):
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(name)
    (folder / "link").symlink_to("/nowhere")
    (folder / ".dockerignore").write_text("**/*.log\n")
    return folder


def described(context, image):
    return (
        Template(file_context_path=context)
        .from_image(image, *LOGIN)
        .copy("app", "app")
        .copy("app/**/*.txt", "/texts", user="root", gzip=False)
        .copy("odd [[]1] $x.txt", "/odd/", mode=0o600)
        .copy("link", "/link")
        .set_envs({"TEXT": AWKWARD, "PATH": "/opt/bin:$PATH", "WHERE": "/srv"})
        .run_cmd('echo "$(id -un) $PWD $KEPT ${PATH%%:*}" | tee ~/first')
        .set_user("web")
        .set_workdir("$WHERE/site")
        .copy("index.html", ".")
        .run_cmd("id -un | tee /by-root > /home/user/by-root", user="root")
        .set_start_cmd("httpd -f -p 8123", e2b.wait_for_port(8123))
    )


@pytest.fixture(scope="module")
def built(context, image):
    """Its `log` is what the build said."""
    log = []
    info = Template.build(
        described(context, image), "team/web", tags=["default", "v1"], on_build_logs=log.append
    )
    info.log = [entry.message for entry in log]
    return info


def sh(fleet, sandbox, script, user="root"):
    result = fleet.sandbox(sandbox.sandbox_id).get().exec(script, user=user).get()
    assert result.exit_code == 0, result
    return result.stdout.decode().splitlines()


def ended(info):
    def status():
        found = Template.get_build_status(info)
        return found if found.status in ("ready", "error") else None

    return eventually(status, 600, 0.3)


def order(api, name, **more):
    reply = api.post("/v3/templates", json={"name": name, **more})
    assert reply.status_code == 202, reply.text
    return e2b.BuildInfo(name, reply.json()["buildID"], name, name)


def start(api, info, **body):
    return api.post(f"/v2/templates/{info.template_id}/builds/{info.build_id}", json=body)


@pytest.mark.long
def test_every_kind_of_step_has_its_effect(built, fleet, http, new_sandbox):
    assert "user /home/user yes /opt/bin" in built.log
    assert not any("RUN h" in line for line in built.log)
    box = new_sandbox(built.template_id)
    listing = "find /home/user/app /texts /odd /link /srv/site ! -type d | sort"
    assert sh(fleet, box, f"{listing} | while read -r f; do stat -c '%n %U %a' \"$f\"; done") == [
        "/home/user/app/deep/x.txt user 644",
        "/home/user/app/main.py user 644",
        "/link user 777",
        "/odd/odd [1] $x.txt user 600",
        "/srv/site/index.html web 644",
        "/texts/deep/x.txt root 644",
    ]
    assert sh(fleet, box, "readlink /link; cat /by-root") == ["/nowhere", "root"]
    assert sh(fleet, box, 'id -un; pwd; printf %s "$TEXT"', None) == [
        "web",
        "/srv/site",
        *AWKWARD.splitlines(),
    ]
    assert http.get("/", headers={"Host": box.get_host(8123)}).text == "index.html"


def test_the_user_has_what_e2b_gives_it_and_the_templates_path(built, new_sandbox):
    script = (
        "echo 'echo found' | tee /usr/local/bin/tool > /code/tool; chmod +x /usr/local/bin/tool"
    )
    box = new_sandbox(built.template_id)
    box.commands.run(script, user="user")
    assert box.commands.run("tool; echo ${PATH%%:*}").stdout == "found\n/opt/bin\n"
    assert box.files.get_info("/home/user/by-root").owner == "user"


@pytest.mark.long
def test_an_image_without_a_shell_still_makes_a_template(registry):
    bare = registry.push("bare:1", oci.shell_less_image())
    log = []
    Template.build(Template().from_image(bare, *LOGIN), "bare", on_build_logs=log.append)
    assert any("skipped" in entry.message for entry in log)
    assert Template.delete("bare")


def test_an_image_that_took_a_login_is_not_left_for_others(built, image):
    for template in (Template().from_image(image), Template().from_image(image, "someone", "no")):
        with pytest.raises(BuildException, match="small:1") as failure:
            Template.build(template, "intruder")
        assert "password" not in str(failure.value)
    assert Template.delete("intruder")


def test_a_rebuild_sends_and_runs_nothing_again(built, context, image):
    log = []
    again = Template.build(described(context, image), "team/web:v2", on_build_logs=log.append)
    said = [entry.message for entry in log]
    assert sum(line.startswith("Skipping upload") for line in said) == 5
    assert said.count("  cached") == 11
    assert (again.tags, again.build_id != built.build_id) == (["v2"], True)
    assert Template.get_info("team/web").default_build.build_id == built.build_id


@pytest.mark.long
def test_a_template_builds_on_another_and_force_skips_the_cache(built, http, fleet, new_sandbox):
    async def build(template):
        log = []
        await AsyncTemplate.build(template, "child", min_free_disk_mb=999, on_build_logs=log.append)
        return [entry.message for entry in log if entry.message.startswith("token ")]

    def child():
        return AsyncTemplate().from_template("team/web:v1")

    token = "echo token $(cat /proc/sys/kernel/random/uuid) $WHERE $PWD"
    [first] = asyncio.run(build(child().run_cmd(token)))
    assert first.endswith(" /srv /srv/site")
    assert asyncio.run(build(child().run_cmd(token))) == []
    [second] = asyncio.run(build(child().skip_cache().run_cmd(token)))
    assert second != first

    box = new_sandbox("child")
    assert http.get("/", headers={"Host": box.get_host(8123)}).text == "index.html"
    assert sh(fleet, box, "id -un", None) == ["user"]
    assert Template.get_info("child").default_build.disk_size_mb == 10240 + 999
    assert [Template.delete("child"), Template.delete("child")] == [True, False]
    assert not Template.exists("child")
    assert not [t for t in fleet.templates().get() if t.name.startswith("child:")]


@pytest.mark.long
def test_a_build_outlives_the_gateway_that_started_it(built, stack, context, tmp_path):
    template = (
        Template(file_context_path=context)
        .from_template("team/web")
        .copy("app/main.py", "late")
        .run_cmd("cat late; exit 5")
    )
    elsewhere = Embedded(tmp_path / "home")
    with running_gateway(elsewhere, tmp_path / "log", AENV_REDIS_URL=stack.redis_url) as doomed:
        info = Template.build_in_background(template, "orphan", api_url=doomed.url)
    assert Template.get_build_status(info).status == "building"
    status = ended(info)
    assert (status.reason.step, status.log_entries[-2].message) == ("2", "app/main.py")
    assert Template.delete("orphan")


def test_a_failure_names_its_step_and_leaves_the_name_where_it_was(built):
    template = (
        Template()
        .from_template("team/web")
        .set_envs({"A": "1"})
        .run_cmd("seq 250; exit 7")
        .run_cmd("echo never")
    )
    log = []
    with pytest.raises(
        BuildException, match=r"step 2, RUN seq 250; exit 7: .*exit code 7"
    ) as fault:
        Template.build(template, "team/web", on_build_logs=log.append)
    assert "seq 250" in str(fault.traceback[-1].statement)
    said = [entry.message for entry in log]
    assert [line for line in said if line.isdecimal()] == [str(n) for n in range(1, 251)]
    assert [entry.level for entry in log].count("error") == 1

    info = Template.get_info("team/web")
    assert (info.build_status, info.default_build.build_id) == ("error", built.build_id)
    [failed] = Template.list_builds("team/web", statuses=[TemplateBuildStatus.ERROR]).next_items()
    assert failed.tags == []


@pytest.mark.long
def test_a_step_for_a_missing_user_fails_in_e2bs_words(built):
    template = Template().from_template("team/web").run_cmd("id", user="stranger")
    with pytest.raises(BuildException, match=r"run command 'id': .* invalid username: 'stranger'"):
        Template.build(template, "strange")
    assert Template.delete("strange")


@pytest.mark.long
def test_failures_before_and_after_the_steps_are_named_too(built):
    missing = Template.build_in_background(Template().from_template("no-such"), "failing")
    reason = ended(missing).reason
    assert (reason.step, "no-such" in reason.message) == ("base", True)

    template = Template().from_template("team/web").set_start_cmd("echo oops; exit 3", "false")
    reason = ended(Template.build_in_background(template, "failing")).reason
    assert (reason.step, reason.message) == ("finalize", "the start command exited with 3: oops")
    assert Template.get_info("failing").default_build is None
    assert Template.delete("failing")


@pytest.mark.long
def test_tags_move_and_a_build_can_be_named_by_its_id(built, fleet, new_sandbox):
    def tags():
        return {tag.tag: tag.build_id for tag in Template.get_tags("tagged")}

    parent = Template().from_template("team/web")
    old, new = Template.build(parent, "tagged"), Template.build(parent, "tagged:new")
    assert tags() == {"default": old.build_id, "new": new.build_id}
    assert Template.assign_tags("tagged", ["a", "b"]).build_id == old.build_id
    assert Template.assign_tags("tagged:new", ["b", "default"]).tags == ["b", "default"]
    Template.remove_tags("tagged", ["new", "a"])
    assert tags() == {"default": new.build_id, "b": new.build_id}
    assert [Template.exists(f"tagged{tag}") for tag in ("", ":b", ":a")] == [True, True, False]
    assert new_sandbox(f"tagged:{old.build_id}").get_info().template_id == "tagged"
    assert fleet.template("tagged").get().name == "tagged:default"

    pages = Template.list_builds("tagged", limit=1)
    assert [b.build_id for b in pages.next_items() + pages.next_items()] == [
        new.build_id,
        old.build_id,
    ]
    assert not pages.has_next
    assert [b.tags for b in Template.list_builds("tagged", tags=["b"]).next_items()] == [
        ["b", "default"]
    ]
    pages, listed = Template.list(limit=1), []
    while pages.has_next:
        listed += pages.next_items()
    mine = {t.template_id: (t.build_id, t.build_count, t.memory_mb) for t in listed}
    assert len(mine) == len(listed) > 1
    assert mine["tagged"] == (new.build_id, 2, 256)

    for refused in (
        lambda: Template.assign_tags("tagged:none", "c"),
        lambda: Template.assign_tags("tagged", ["c", "no spaces"]),
        lambda: Template.assign_tags("tagged", old.build_id),
        lambda: Template.remove_tags("tagged", "default"),
        lambda: Template.remove_tags("no-such", "c"),
    ):
        with pytest.raises(TemplateException, match=r"40[04]"):
            refused()
    assert tags().keys() == {"default", "b"}

    # What the repository holds is enough, once Redis has forgotten the builds.
    for build in (old, new):
        fleet.builds.forget(build.build_id).get()
    assert Template.get_build_status(old).status == "ready"
    assert Template.get_info("tagged").default_build.build_id == new.build_id
    assert Template.delete("tagged")
    with pytest.raises(TemplateNotFoundException):
        Template.get_info("tagged")


def test_the_default_image_is_base(fleet):
    assert Template.exists("base")
    assert Template.get_info("base").is_default
    log = []
    script = "echo $(id -un) $PWD ${BASH_VERSION:+bash} $(sudo id -un) $(which pytest); exit 1"
    with pytest.raises(BuildException):  # which spares the repository a copy of base
        Template.build(Template().from_base_image().run_cmd(script), "b", on_build_logs=log.append)
    assert "user /home/user bash root /usr/bin/pytest" in [entry.message for entry in log]
    assert Template.delete("b")


def test_an_upload_needs_its_signature_and_cannot_escape(built, api, http):
    info = order(api, "uploads")
    link = api.get("/templates/uploads/files/abc").json()
    assert not link["present"]
    for url in (link["url"].partition("?")[0], link["url"].replace("/abc", "/abd")):
        assert http.put(url, content=b"x").status_code == 401
    steps = [
        {"type": "COPY", "args": [".", "/in"], "filesHash": "abc"},
        {"type": "RUN", "args": ["find /in /escaped /etc/absolute -type f 2>/dev/null; exit 1"]},
    ]
    early = start(api, info, fromTemplate="team/web", steps=steps)
    assert (early.status_code, "not been uploaded" in early.text) == (400, True)

    with tarfile.open(fileobj=(packed := io.BytesIO()), mode="w:gz") as archive:
        for name in ("../../escaped", "/etc/absolute"):
            archive.addfile(tarfile.TarInfo(name))
    assert http.put(link["url"], content=iter([packed.getvalue()])).status_code == 200
    assert api.get("/templates/uploads/files/abc").json()["present"]
    assert start(api, info, fromTemplate="team/web", steps=steps).status_code == 202
    assert start(api, info, fromTemplate="team/web").status_code == 409
    found = {entry.message for entry in ended(info).log_entries if entry.message[:1] == "/"}
    assert found == {"/in/escaped", "/in/etc/absolute"}

    assert http.put(link["url"], content=packed.getvalue()[:-9]).status_code == 200
    start(api, info := order(api, "uploads"), fromTemplate="team/web", steps=steps)
    reason = ended(info).reason
    assert (reason.step, "damaged" in reason.message) == ("1", True)
    assert Template.delete("uploads")


@pytest.mark.parametrize(
    "body",
    [
        {},
        {"name": "no spaces"},
        {"name": "base"},
        {"name": "a:"},
        {"name": "a:b:c"},
        {"name": "a", "tags": ["x/y"]},
        {"name": "a", "cpuCount": 0},
        {"name": "a", "memoryMB": 1},
        {"name": "a", "cpuCount": 2, "maxCpuCount": 1},
    ],
    ids=str,
)
def test_a_bad_order_is_refused(api, body):
    assert api.post("/v3/templates", json=body).json()["code"] == 400


@pytest.mark.parametrize(
    ("body", "complaint"),
    [
        ({"fromImage": None}, "either"),
        ({"fromTemplate": "base"}, "either"),
        ({"fromImageRegistry": {"type": "aws"}}, "get-login-password"),
        ({"steps": [{"type": "EXPOSE", "args": ["80"]}]}, "step 1: EXPOSE"),
        ({"steps": [{"type": "ENV", "args": ["odd"]}]}, "step 1: ENV"),
        ({"steps": [{"type": "RUN", "args": ["a\0"]}]}, "NUL"),
        ({"steps": [{"type": "USER", "args": ["a\nroot::0:0::/:"]}]}, "step 1: user"),
    ],
    ids=range(7),
)
def test_a_bad_recipe_is_refused_and_the_build_still_waits(api, body, complaint):
    info = order(api, "refused")
    reply = start(api, info, **{"fromImage": "127.0.0.1:1/unused"} | body)
    assert (reply.status_code, complaint in reply.json()["message"]) == (400, True), reply.text
    assert Template.get_build_status(info).status == "waiting"
    assert Template.delete("refused")
