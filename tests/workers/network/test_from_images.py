"""What an image's own programs reach, on a node that has a stand-in for the internet."""

import hashlib

import pytest

from aenv_client.errors import BuildFailed
from tests.rigs import oci
from tests.rigs.guest import sh
from tests.rigs.internet import GREETING, MODIFIED, PRIVATE
from tests.rigs.networked import networked_node
from tests.rigs.projects import pull, write_project

pytestmark = pytest.mark.long
FETCH = "timeout 30 wget -qO- http://web.test/ || echo cut off"


@pytest.fixture(scope="module")
def fleet(tmp_path_factory):
    with networked_node("qemu", tmp_path_factory.mktemp("networked")) as target:
        pull(target.fleet, tmp_path_factory.mktemp("image"), "tools", oci.busybox_image())
        yield target.fleet


def test_add_fetches_a_url_and_reaches_only_what_a_guest_may(fleet, tmp_path):
    def build(line):
        (tmp_path / "Dockerfile").write_text(f"FROM tools\n{line}\n")
        return fleet.build(tmp_path, name="added", disk_mb=256).get()

    checksum = f"--checksum=sha256:{hashlib.sha256(GREETING).hexdigest()}"
    box = fleet.create(build(f"ADD {checksum} http://web.test/a%20b/?c /in/")).get()
    assert sh(box, "stat -c '%n %a %Y' /in/*") == f"/in/a b 600 {MODIFIED}"
    assert sh(box, "cat /in/*") == GREETING.decode()
    with pytest.raises(BuildFailed, match=r"line 2.*has the checksum"):
        build(f"ADD --checksum=sha256:{'0' * 64} http://web.test/ /file")
    with pytest.raises(BuildFailed, match="the download failed: curl"):
        build(f"ADD http://{PRIVATE}/ /file")


def test_an_entrypoint_keeps_to_its_sandboxs_policy(fleet):
    cmd = ["sh", "-c", f"({FETCH}) > /fetched"]
    for egress, page in (("open", GREETING.decode()), ("closed", "cut off")):
        box = fleet.create("tools", entrypoint=True, cmd=cmd, egress=egress).get()
        assert sh(box, "until [ -s /fetched ]; do sleep 0.2; done; cat /fetched") == page


def test_services_have_a_way_out_unless_their_network_or_the_policy_says_not(fleet, tmp_path):
    compose = f"""
        services:
          main:
            image: tools
            command: sh -c "({FETCH}) > /fetched; sleep 9999"
            healthcheck: {{test: test -s /fetched}}
          inner: {{image: tools, command: sleep 9999, networks: [private]}}
        networks: {{private: {{internal: true}}}}
    """
    template = fleet.build_compose(write_project(tmp_path, compose), name="both").get()
    (box,) = fleet.create(template).get().fork().get()
    assert (sh(box, FETCH), sh(box, FETCH, service="inner")) == (GREETING.decode(), "cut off")
    box.set_egress("closed").get()
    assert (sh(box, FETCH), sh(box, "cat /fetched")) == ("cut off", GREETING.decode())
    assert sh(fleet.create(template, egress="closed").get(), "cat /fetched") == "cut off"
