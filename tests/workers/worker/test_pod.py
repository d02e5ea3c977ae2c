"""What a pod runs, as far as it needs no cluster. The rest is in test_helm.py."""

from hypothesis import given
from hypothesis import strategies as st

from aenv_broker.settings import NodeSettings
from aenv_workers.worker.pod import die_one_at_a_time, node_id

LABEL = "[a-z0-9]([a-z0-9-]{0,61}[a-z0-9])?"


@given(st.from_regex(rf"{LABEL}(\.{LABEL}){{0,3}}", fullmatch=True))
def test_every_name_of_a_kubernetes_node_gives_a_valid_id(name):
    assert NodeSettings(id=node_id(name)).id[:1] == name[:1]


def test_names_that_look_alike_get_ids_of_their_own():
    names = "a.b-c", "a-b.c", "a-b-c", "a" * 63, "a" * 64, "a" * 252 + "b", "a" * 253
    assert len(set(map(node_id, names))) == len(names)


def test_an_id_never_changes():
    """It names the node's folder, with the paused sandboxes that were not uploaded."""
    assert node_id("gpu-7") == "gpu-7"
    assert node_id("ip-10-0-0-1.ec2.internal") == "ip-10-0-0-1-ec2-internal-f8d80228"


def test_only_the_containers_own_cgroup_stops_dying_as_a_group(tmp_path):
    (container := tmp_path / "container").mkdir()
    switches = container / "memory.oom.group", tmp_path / "memory.oom.group"
    for switch in switches:
        switch.write_text("1\n")
    die_one_at_a_time([(2, container), (2, tmp_path)])
    assert [switch.read_text().strip() for switch in switches] == ["0", "1"]
