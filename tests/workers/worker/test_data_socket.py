from contextlib import closing

import pytest

from aenv_broker.settings import NodeSettings
from aenv_workers.worker.data_socket import listen
from tests.rigs.internet import sealed_namespace


@pytest.mark.parametrize(
    ("settings", "is_encrypted"),
    [
        ({}, False),
        ({"listen": "localhost"}, False),
        ({"listen": "0.0.0.0"}, True),
        ({"advertise": "node.example"}, True),
        ({"data_tls": "true"}, True),
        ({"listen": "0.0.0.0", "data_tls": "false"}, False),
    ],
)
def test_the_data_port_is_encrypted_wherever_it_leaves_loopback(root, settings, is_encrypted):
    with sealed_namespace(), closing((data := listen(NodeSettings(**settings))).listener):
        assert (bool(data.tls), bool(data.fingerprint)) == (is_encrypted, is_encrypted)
