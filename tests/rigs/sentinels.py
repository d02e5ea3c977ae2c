"""A primary, a replica and three Sentinels, which speak only TLS under a private CA."""

import subprocess
from contextlib import suppress
from urllib.parse import quote

import redis
from redis.backoff import NoBackoff
from redis.retry import Retry

from aenv_workers.system.sockets import claim_port
from tests.rigs.services import Service

PASSWORD = "redis/pass@word;+"
SENTINEL_PASSWORD = "sentinel+password"


def make_certificate(folder, name, *, issuer=None, address="127.0.0.1"):
    """A CA's, unless it has an issuer. Returns the paths of the certificate and of its key."""
    certificate, key = folder / f"{name}.crt", folder / f"{name}.key"
    command = ["openssl", "req", "-x509", "-nodes", "-days", "2", "-subj", f"/CN={name}"]
    command += ["-newkey", "ec", "-pkeyopt", "ec_paramgen_curve:prime256v1"]
    if issuer:
        command += ["-CA", issuer[0], "-CAkey", issuer[1]]
        command += [
            "-addext",
            f"subjectAltName=IP:{address}",
            "-addext",
            "basicConstraints=CA:false",
        ]
    else:
        command += ["-addext", "keyUsage=critical,keyCertSign"]
    subprocess.run([*command, "-out", certificate, "-keyout", key], check=True, capture_output=True)
    return certificate, key


class SecureRedis:
    """Clients must show a certificate too."""

    def __init__(self, folder, undo):
        ca = make_certificate(folder, "ca")
        certificate, key = make_certificate(folder, "fleet", issuer=ca)
        self.tls = {"ssl_ca_certs": ca[0], "ssl_certfile": certificate, "ssl_keyfile": key}
        self.services = {}
        self._folder = folder
        self._undo = undo

    def start_server(self, *lines):
        passwords = f"requirepass {PASSWORD}", f"masterauth {PASSWORD}"
        return self._start(
            PASSWORD, [], *passwords, 'save ""', "repl-diskless-sync-delay 0", *lines
        )

    def start_all(self):
        self.primary = self.start_server()
        self.replica = self.start_server(f"replicaof 127.0.0.1 {self.primary}")
        state = self.client(self.replica).info
        self.services[self.replica].until(lambda: state()["master_link_status"] == "up")
        self.sentinels = [
            self._start(
                SENTINEL_PASSWORD,
                ["--sentinel"],
                f"requirepass {SENTINEL_PASSWORD}",
                f"sentinel monitor fleet 127.0.0.1 {self.primary} 2",
                f"sentinel auth-pass fleet {PASSWORD}",
                "sentinel down-after-milliseconds fleet 3000",
                "sentinel failover-timeout fleet 3000",
            )
            for _ in range(3)
        ]

    def await_quorum(self):
        for port in self.sentinels:
            state = self.client(port, SENTINEL_PASSWORD).sentinel_master
            self.services[port].until(lambda s=state: s("fleet")["num-other-sentinels"] == 2)

    def url(self, port, host="127.0.0.1", **changes):
        return f"rediss://:{quote(PASSWORD, safe='')}@{host}:{port}/0?{self._query(changes)}"

    def sentinel_url(self, name="fleet"):
        hosts = ",".join(f"127.0.0.1:{port}" for port in self.sentinels)
        query = self._query({"sentinel_password": SENTINEL_PASSWORD})
        return f"rediss+sentinel://:{quote(PASSWORD, safe='')}@{hosts}/{name}/2?{query}"

    def client(self, port, password=PASSWORD, db=0):
        options = {"ssl": True, "retry": Retry(NoBackoff(), 0), **self.tls}
        return self._undo.enter_context(redis.Redis("127.0.0.1", port, db, password, **options))

    def _query(self, changes):
        return "&".join(f"{name}={value}" for name, value in (self.tls | changes).items() if value)

    def _start(self, password, options, *lines):
        port = claim_port(0, self._undo)
        (folder := self._folder / f"redis-{port}").mkdir()
        tls = (
            *("bind 127.0.0.1", "port 0", f"tls-port {port}", "tls-replication yes"),
            f"tls-ca-cert-file {self.tls['ssl_ca_certs']}",
            f"tls-cert-file {self.tls['ssl_certfile']}",
            f"tls-key-file {self.tls['ssl_keyfile']}",
        )
        (folder / "redis.conf").write_text("\n".join((*tls, *lines)))
        command = ["redis-server", folder / "redis.conf", *options]
        self.services[port] = service = Service(folder, command, {}, self._undo)
        client = self.client(port, password)

        def answers():
            with suppress(redis.ConnectionError):
                return client.ping()

        service.until(answers, interval=0.02)
        return port
