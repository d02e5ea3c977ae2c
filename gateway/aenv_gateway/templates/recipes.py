"""What the SDKs send to start a build, and the recipe that it stands for."""

import re

from pydantic import Field

from aenv_broker.errors import InvalidRequest
from aenv_gateway.context import Gateway
from aenv_gateway.e2b_wire import CamelCase, Json
from aenv_gateway.errors import Unsupported
from aenv_gateway.templates.names import find_template, is_base, meant_by
from aenv_tasks.recipes import (
    CopyStep,
    EnvStep,
    Login,
    Recipe,
    RecipeStep,
    RunStep,
    UserStep,
    WorkdirStep,
)

_READY_SECONDS = 600
_WAIT_FOR_PORT = re.compile(
    r'\[ -n "\$\(ss -Htuln sport = :(\d{1,5})\)" \]|ss -tuln \| grep :(\d{1,5})', re.ASCII
)


class _Step(CamelCase):
    type: str
    args: list[str] | None = None
    files_hash: str | None = None
    force: bool | None = None


class _Registry(CamelCase):
    type: str
    username: str = ""
    password: str = Field("", repr=False)
    service_account_json: str = Field("", repr=False)


class BuildStart(CamelCase):
    from_image: str | None = None
    from_template: str | None = None
    from_image_registry: _Registry | None = None
    force: bool | None = None
    steps: list[_Step] | None = None
    start_cmd: str | None = None
    ready_cmd: str | None = None


async def recipe_of(gateway: Gateway, start: BuildStart) -> Recipe:
    steps = []
    for number, step in enumerate(start.steps or (), 1):
        try:
            steps.append(_step(step))
        except InvalidRequest as error:
            raise InvalidRequest(f"step {number}: {error}") from None
    ready = start.ready_cmd and _without_ss(start.ready_cmd)
    return Recipe.checked(
        **await _base(gateway, start),
        afresh=bool(start.force),
        steps=steps,
        service={
            "start": start.start_cmd or None,
            "ready": ready or None,
            "ready_timeout": _READY_SECONDS,
        },
    )


async def _base(gateway: Gateway, start: BuildStart) -> Json:
    image = start.from_image or ""
    if bool(image) == bool(start.from_template):
        raise InvalidRequest("give either fromImage or fromTemplate")
    if start.from_template or is_base(image):
        found = await find_template(gateway, written := start.from_template or image)
        # One that is missing fails the build, where the SDKs can point at the line that named it.
        return {"base": found.name if found else meant_by(gateway, written), "inherits": True}
    return {"base": image, "login": start.from_image_registry and _login(start.from_image_registry)}


def _login(registry: _Registry) -> Login:
    match registry.type:
        case "registry":
            return Login.checked(user=registry.username, password=registry.password)
        case "gcp":
            return Login.checked(user="_json_key", password=registry.service_account_json)
    raise Unsupported(
        f"registry credentials of type {registry.type[:20]!r} are not supported. For ECR, give the "
        "user name AWS, and as the password what `aws ecr get-login-password` prints"
    )


def _step(step: _Step) -> RecipeStep:
    afresh = bool(step.force)
    match kind := step.type.upper(), step.args or []:
        case "RUN", [script, *rest] if len(rest) <= 1:
            return RunStep.checked(script=script, user="".join(rest) or None, afresh=afresh)
        case "COPY" | "ADD", [source, destination, *rest] if len(rest) <= 2 and step.files_hash:
            owner, mode, *_ = *rest, "", ""
            return CopyStep.checked(
                upload=step.files_hash,
                source=source,
                destination=destination,
                owner=owner or None,
                mode=mode or None,
                afresh=afresh,
            )
        case "ENV" | "ARG", words if words and len(words) % 2 == 0:
            variables = dict(zip(words[::2], words[1::2], strict=True))
            return EnvStep.checked(variables=variables, afresh=afresh)
        case "WORKDIR", [path]:
            return WorkdirStep.checked(path=path, afresh=afresh)
        case "USER", [user]:
            return UserStep.checked(user=user, afresh=afresh)
    raise InvalidRequest(
        f"{kind[:20]} with these arguments is none of RUN [command, user?], COPY [source, "
        "destination, owner?, mode?] with a filesHash, ENV [name, value, ...], WORKDIR [folder] "
        "and USER [name]"
    )


def _without_ss(check: str) -> str:
    """The SDKs' check for a port needs `ss`, which E2B adds to every image and aenv does not."""
    if not (found := _WAIT_FOR_PORT.fullmatch(check)):
        return check
    bound = f": [0-9A-F]+:{int(found[1] or found[2]):04X} [0-9A-F:]+"
    tcp, udp = (f"/proc/net/{protocol} /proc/net/{protocol}6" for protocol in ("tcp", "udp"))
    return f"grep -Eqs '{bound} 0A ' {tcp} || grep -Eqs '{bound} 07 ' {udp}"
