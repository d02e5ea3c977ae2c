import json

import pytest

from tests.rigs.embedded import Embedded


@pytest.mark.only("qemu")
def test_the_tree_shows_ancestors_even_when_they_have_ended(target, fleet, box):
    child, gone = box.fork(2).get()
    snapshot = child.snapshot("ready").get()
    restored = fleet.create("ready").get()
    for each in (box, gone):
        each.kill().get()

    stack = Embedded(target.home)
    assert stack.output("tree").splitlines() == [
        "base",
        f"└─ {box.id}  killed on node-1",
        f"   └─ {child.id}  running on node-1",
        f"      └─ {snapshot.id}  snapshot ready",
        f"         └─ {restored.id}  running on node-1",
    ]
    assert f"└─ {gone.id}  killed" in stack.output("tree", box.id, "--all")
    assert json.loads(stack.output("tree", "ready", "--json")) == [
        {"id": snapshot.id, "kind": "snapshot", "parent": child.id},
        {"id": restored.id, "kind": "sandbox", "parent": snapshot.id},
    ]
    assert stack.aenv("tree", "nothing").stderr.endswith(b"[not_found]\n")
