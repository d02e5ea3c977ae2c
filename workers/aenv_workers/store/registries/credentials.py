"""The node's credentials, from where `docker login` and `skopeo login` keep them. Calls block."""

import base64
import json
import os
import shutil
import subprocess
from contextlib import suppress
from pathlib import Path
from typing import Any

from pydantic import BaseModel, Field, ValidationError, model_validator

from aenv_broker.errors import ImageDenied, SetupError
from aenv_broker.home import user_home
from aenv_workers.store.registries.endpoints import DOCKER_HUB, Endpoint, split_location
from aenv_workers.system.tools import tethered_process_group

_DOCKER_HUB_SERVER = "https://index.docker.io/v1/"
_HELPER_TIMEOUT = 60
_TOKEN_USER = "<token>"


class Lenient(BaseModel, frozen=True):
    """Unknown fields are ignored, and null is the same as absent: Go's tools write both."""

    @model_validator(mode="before")
    @classmethod
    def _drop_nulls(cls, fields: Any) -> Any:
        if isinstance(fields, dict):
            return {key: value for key, value in fields.items() if value is not None}
        return fields


class Credential(Lenient, frozen=True):
    """An entry of an auth file."""

    auth: str = Field("", repr=False, pattern=r"^[\w+/=-]*$")
    """A user and a password, as basic authentication sends them."""
    identitytoken: str = Field("", repr=False)

    @classmethod
    def of(cls, user: str, secret: str) -> "Credential":
        password, token = ("", secret) if user == _TOKEN_USER else (secret, "")
        auth = base64.b64encode(f"{user}:{password}".encode()).decode()
        return cls(auth=auth, identitytoken=token)

    def as_auth_file(self, host: str) -> bytes:
        return json.dumps({"auths": {host: self.model_dump(exclude_defaults=True)}}).encode()


class _AuthFile(Lenient, frozen=True):
    store: str = Field("", alias="credsStore")
    helpers: dict[str, str] = Field({}, alias="credHelpers")
    auths: dict[str, object] = Field({})


class _Answer(Lenient, frozen=True):
    user: str = Field("", alias="Username")
    secret: str = Field(alias="Secret")


def credential_for(endpoint: Endpoint, auth_file: Path | None) -> Credential | None:
    """What a pull would use."""
    if found := from_helper(endpoint.host, auth_file):
        return found
    for path in [auth_file] if auth_file else _usual_files():
        content = _read(path, may_be_absent=not auth_file)
        if endpoint.host in content.helpers:
            return from_helper(endpoint.host, path)
        # A key may be a URL, whose path means nothing, or name some of the host's repositories.
        entries = {
            split_location(key)[0] if "://" in key else "/".join(split_location(key)): entry
            for key, entry in content.auths.items()
        }
        name = f"{endpoint.host}/{endpoint.repository}/"
        for key in sorted(entries, key=len, reverse=True):
            with suppress(ValidationError):
                found = Credential.model_validate(entries[key])
                if name.startswith(f"{key.rstrip('/')}/") and (found.auth or found.identitytoken):
                    return found
    return None


def from_helper(host: str, auth_file: Path | None) -> Credential | None:
    """skopeo ignores `credsStore`, and has another name for Docker Hub than `docker login` has."""
    config = _read(auth_file or _docker_file(), may_be_absent=not auth_file)
    server = _DOCKER_HUB_SERVER if host == DOCKER_HUB else host
    own_helper = config.helpers.get(server) or config.helpers.get(host)
    if not (helper := own_helper or config.store):
        return None
    try:
        return _ask(f"docker-credential-{helper}", server)
    except (ImageDenied, SetupError):
        # A broken general store must not keep us from registries that nobody logged in to.
        if own_helper or server in config.auths:
            raise
        return None


def _docker_file() -> Path:
    return Path(os.environ.get("DOCKER_CONFIG") or user_home() / ".docker", "config.json")


def _usual_files() -> list[Path]:
    """In skopeo's order."""
    if named := os.environ.get("REGISTRY_AUTH_FILE"):
        return [Path(named)]
    runtime, own = os.environ.get("XDG_RUNTIME_DIR"), "containers/auth.json"
    return [
        Path(runtime, own) if runtime else Path(f"/run/containers/{os.getuid()}/auth.json"),
        Path(os.environ.get("XDG_CONFIG_HOME") or user_home() / ".config", own),
        _docker_file(),
    ]


def _read(path: Path, *, may_be_absent: bool) -> _AuthFile:
    try:
        return _AuthFile.model_validate_json(path.read_bytes())
    except OSError as error:
        if may_be_absent and isinstance(error, FileNotFoundError):
            return _AuthFile.model_construct()
        raise SetupError(f"the credentials in {path} cannot be read: {error.strerror}") from None
    except ValidationError:  # its text would quote the file
        raise SetupError(f"{path} is not JSON of the form that `docker login` writes") from None


def _ask(program: str, server: str) -> Credential | None:
    """What a helper prints may be secret, so no error repeats it."""
    if "/" in program or not (path := shutil.which(program)):
        raise SetupError(f"the credential helper `{program}` is not on the node's PATH")
    try:
        with tethered_process_group() as group:
            outcome = subprocess.run(
                [path, "get"],
                input=server.encode(),
                capture_output=True,
                timeout=_HELPER_TIMEOUT,
                process_group=group,
            )
    except subprocess.TimeoutExpired:
        raise ImageDenied(f"`{program}` did not answer in {_HELPER_TIMEOUT} s") from None
    except OSError as error:
        raise SetupError(f"`{program}` cannot be started: {error}") from None
    if outcome.returncode and b"credentials not found" in outcome.stdout:
        return None
    try:
        answer = _Answer.model_validate_json(outcome.stdout)
    except ValidationError:
        problem = f"gave no credentials for {server}, and exited with status {outcome.returncode}"
        raise ImageDenied(f"`{program}` {problem}") from None
    return Credential.of(answer.user, answer.secret) if answer.secret else None
