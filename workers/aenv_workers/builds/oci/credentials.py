"""Docker's credential helpers.

skopeo reads every auth file itself, but it ignores `credsStore`, and asks a helper about Docker Hub
under a name that `docker login` does not use.
"""

import asyncio
import base64
import json
import os
import shutil
from pathlib import Path

from pydantic import Field, ValidationError

from aenv_broker.errors import ImageDenied, SetupError
from aenv_workers.builds.oci.children import run_child
from aenv_workers.builds.oci.manifests import Lenient
from aenv_workers.builds.oci.reference import DOCKER_HUB

_DOCKER_HUB_SERVER = "https://index.docker.io/v1/"
_HELPER_TIMEOUT = 60


class _DockerConfig(Lenient, frozen=True):
    store: str = Field("", alias="credsStore")
    helpers: dict[str, str] = Field({}, alias="credHelpers")
    auths: dict[str, object] = Field({})


class _Login(Lenient, frozen=True):
    user: str = Field("", alias="Username")
    secret: str = Field(alias="Secret")


async def helper_auth_file(host: str, auth_file: Path | None) -> bytes | None:
    """An auth file with what a helper holds for the host. None leaves the search to skopeo."""
    config = await asyncio.to_thread(_read_config, auth_file)
    server = _DOCKER_HUB_SERVER if host == DOCKER_HUB else host
    own_helper = config.helpers.get(server) or config.helpers.get(host)
    if not (helper := own_helper or config.store):
        return None
    try:
        login = await _ask(f"docker-credential-{helper}", server)
    except (ImageDenied, SetupError):
        # A broken general store must not keep us from registries that nobody logged in to.
        if own_helper or server in config.auths:
            raise
        return None
    return auth_file_for(host, login.user, login.secret) if login else None


def auth_file_for(host: str, user: str, secret: str) -> bytes:
    if user == "<token>":
        entry = {"auth": _basic(user, ""), "identitytoken": secret}
    else:
        entry = {"auth": _basic(user, secret)}
    return json.dumps({"auths": {host: entry}}).encode()


def _read_config(auth_file: Path | None) -> _DockerConfig:
    folder = os.environ.get("DOCKER_CONFIG") or Path.home() / ".docker"
    path = auth_file or Path(folder, "config.json")
    try:
        return _DockerConfig.model_validate_json(path.read_bytes())
    except OSError as error:
        if auth_file is None and isinstance(error, FileNotFoundError):
            return _DockerConfig.model_construct()
        raise SetupError(f"the credentials in {path} cannot be read: {error.strerror}") from None
    except ValidationError:  # its text would quote the file
        raise SetupError(f"{path} is not JSON of the form that `docker login` writes") from None


async def _ask(program: str, server: str) -> _Login | None:
    """What a helper prints may be secret, so no error repeats it."""
    if "/" in program or not (path := shutil.which(program)):
        raise SetupError(f"the credential helper `{program}` is not on the node's PATH")
    command, late = [path, "get"], ImageDenied(f"`{program}` did not answer in {_HELPER_TIMEOUT} s")
    outcome = await run_child(command, stdin=server.encode(), timeout=_HELPER_TIMEOUT, late=late)
    if outcome.status and b"credentials not found" in outcome.output:
        return None
    try:
        login = _Login.model_validate_json(outcome.output)
    except ValidationError:
        problem = f"gave no credentials for {server}, and exited with status {outcome.status}"
        raise ImageDenied(f"`{program}` {problem}") from None
    return login if login.secret else None


def _basic(user: str, password: str) -> str:
    return base64.b64encode(f"{user}:{password}".encode()).decode()
