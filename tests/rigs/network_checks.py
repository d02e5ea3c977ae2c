"""What the guests of both drivers are held to. It is compact, because the lab is slow."""

from aenv_client import Egress
from tests.rigs.internet import ECHO_PORT, GREETING, HOST, OTHER, PRIVATE, WEB

# In bash, which starts far sooner than Python does under emulation.
_REACH = """
for place; do
    said=
    { printf 'GET / HTTP/1.0\\r\\n\\r\\n' >&3; read -rd '' said <&3; } 3<>/dev/tcp/$place/80
    [[ $said == *"$GREETING" ]] && echo $place
done; true
"""
# Each line written to /tmp/in goes out over the connection, and its echo comes to /tmp/out.
_HOLD = f"""
mkfifo /tmp/in /tmp/out
exec 3<>/dev/tcp/{WEB}/{ECHO_PORT} 4<>/tmp/in 5<>/tmp/out
while read -r line <&4; do
    if echo "$line" >&3 && read -r line <&3; then echo "$line"; else echo cut; fi >&5
done >/dev/null 2>&1 &
"""


def reaching(box, *places):
    return box.exec(["bash", "-c", _REACH, "-", *places], env={"GREETING": GREETING.decode()})


def reached(box, *places):
    return reaching(box, *places).get().stdout.decode().split()


def hold_connection(box):
    done = box.exec(["bash", "-c", _HOLD]).get()
    assert done.exit_code == 0, done.stderr


def connection_stands(box):
    script = "echo ping >/tmp/in; read -r line </tmp/out; echo $line"
    said = box.exec(["bash", "-c", script], timeout=60).get().stdout
    assert said in (b"ping\n", b"cut\n")
    return said == b"ping\n"


def check_forks_and_policy(target):
    box = target.fleet.create().get()
    assert reached(box, "web.test", OTHER, HOST, PRIVATE) == ["web.test", OTHER]
    hold_connection(box)

    children = box.fork(target.forks, egress=Egress(allow=["web.test"])).get()
    fetches = [reaching(child, "web.test", "other.test", OTHER) for child in children]
    fetched = [fetch.get() for fetch in fetches]
    assert [each.stdout for each in fetched] == [b"web.test\n"] * target.forks, fetched
    assert not connection_stands(children[0])  # it is the parent's, and a child is told so

    box.pause().get()
    box.resume().get()
    assert connection_stands(box)
    box.set_egress("closed").get()
    assert not connection_stands(box)
    assert reached(box, "web.test", WEB) == []
    for killing in [each.kill() for each in (box, *children)]:
        killing.get()
