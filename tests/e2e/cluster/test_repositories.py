"""Which repository a fleet uses, and what it does with one that it finds."""

import shutil

import pytest
import yaml

from aenv_client import Fleet, errors
from tests.rigs.embedded import Embedded
from tests.rigs.paths import RELEASED


def test_a_released_folder_is_carried_into_the_bucket_that_replaces_it(s3, tmp_path):
    stack, bucket = Embedded(tmp_path / "home"), s3.new_bucket()
    shutil.copytree(RELEASED / "repository", stack.home / "repository")
    config = {
        "storage": {"overlaybd": {"s3": bucket}},
        "stack": {"flower_enabled": False, "gateway_enabled": False},
    }
    with stack.running(**config):
        assert [each["id"] for each in stack.json("snapshot", "list")] == ["snap-1"]
        assert stack.output("store", "verify") == "clean: 4 items, 2 layers, 2 chunks"
        assert f"s3://{bucket['bucket']}" in stack.output("store", "du")
        stack.output("snapshot", "rm", "snap-1")
        stack.output("template", "rm", "app:1")
        stack.output("rm", *(each["id"] for each in stack.json("list")))
        assert stack.json("store", "gc")["layers"] == 2
    with stack.running(**config):
        assert stack.json("store", "du")["items"] == []


def test_a_private_fleet_keeps_out_of_the_usual_bucket(cluster, tmp_path, monkeypatch):
    config = {"storage": {"overlaybd": {"s3": cluster.bucket_settings}}}
    (file := tmp_path / "agentenv.yaml").write_text(yaml.safe_dump(config))
    monkeypatch.setenv("AENV_CONFIG", str(file))
    with Fleet.local() as private:
        assert not private.store.usage().get().location.startswith("s3:")


def test_a_damaged_template_can_be_deleted_by_what_verify_calls_it(cluster, fleet, busybox):
    cluster.add_node()
    handle = fleet.pull(busybox).get()
    (stored,) = cluster.bucket.list("templates")
    handle.tag("sound").get()
    cluster.bucket.put(stored.key, b"cut")
    assert [template.name for template in fleet.templates().get()] == ["sound:latest"]
    (damage,) = fleet.store.verify().get().damage
    fleet.delete_template(damage.item).get()
    assert fleet.store.verify().get().clean
    with pytest.raises(errors.NotFound):  # a handle never stands for a new pull
        fleet.create(handle).get()
