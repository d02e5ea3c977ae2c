"""A cluster whose nodes each have a network namespace, with a link only to the one that has Redis,
S3 and the client. None of them has a way out."""

from contextlib import ExitStack, closing, contextmanager

from aenv_workers.network.namespace import Namespace
from tests.rigs.cluster import running_cluster
from tests.rigs.internet import sealed_namespace, sh
from tests.rigs.s3 import running_s3
from tests.rigs.tls import private_ca

_SERVICES = "10.78.0.1"


class Islands:
    def __init__(self, cluster, undo):
        self.cluster = cluster
        self._undo = undo
        self._addresses = {}

    def add_node(self, **settings):
        number = len(self._addresses) + 1
        link, gateway, address = f"island{number}", f"10.78.{number}.1", f"10.78.{number}.2"
        island = self._undo.enter_context(closing(Namespace.new()))
        sh(f"""
            ip link add {link} type veth peer name mainland netns {island.path}
            ip address add {gateway}/24 dev {link}
            ip link set {link} up
        """)
        with island.entered():
            sh(f"""
                ip link set lo up
                ip address add {address}/24 dev mainland
                ip link set mainland up
                ip route add {_SERVICES} via {gateway}
            """)
            node = self.cluster.add_node(listen=address, **settings)
        self._addresses[node.id] = address
        return node

    @contextmanager
    def cut_off(self, node):
        """Its packets to and from Redis and S3 vanish. The client still reaches its data port."""
        address = self._addresses[node.id]
        sh(f"""
            nft add table ip partition
            nft add chain ip partition in '{{ type filter hook input priority 0; }}'
            nft add chain ip partition out '{{ type filter hook output priority 0; }}'
            nft add rule ip partition in ip saddr {address} ip daddr {_SERVICES} drop
            nft add rule ip partition out ip saddr {_SERVICES} ip daddr {address} drop
        """)
        try:
            yield
        finally:
            sh("nft delete table ip partition")


@contextmanager
def running_islands(folder, *, encrypted=False):
    """Meanwhile this thread is in the client's namespace."""
    with sealed_namespace(), ExitStack() as undo:
        sh(f"ip address add {_SERVICES}/32 dev lo")
        tls = undo.enter_context(private_ca(folder, _SERVICES)) if encrypted else None
        s3 = undo.enter_context(running_s3(folder / "s3", _SERVICES, tls))
        yield Islands(undo.enter_context(running_cluster(folder, s3)), undo)
