"""Reading Compose files. Docker Compose parses them, and this says what aenv makes of each key."""

import json
import os
import posixpath
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any

import yaml

from aenv_broker.errors import InvalidRequest, MountFailed
from aenv_client.templates._docker_compose import load_compose_yaml, resolved
from aenv_tasks.containers import Project

_DEFAULT_SERVICES = ("main", "default")  # Harbor's and Inspect's
_HOSTS_OWN = ("/dev", "/proc", "/sys", "/lib/modules", "/usr/lib/modules", "/var/lib/docker")
# These change nothing that a program in the project could see.
_WITHOUT_EFFECT = {
    "service": (
        *("annotations", "attach", "cpu_shares", "develop", "expose", "labels", "label_file"),
        *("logging", "mem_reservation", "mem_swappiness", "memswap_limit", "oom_score_adj"),
        *("profiles", "pull_policy", "stop_grace_period", "stop_signal"),
    ),
    "build": ("cache_from", "cache_to", "labels", "pull", "tags", "provenance", "sbom"),
    "deploy": ("labels", "mode", "rollback_config", "update_config"),
    "port": ("app_protocol", "host_ip", "mode", "name"),
    "resource": ("attachable", "labels", "name"),
}
_SECURITY_WE_LACK = ("seccomp=unconfined", "apparmor=unconfined", "label=disable")


@dataclass(frozen=True)
class Build:
    context: Path
    dockerfile: Path
    text: str | None
    """If the Compose file holds it."""
    args: dict[str, str]
    target: str | None
    cache: bool


@dataclass(frozen=True)
class Inline:
    """A secret or a config that no file holds."""

    content: bytes
    mode: int = 0o444
    uid: int = 0
    gid: int = 0


@dataclass
class ComposeFile:
    project: Project = field(init=False)
    builds: dict[str, Build] = field(default_factory=dict)
    """By service. In `project` their images have only the names that the file gives them."""
    binds: dict[str, Path | Inline] = field(default_factory=dict)
    """What each path of the project's own filesystem is to hold."""


def read_compose_file(
    files: Sequence[Path], folder: Path | None, env: Mapping[str, str], service: str | None
) -> ComposeFile:
    resolve = partial(resolved, files, folder, {**os.environ, **env})
    model = json.loads(resolve("--format=json").replace(b"$$", b"$"))  # escaped, to be read again

    def variable(name: str) -> str | None:
        if name in env or name in os.environ:
            return env.get(name, os.environ.get(name))
        lines = os.fsdecode(resolve("--environment")).splitlines()  # which has .env's too
        return dict(line.partition("=")[::2] for line in lines).get(name)

    try:
        return _Translation(model, variable).whole(service or _default_service(model, files[0]))
    except InvalidRequest as error:
        raise type(error)(f"{files[0]}: {error}") from None


def outline_compose_file(
    file: Path, folder: Path | None, env: Mapping[str, str]
) -> tuple[Project, dict[str, Any]]:
    """What a build would make of it, and the file as Compose resolves it, with its `x-` keys."""
    project = read_compose_file([file], folder, env, None).project
    text = resolved([file], folder, {**os.environ, **env}, "--format=yaml")
    return project, load_compose_yaml(text.replace(b"$$", b"$"))


def _default_service(model: dict[str, Any], file: Path) -> str:
    """Compose sorts the services, so their order has to come from the file itself."""
    if not (services := model.get("services")):
        raise InvalidRequest("it has no service")
    try:
        top: Any = yaml.compose(file.read_bytes(), yaml.SafeLoader)
        written = [
            name.value
            for key, node in top.value
            if key.value == "services"
            for name, _ in node.value
        ]
    except (yaml.YAMLError, AttributeError, TypeError, ValueError):  # it is not a plain mapping
        written = []
    return str(next(name for name in (*_DEFAULT_SERVICES, *written, *services) if name in services))


class _Keys:
    """One mapping of the file. Whatever has not been taken from it in the end is refused."""

    def __init__(self, mapping: Mapping[str, Any] | None, place: str) -> None:
        self.place = place
        pairs = (mapping or {}).items()
        self._left = {key: v for key, v in pairs if v is not None and not key.startswith("x-")}

    def take(self, key: str, default: Any = None) -> Any:
        return self._left.pop(key, default)

    def pass_over(self, *keys: str) -> None:
        for key in keys:
            self.take(key)

    def allow_only(self, key: str, *values: object) -> None:
        if (value := self.take(key, values[0])) not in values:
            raise self.refusal(f"{key}: {value}")

    def refusal(self, key: str) -> InvalidRequest:
        return InvalidRequest(f"{self.place}{key} is not supported")

    @contextmanager
    def inside(self, key: str, mapping: Mapping[str, Any] | None = None) -> Iterator["_Keys"]:
        yield (keys := _Keys(self.take(key) if mapping is None else mapping, f"{self.place}{key}."))
        keys.finish()

    def each(self, key: str) -> Iterator[tuple[str, "_Keys"]]:
        """Of a list or a mapping of mappings."""
        items = self.take(key, {})
        for name, item in items.items() if isinstance(items, dict) else enumerate(items):
            with self.inside(f"{key}.{name}", item or {}) as keys:
                yield str(name), keys

    def finish(self) -> None:
        if unknown := [key for key, value in self._left.items() if value not in ({}, [], False)]:
            raise self.refusal(unknown[0])


class _Translation:
    def __init__(self, model: dict[str, Any], variable: Callable[[str], str | None]) -> None:
        self._top, self._variable, self._result = _Keys(model, ""), variable, ComposeFile()
        self._model, self._names = model, set(model.get("services", ()))
        self._contents: dict[tuple[str, str], Path | Inline] = {}
        self._links: list[str] = []

    def whole(self, default_service: str) -> ComposeFile:
        top = self._top
        top.pass_over("name", "version")
        for kind in ("volumes", "networks"):
            _refuse_shared_names(kind, self._model.get(kind, {}))
        for _, volume in top.each("volumes"):
            volume.pass_over(*_WITHOUT_EFFECT["resource"])
            volume.allow_only("driver", "local")
        for kind in ("secrets", "configs"):
            self._contents |= {(kind, name): self._content(keys) for name, keys in top.each(kind)}
        networks = {name: _network(keys) for name, keys in top.each("networks")}
        services = {name: self._service(name, keys) for name, keys in top.each("services")}
        for name, _, alias in (link.partition(":") for link in self._links):
            for endpoint in services[name]["networks"].values() if alias else ():
                endpoint["aliases"].append(alias)
        top.finish()
        project = Project.checked(
            services=services, networks=networks, default_service=default_service
        )
        _refuse_ports_beside_host(project)
        self._result.project = _with_shared_hosts(project)
        return self._result

    def _content(self, keys: _Keys) -> Path | Inline:
        keys.pass_over(*_WITHOUT_EFFECT["resource"])
        if file := keys.take("file"):
            return Path(file)
        text = keys.take("content", "")
        if (name := keys.take("environment")) and (text := self._variable(name)) is None:
            raise InvalidRequest(f"{keys.place}environment: {name} is not set")
        return Inline(os.fsencode(text))

    def _service(self, name: str, keys: _Keys) -> dict[str, Any]:
        keys.pass_over(*_WITHOUT_EFFECT["service"])
        keys.allow_only("platform", "linux", "linux/amd64", "linux/arm64", "linux/x86_64")
        keys.allow_only("ipc", "private", "shareable")
        keys.allow_only("cgroup", "private")
        keys.allow_only("runtime", "runc")
        keys.allow_only("scale", 1)
        if build := keys.take("build"):
            with keys.inside("build", build) as inner:
                self._result.builds[name] = _build(inner)
        self._links += keys.take("links", [])
        same = (
            *("entrypoint", "command", "init", "tty", "stdin_open", "read_only"),
            *("privileged", "cap_add", "cap_drop", "sysctls"),
        )
        service = {key: value for key in same if (value := keys.take(key)) is not None}
        return service | {
            "image": keys.take("image", f"aenv-{name}"),
            "env": keys.take("environment", {}),
            "user": _user(keys),
            "cwd": keys.take("working_dir"),
            "hostname": keys.take("hostname", name.replace("_", "-")),
            "healthcheck": _healthcheck(keys),
            "depends_on": dict(_dependencies(keys, self._names)),
            "mounts": list(self._mounts(name, keys)),
            "devices": list(_devices(keys)),
            "no_new_privileges": _forbids_new_privileges(keys),
            **_networking(keys),
            **_limits(keys),
        }

    def _mounts(self, service: str, keys: _Keys) -> Iterator[dict[str, Any]]:
        for number, volume in keys.each("volumes"):
            volume.pass_over("consistency")
            mount = {"target": volume.take("target"), "read_only": volume.take("read_only", False)}
            kind, source = volume.take("type"), volume.take("source")
            with volume.inside(kind) as options:
                if kind == "bind":
                    options.pass_over("selinux")
                    create = options.take("create_host_path", True)
                    yield mount | {"source": self._bind(Path(source), volume.place, create=create)}
                elif kind == "volume":
                    folder = f"/volumes/{source or f'{service}+{number}'}"
                    yield mount | {"source": folder, "seeded": not options.take("nocopy")}
                elif kind == "tmpfs":
                    size, mode = options.take("size"), int(options.take("mode", 0o1777))
                    yield mount | {
                        "options": [f"mode={mode:o}", *([f"size={size}"] if size else [])]
                    }
                else:
                    raise volume.refusal(f"type: {kind}")
        for target, _, options in (each.partition(":") for each in keys.take("tmpfs", [])):
            yield {"target": target, "options": options.split(",") if options else []}
        for kind, usual_folder in (("secrets", "/run/secrets"), ("configs", "/")):
            for number, use in keys.each(kind):
                content = self._contents[kind, name := use.take("source")]
                if isinstance(content, Path):
                    use.pass_over("uid", "gid", "mode")  # as Compose does
                    source = self._bind(content, use.place, create=False)
                else:
                    source = f"/binds/+{kind}/{service}/{number}"
                    self._result.binds[source] = replace(content, **_rights(use))
                target = posixpath.join(usual_folder, use.take("target", name))
                yield {"source": source, "target": target, "read_only": True}

    def _bind(self, path: Path, place: str, *, create: bool) -> str:
        path = path.resolve()
        is_special = path.suffix == ".sock" or (
            path.exists() and not (path.is_file() or path.is_dir())
        )
        if is_special or path == path.parent or any(map(path.is_relative_to, _HOSTS_OWN)):
            raise MountFailed(f"{place}source: {path} is this machine's own, and cannot be copied")
        if not (create or path.exists()):
            raise MountFailed(f"{place}source: there is no {path}")
        self._result.binds[source := f"/binds{path}"] = path
        return source


def _refuse_shared_names(kind: str, declared: Mapping[str, Mapping[str, Any]]) -> None:
    """Docker would make one of the two."""
    first_with: dict[str, str] = {}
    for key, each in declared.items():
        if (first := first_with.setdefault(each.get("name", key), key)) != key:
            raise InvalidRequest(f"{kind}.{key}.name is not supported, as {first} has the same")


def _refuse_ports_beside_host(project: Project) -> None:
    """Under Docker, a service on the host's network would find the others' ports on localhost."""
    on_host = [name for name, each in project.services.items() if each.network_of == "+machine"]
    for name, each in project.services.items():
        if on_host and each.published and name not in on_host:
            raise InvalidRequest(
                f"services.{name}.ports is not supported while {on_host[0]} has network_mode: host"
            )


def _with_shared_hosts(project: Project) -> Project:
    """A service that has another's network has its hostname and its /etc/hosts too."""
    services = dict(project.services)
    for name in project.in_order():
        if owner := services.get((own := services[name]).network_of or ""):
            hosts = *owner.extra_hosts, *own.extra_hosts
            services[name] = own.model_copy(
                update={"hostname": owner.hostname, "extra_hosts": hosts}
            )
    return project.model_copy(update={"services": services})


def _user(keys: _Keys) -> str | None:
    """`${UID}:${GID}` with neither set means root."""
    if not (written := keys.take("user")):
        return None
    user, _, group = written.partition(":")
    return f"{user or 0}:{group}".removesuffix(":")


def _build(keys: _Keys) -> Build:
    keys.pass_over(*_WITHOUT_EFFECT["build"])
    keys.allow_only("network", "default", "host")
    if not (context := Path(keys.take("context"))).is_absolute():
        raise keys.refusal(f"context: {context}")
    args = {name: value for name, value in keys.take("args", {}).items() if value is not None}
    dockerfile, text = (
        context / keys.take("dockerfile", "Dockerfile"),
        keys.take("dockerfile_inline"),
    )
    return Build(context, dockerfile, text, args, keys.take("target"), not keys.take("no_cache"))


def _healthcheck(service: _Keys) -> dict[str, Any]:
    with service.inside("healthcheck") as keys:
        names = "test", "interval", "timeout", "start_period", "start_interval", "retries"
        check = {name: value for name in names if (value := keys.take(name))}
        return {"test": ["NONE"]} if keys.take("disable") else check


def _rights(keys: _Keys) -> dict[str, Any]:
    """Compose writes a mode as a number, or lately as octal text."""
    rights = {name: keys.take(name, 0) for name in ("uid", "gid")} | {
        "mode": keys.take("mode", 0o444)
    }
    for name, value in rights.items():
        if isinstance(value, str) and not re.fullmatch("[0-9]{1,9}", value):
            raise keys.refusal(f"{name}: {value}")
        rights[name] = int(value, 8 if name == "mode" else 10) if isinstance(value, str) else value
    return rights


def _dependencies(service: _Keys, present: set[str]) -> Iterator[tuple[str, str]]:
    for name, keys in service.each("depends_on"):
        keys.pass_over("restart")
        condition = keys.take("condition").removeprefix("service_")
        if keys.take("required") or name in present:
            yield name, condition


def _devices(service: _Keys) -> Iterator[str]:
    for _, keys in service.each("devices"):
        keys.pass_over("permissions")
        keys.allow_only("target", source := keys.take("source"))
        yield source


def _forbids_new_privileges(keys: _Keys) -> bool:
    options = {each.replace(":", "=") for each in keys.take("security_opt", [])}
    forbidding = {"no-new-privileges", "no-new-privileges=true"}
    if unknown := options - forbidding - {*_SECURITY_WE_LACK, "no-new-privileges=false"}:
        raise keys.refusal(f"security_opt: {min(unknown)}")
    return bool(options & forbidding)


def _network(keys: _Keys) -> dict[str, Any]:
    keys.pass_over(*_WITHOUT_EFFECT["resource"])
    keys.allow_only("driver", "bridge")
    network = {"internal": keys.take("internal", False)}
    with keys.inside("ipam") as ipam:
        ipam.allow_only("driver", "default")
        for number, pool in ipam.each("config"):
            if number != "0":
                raise ipam.refusal("config: a second subnet")
            network |= {"subnet": pool.take("subnet"), "gateway": pool.take("gateway")}
    return network


def _networking(keys: _Keys) -> dict[str, Any]:
    networks, published, known_as = {}, {}, keys.take("container_name")
    for name, endpoint in keys.each("networks"):
        aliases = [*endpoint.take("aliases", []), *([known_as] if known_as else [])]
        networks[name] = {"aliases": aliases, "address": endpoint.take("ipv4_address")}
    for _, port in keys.each("ports"):
        port.pass_over(*_WITHOUT_EFFECT["port"])
        outer, inner = str(port.take("published", "")), port.take("target")
        if port.take("protocol", "tcp") == "tcp" and outer.isdecimal() and int(outer):
            published[int(outer)] = inner
    mode = keys.take("network_mode", "none")
    if mode not in ("none", "host") and not mode.startswith("service:"):
        raise keys.refusal(f"network_mode: {mode}")
    return {
        "networks": networks,
        "network_of": {"none": None, "host": "+machine"}.get(mode, mode.removeprefix("service:")),
        "published": published,
        "extra_hosts": [_extra_host(keys, each) for each in keys.take("extra_hosts", [])],
    }


def _extra_host(keys: _Keys, entry: str) -> list[str]:
    if entry.endswith("host-gateway"):
        raise keys.refusal(f"extra_hosts: {entry}")
    return entry.split("=" if "=" in entry else ":", 1)


def _limits(keys: _Keys) -> dict[str, Any]:
    policy, _, most = keys.take("restart", "no").partition(":")
    with keys.inside("deploy") as deploy, deploy.inside("resources") as resources:
        deploy.pass_over(*_WITHOUT_EFFECT["deploy"])
        deploy.allow_only("replicas", 1)
        with resources.inside("reservations") as reserved:
            reserved.pass_over("cpus", "memory")
        with resources.inside("limits") as limits:
            memory = keys.take("mem_limit", limits.take("memory", 0))
            cpus = keys.take("cpus", limits.take("cpus", 0))
            pids = keys.take("pids_limit", limits.take("pids", 0))
    ulimits = keys.take("ulimits", {}).items()
    return {
        "restart": "always" if policy == "unless-stopped" else policy,
        "most_restarts": most or 0,
        "memory_bytes": memory,
        "cpus": cpus,
        "pids": max(pids, 0),
        "shm_bytes": keys.take("shm_size", 64 << 20),
        "ulimits": {
            name: (v.get("soft", 0), v.get("hard", 0)) if isinstance(v, dict) else (v, v)
            for name, v in ulimits
        },
    }
