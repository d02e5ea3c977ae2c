"""A Compose file's services in one microVM, and forks of them all."""

import httpx
import pytest

from aenv_client import Drive, errors
from tests.rigs import oci
from tests.rigs.guest import sh
from tests.rigs.projects import build_shop, pull, write_project
from tests.rigs.waiting import eventually

SITE = """
services:
  client:
    image: tools
    command: sleep 9999
    init: true
    working_dir: /work
    environment: {GREETING: "${GREETING:-hello} $$HOME", UNSET: }
    env_file: client.env
    depends_on:
      web: {condition: service_healthy}
      migrate: {condition: service_completed_successfully}
    networks: [front]
    volumes: ["shared:/shared:ro", "./settings.ini:/etc/settings.ini"]
    secrets: [token]
    configs: [{source: script, target: /run.sh, mode: 0755}]
    extra_hosts: ["legacy:10.1.2.3"]
  web:
    image: site
    build: {context: web, args: {PAGE: built}}
    user: nobody
    ports: ["8080:80"]
    healthcheck: {test: wget -qO- localhost, interval: 1s, retries: 30}
    networks: {front: {aliases: [www]}, back: }
    restart: always
    mem_limit: 32m
    tmpfs: /scratch
  Vault_1:
    build: {dockerfile_inline: "FROM site\\nUSER root\\nVOLUME /data"}
    depends_on: [web]
    entrypoint: [""]
    command: sh
    tty: true
    stdin_open: true
    read_only: true
    networks: {back: {ipv4_address: 10.9.0.7}}
  migrate:
    image: tools
    entrypoint: [sh, -c, "cat /data/seed > /data/migrated"]
    network_mode: none
    volumes: ["shared:/data"]
networks: {front: , back: {internal: true, ipam: {config: [{subnet: 10.9.0.0/24}]}}}
volumes: {shared: {}}
secrets: {token: {file: token}}
configs: {script: {content: "#!/bin/sh\\necho ran"}}
"""
SITE_FILES = {
    "client.env": "FROM_FILE=yes\n",
    "settings.ini": "debug=0\n",
    "token": "s3cret",
    "web__Dockerfile": """
        FROM tools
        ARG PAGE
        RUN mkdir /www && echo $PAGE > /www/index.html && chown -R nobody /www
        ENTRYPOINT ["httpd", "-f", "-v"]
        CMD ["-h", "/www"]
    """,
}


@pytest.fixture
def compose(fleet, tmp_path):
    seeds = oci.file("data/seed", "from the image"), oci.file("shared/seed", "from the image")
    pull(fleet, tmp_path, "tools", oci.busybox_image(oci.layer(*seeds), env=["UNSET=set"]))

    def build(text, files=None, **options):
        file = write_project(tmp_path / "project", text, **(files or {}))
        return fleet.build_compose(file, name="project", disk_mb=256, **options).get()

    yield build
    for template in fleet.templates().get():
        template.delete().get()


def fails(box, script, **options):
    return box.exec(script, **options).get().exit_code != 0


@pytest.mark.long_in_lab
def test_services_run_as_the_file_says_and_fork_together(fleet, compose):
    template = compose(SITE, SITE_FILES, env={"GREETING": "hi"})
    assert template.info.services == ("client", "Vault_1", "migrate", "web")
    assert [each.name for each in fleet.templates().get() if "compose/" in each.name] == []
    box = fleet.create(template, env={"GIVEN": "1"}).get()

    assert sh(box, 'echo "$GREETING,$FROM_FILE,$GIVEN,${UNSET-unset}"') == "hi $HOME,yes,1,unset"
    assert sh(box, "pwd; hostname; cat /proc/1/comm").split() == ["/work", "client", "docker-init"]
    assert sh(box, "id -un; echo ${GIVEN-unset}", service="web").split() == ["nobody", "unset"]
    assert sh(box, "cat /shared/migrated /run/secrets/token") == "from the images3cret"
    assert sh(box, "wget -qO- web; wget -qO- www; grep legacy /etc/hosts | cut -f1").split() == [
        *("built", "built", "10.1.2.3")
    ]
    assert sh(box, "/run.sh") == "ran"
    assert sh(box, "cat /data/seed; touch /data/a", service="Vault_1") == "from the image"
    assert "10.9.0.7" in sh(box, "nslookup -type=a Vault_1", service="web")
    assert sh(box, "wget -qO- web", service="Vault_1") == "built"
    assert sh(box, "cat /sys/fs/cgroup/memory.max; touch /scratch/a", service="web") == str(
        32 << 20
    )

    # One service cannot get at another, except by a network that they share.
    assert fails(box, "ping -c1 -W1 Vault_1") and fails(box, "ping -c1 -W1 10.9.0.7")
    assert fails(box, "ls /www") and fails(box, "pidof httpd") and fails(box, "touch /shared/a")
    assert fails(box, "mknod /disk b $(tr : ' ' < /sys/block/vda/dev); head -c1 /disk")
    assert fails(box, "mount -t tmpfs none /tmp") and fails(box, "touch /a", service="Vault_1")

    box.write_file("/etc/settings.ini", "debug=1\n").get()
    assert sh(box, "cat /etc/settings.ini") == "debug=1"
    shell = box.shell(service="web").get()
    shell.run("cd /www").get()
    watch = box.watch("/www", recursive=True, service="web").get()
    children = box.fork(2).get()
    for number, child in enumerate(children):
        child.write_file("/www/index.html", f"child {number}", service="web").get()
    for each, page in zip([box, *children], ["built", "child 0", "child 1"], strict=True):
        assert sh(each, "wget -qO- web") == page
        assert (
            each.shell(shell.id).get().run("cat index.html").get().stdout.decode().strip() == page
        )
        for port, service in ((8080, None), (80, "web")):
            with each.forward(port, service=service).get() as forward:
                assert httpx.get(forward.url, trust_env=False, timeout=60).text.strip() == page
    with pytest.raises(errors.PortClosed):
        box.connect(80).get()
    assert [info.name for info in box.list_files("/www", service="web").get()] == ["index.html"]
    sh(box, "mkdir /www/new; sleep 0.5; touch /www/new/file", service="web")
    assert any(event.path.endswith("new/file") for event in watch.poll().get())

    terminal = box.spawn("tty; exit 3", terminal=(24, 80), service="web").get().wait().get()
    assert (terminal.stdout[:9], terminal.exit_code) == (b"/dev/pts/", 3)
    assert box.exec("sleep 60 & sleep 60", timeout=0.5, service="web").get().timed_out
    assert fails(box, "pidof sleep", service="web")
    assert box.exec("tail /dev/zero", service="web").get().oom_killed

    with pytest.raises(errors.ServiceExited, match="migrate is not running"):
        box.exec("true", service="migrate").get()
    with pytest.raises(errors.InvalidRequest, match="no service 'db', only"):
        box.read_file("/etc/passwd", service="db").get()
    box.process("service-web").kill().get()
    assert b"response:200" in box.process("service-web").wait().get().stderr
    assert fails(box, "timeout 5 wget -qO- web")


@pytest.mark.long
@pytest.mark.only("qemu")
def test_a_service_restarts_and_a_reboot_brings_all_up_again(fleet, compose):
    template = compose("""
        services:
          worker:
            image: tools
            command: sh -c "echo >> /starts; until rm /stop; do sleep 1; done 2>&-; exit 1"
            restart: on-failure:2
          broken: {image: tools, command: sleep 9999, network_mode: none}
          main:
            image: tools
            command: sleep 9999
            network_mode: service:worker
            depends_on: [broken]
    """)
    box = fleet.create(template, drives={"/extra": Drive("tools", read_only=True)}).get()
    assert sh(box, "hostname; cat /extra/data/seed; echo kept > /file") == "worker\nfrom the image"

    def starts():
        try:
            return box.read_file("/starts", service="worker").get().count(b"\n")
        except errors.ServiceExited:
            return None

    box.write_file("/stop", "", service="worker").get()
    eventually(lambda: starts() == 2)
    sh(box, "rm /bin/sleep", service="broken")
    box.pause().get()
    box.resume(reboot=True).get()
    assert (starts(), sh(box, "cat /file; ls /extra/data")) == (3, "kept\nseed")
    with pytest.raises(errors.ServiceExited):
        box.exec("true", service="broken").get()


@pytest.mark.long
@pytest.mark.only("qemu")
def test_a_reboot_ends_though_a_service_never_becomes_healthy_again(fleet, compose):
    template = compose("""
        services:
          db:
            image: tools
            command: sleep 9999
            healthcheck: {test: test ! -e /broken, interval: 1s, retries: 999}
          main: {image: tools, command: sleep 9999, depends_on: {db: {condition: service_healthy}}}
    """)
    box = fleet.create(template).get()
    sh(box, "touch /broken", service="db")
    box.pause().get()
    box.resume(reboot=True).get()
    assert [sh(box, "hostname", service=name) for name in ("main", "db")] == ["main", "db"]


@pytest.mark.long
@pytest.mark.only("qemu")
def test_a_slow_check_gets_all_its_retries(fleet, compose):
    check = "sleep 4; echo >> /tries; [ $$(wc -l < /tries) -ge 4 ]"
    health = f"{{test: '{check}', interval: 1s, retries: 4}}"
    main = f"main: {{image: tools, command: sleep 9999, healthcheck: {health}}}"
    template = compose(f"services: {{{main}}}", ready_timeout=10)
    assert sh(fleet.create(template).get(), "wc -l < /tries") == "5"


@pytest.mark.long
@pytest.mark.only("qemu")
def test_a_build_that_runs_out_of_time_leaves_no_guest(target, compose):
    health = "{test: 'false', interval: 1s, retries: 999}"
    main = f"main: {{image: tools, command: sleep 9999, healthcheck: {health}}}"
    count = 'find "$NODE" -path "*/vms/*/pid" | wc -l'
    before = int(target.sh(count))
    with pytest.raises(errors.BuildFailed, match="took over 20 s"):
        compose(f"services: {{{main}}}", timeout=20)
    eventually(lambda: int(target.sh(count)) <= before)


@pytest.mark.only("qemu")
@pytest.mark.parametrize(
    ("service", "error", "message"),
    [
        (
            'command: sh -c "echo no licence; sleep 999", '
            "healthcheck: {test: echo down; false, interval: 1s, retries: 2}",
            errors.ServiceFailed,
            r"(?s)service db was not healthy.*exited with 1: down.*last output:\nno licence",
        ),
        (
            'command: sh -c "echo bad flag >&2; exit 3"',
            errors.ServiceFailed,
            r"service db exited with 3. Its last output:\nbad flag",
        ),
        (
            "command: sleep 999, volumes: [./compose.yaml:/bin]",
            errors.ServiceFailed,
            r"(?s)service db exited.*bin",
        ),
        (
            "command: sleep 999, user: nosuch",
            errors.UnknownUser,
            "service db has no user 'nosuch'",
        ),
    ],
)
@pytest.mark.long
def test_a_service_that_cannot_start_is_named_with_its_output(
    fleet, compose, service, error, message
):
    main = "main: {image: tools, command: sleep 999}"
    with pytest.raises(error, match=message):
        compose(f"services: {{{main}, db: {{image: tools, {service}}}}}")
    with pytest.raises(errors.NotFound):
        fleet.template("project").get()


@pytest.mark.long
@pytest.mark.timeout(2400)
def test_a_web_server_and_postgresql_fork_in_the_middle_of_a_transaction(fleet, compose, tmp_path):
    def ask(box, sql):
        with box.forward(80).get() as forward:
            return httpx.post(forward.url, content=sql, trust_env=False, timeout=300).text

    def committed(box):
        return sh(box, "psql -Atc 'select count from stock'", service="db")

    box = fleet.create(build_shop(fleet, tmp_path, ready_timeout=900)).get()
    ask(box, "begin; update stock set count = count - 10")
    children = box.fork(4).get()
    assert [committed(each) for each in children] == ["100"] * 4
    assert [ask(each, "select count from stock") for each in children] == ["[(90,)]"] * 4
    endings = [f"update stock set count = count - {n}; commit" for n in (1, 2, 3)] + ["rollback"]
    for child, ending in zip(children, endings, strict=True):
        ask(child, ending)
    assert [committed(each) for each in (*children, box)] == ["89", "88", "87", "100", "100"]
    ask(box, "commit")
    assert [committed(each) for each in (*children, box)] == ["89", "88", "87", "100", "90"]
