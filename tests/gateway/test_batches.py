"""Batches over the plain API, and a plain Celery app beside the same stack."""

import io
import json
import os
import subprocess
import sys
import tarfile

from tests.gateway.test_v1 import ok, problem
from tests.rigs.paths import CHECKOUT
from tests.rigs.runners import running_celery
from tests.rigs.waiting import eventually


def test_a_batch_is_submitted_followed_and_deleted(api):
    task = {"variants": ["echo é > /out", "exit 3"], "collect": ["/out"]}
    route = f"/v1/batches/{ok(api.post('/v1/batches', json={'tasks': [task]}))['id']}"
    with api.stream("GET", f"{route}/results?follow=true") as reply:
        results = {line["variant"]: line for line in map(json.loads, reply.iter_lines())}
    assert (results["2"]["act"]["exit_code"], results["2"]["files"]) == (3, {"/out": None})
    archive = api.get(f"{route}/files/{results['1']['files']['/out']}").content
    with tarfile.open(fileobj=io.BytesIO(archive)) as tar:
        assert tar.extractfile("out").read().decode() == "é\n"
    for unknown in ("plan", "0" * 64):
        assert problem(api.get(f"{route}/files/{unknown}")) == (404, "not_found", "caller")

    assert ok(api.post(f"{route}/cancel"))["state"] == "finished"
    assert ok(api.get(route)) in ok(api.get("/v1/batches"))["batches"]
    assert api.delete(route).status_code == 204
    assert problem(api.get(f"{route}/results")) == (404, "not_found", "caller")


def test_a_batch_cannot_name_the_gateways_own_files(api):
    local = {"/copy": {"from": "/etc/passwd"}}
    for task in (
        {"files": local},
        {"variants": [{"files": local}]},
        {"grade": {"command": "true", "paths": ["/a"], "files": local}},
        {"image": "oci:/tmp"},
    ):
        refused = api.post("/v1/batches", json={"tasks": [task]})
        assert problem(refused) == (400, "invalid_request", "caller")


def test_the_celery_example_scores_each_fix(stack, fleet, tmp_path):
    variables = {"AENV_REDIS_URL": stack.redis_url, "PYTHONPATH": str(CHECKOUT / "examples")}
    before = {box.id for box in fleet.sandboxes().get()}
    with running_celery("celery_chord", "celery", tmp_path / "log", **variables):
        command = [sys.executable, CHECKOUT / "examples/celery_chord.py"]
        printed = subprocess.check_output(command, env=os.environ | variables, text=True)
    assert [line.split()[0] for line in printed.splitlines()] == ["400/400", "397/400", "303/400"]
    eventually(lambda: {box.id for box in fleet.sandboxes().get()} <= before)
