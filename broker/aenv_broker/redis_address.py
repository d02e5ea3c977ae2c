"""Where a fleet's Redis is: one server, or whichever one its Sentinels name."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Self
from urllib.parse import parse_qsl, unquote, urlsplit

from aenv_broker.errors import ConfigError

Server = tuple[str, int]

_SCHEMES = ("redis", "rediss", "redis+sentinel", "rediss+sentinel")
_TLS_FILES = ("ssl_ca_certs", "ssl_certfile", "ssl_keyfile")
_FORMS = (
    "the Redis URL must look like redis://:PASSWORD@HOST:PORT/0 or "
    "redis+sentinel://:PASSWORD@HOST:PORT,HOST:PORT/NAME, with rediss for TLS. "
    "Percent-encode any / ? # or % in the password"
)


@dataclass(frozen=True)
class RedisAddress:
    servers: tuple[Server, ...]
    """Redis itself, or its Sentinels."""
    primary_name: str | None
    """What the Sentinels call it."""
    database: int
    tls: dict[str, Any] | None
    """As redis-py takes it."""
    username: str | None
    password: str = field(repr=False)
    sentinel_password: str | None = field(repr=False)

    @classmethod
    def parse(cls, url: str) -> Self:
        """No error quotes the URL: where it is malformed, any part may be the password."""
        try:
            scheme, _, rest = url.strip().partition("://")
            rest, _, query = rest.partition("?")
            authority, _, path = rest.partition("/")
            login, _, hosts = authority.rpartition("@")
            username, _, password = map(unquote, login.partition(":"))
            steps, watched = [step for step in path.split("/") if step], "+" in scheme
            name = unquote(steps.pop(0)) if watched else None
            (database,) = map(int, steps or ["0"])
            servers = tuple(_server(host, 26379 if watched else 6379) for host in hosts.split(","))
            if scheme not in _SCHEMES or database < 0 or (len(servers) > 1 and not watched):
                raise ValueError
        except (ValueError, IndexError):
            raise ConfigError(_FORMS) from None
        if not password:
            raise ConfigError(
                "the Redis URL has no password, and whoever reaches Redis controls the fleet: "
                "set `requirepass`, and write redis://:PASSWORD@HOST"
            )
        options = dict(parse_qsl(query.replace("+", "%2B"), keep_blank_values=True))
        tls = _take_tls(options) if scheme.startswith("rediss") else None
        sentinel_password = options.pop("sentinel_password", password) if watched else None
        if options:
            raise ConfigError(
                f"the Redis URL has an option that {scheme} does not take: rediss takes "
                f"{', '.join(_TLS_FILES)} and ssl_check_hostname, and +sentinel sentinel_password"
            )
        return cls(
            servers, name, database, tls, username or None, password, sentinel_password or None
        )

    def __str__(self) -> str:
        """Without its secrets."""
        scheme = "redis" if self.tls is None else "rediss"
        hosts = ",".join(f"[{h}]:{port}" if ":" in h else f"{h}:{port}" for h, port in self.servers)
        if self.primary_name:
            return f"{scheme}+sentinel://{hosts}/{self.primary_name}/{self.database}"
        return f"{scheme}://{hosts}/{self.database}"


def _server(text: str, usual_port: int) -> Server:
    parts = urlsplit(f"//{text}")
    if not parts.hostname or parts.port == 0 or parts.fragment:
        raise ValueError
    return parts.hostname, parts.port or usual_port


def _take_tls(options: dict[str, str]) -> dict[str, Any]:
    files = {name: options.pop(name) for name in _TLS_FILES if name in options}
    for name, file in files.items():
        if not (Path(file).is_absolute() and Path(file).is_file()):
            raise ConfigError(f"the Redis URL's {name} must be the absolute path of a file")
    if "ssl_keyfile" in files and "ssl_certfile" not in files:
        raise ConfigError("the Redis URL has ssl_keyfile but no ssl_certfile")
    if options.pop("ssl_cert_reqs", "required").lower() not in ("required", "cert_required"):
        raise ConfigError("Redis's certificate is always verified: name its CA with ssl_ca_certs")
    if (check := options.pop("ssl_check_hostname", "true").lower()) not in ("true", "false"):
        raise ConfigError("the Redis URL's ssl_check_hostname must be true or false")
    return {**files, "ssl_cert_reqs": "required", "ssl_check_hostname": check == "true"}
