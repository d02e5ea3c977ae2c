"""What crosses the links between hosts, as somebody on them would see it."""

import asyncio
import secrets
from base64 import b64encode

import pytest

from aenv_client import Grader, errors
from aenv_tasks.data_connection import open_data_connection
from tests.rigs.islands import running_islands
from tests.rigs.oci import busybox_image, write_layout
from tests.rigs.redis_server import PASSWORD
from tests.rigs.tls import capturing


def secrets_of_a_rollout(islands, folder):
    """Each episode moves between the nodes. Returns what a listener must not learn."""
    cluster, fleet = islands.cluster, islands.cluster.fleet
    nodes = [islands.add_node(default_resources={"memory_mb": 128}) for _ in range(2)]
    command, content = secrets.token_hex(16), secrets.token_hex(16)
    image = fleet.pull(f"oci:{write_layout(folder / 'image', busybox_image())}").get()

    def act(episode):
        box = episode.box
        box.write_file("/answer", content).get()
        box.exec(f"echo {command}").get()
        box.pause(durability="repository").get()
        box.resume(node=nodes[episode.fork].id).get()
        return box.read_file("/answer").get(), box.refresh().get().node

    grader = Grader(f"grep -q {content} /answer", paths=["/answer"])
    results = list(fleet.map(act, [0], source=image.name, forks=2, grader=grader))
    assert {result.value for result in results} == {(content.encode(), n.id) for n in nodes}
    assert [result.reward for result in results] == [1, 1]
    return nodes, {
        "command": command,
        "file": content,
        "Redis's password": PASSWORD,
        "S3's key": cluster.bucket_settings["access_key_id"],
        "data port's key": cluster.redis.hget(f"aenv:node:{nodes[0].id}", "data_key").decode(),
    }


def shown_in(frames, private):
    """Celery's messages are in base64, in which a text has three spellings."""

    def spellings(text):
        return [text, *(b64encode(text[skip:])[:-4] for skip in range(3))]

    return {n for n, text in private.items() if any(s in frames for s in spellings(text.encode()))}


def test_a_capture_of_a_rollout_shows_nothing_and_an_impostor_gets_no_key(root, tmp_path):
    with running_islands(tmp_path, encrypted=True) as islands:
        with capturing("island") as frames:
            (first, second), private = secrets_of_a_rollout(islands, tmp_path)
        assert len(frames) > 10 << 20
        assert shown_in(frames, private) == set()

        misled = first.info().model_copy(
            update={"data_fingerprint": second.info().data_fingerprint}
        )
        with pytest.raises(errors.NodeUnavailable, match="does not have the certificate"):
            asyncio.run(open_data_connection(misled, private["data port's key"]))


@pytest.mark.long
def test_without_tls_the_same_capture_shows_it_all(root, tmp_path, monkeypatch):
    with running_islands(tmp_path) as islands, capturing("island") as frames:
        add_node = islands.add_node
        monkeypatch.setattr(islands, "add_node", lambda **node: add_node(**node, data_tls=False))
        _, private = secrets_of_a_rollout(islands, tmp_path)
        assert shown_in(frames, private) == private.keys()
