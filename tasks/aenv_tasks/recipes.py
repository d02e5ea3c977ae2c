"""A build as a list of steps, the way E2B's SDKs describe one. No text in it is ever parsed as
a Dockerfile. `$NAME` is expanded in variables' values and in the guest's paths."""

from typing import Annotated, Literal

from pydantic import Field

from aenv_broker.models import MemoryMb, Vcpus
from aenv_broker.schema import Request, Seconds, Text
from aenv_tasks.fields import Script, Source, TemplateName, VariableName

RECIPE = "recipe"
"""The `source` of a template that was built from one."""
INTERPRETER_PORT = 49999
INTERPRETER_VARIABLES = "/run/aenv-interpreter"
"""A file that the code interpreter's server makes. The gateway fills it as /proc/PID/environ is."""
MAX_STEPS = 2000
MAX_TAGS = 100
UPLOAD_KEY = r"^[A-Za-z0-9_-]{1,128}$"

UploadKey = Annotated[str, Field(pattern=UPLOAD_KEY)]
_NAME = r"[A-Za-z0-9_][A-Za-z0-9_.$-]{0,31}"
Account = Annotated[str, Field(pattern=f"^{_NAME}(:{_NAME})?$")]
"""USER or USER:GROUP, each a name or a number."""
_Path = Annotated[Text, Field(min_length=1, max_length=4096)]


class _Step(Request):
    afresh: bool = False
    """The cache is used neither for it nor for any later step."""


class RunStep(_Step):
    kind: Literal["RUN"] = "RUN"
    script: Script
    user: Account | None = None


class CopyStep(_Step):
    kind: Literal["COPY"] = "COPY"
    upload: UploadKey
    """A tar archive, plain or compressed, of just the files that `source` matched."""
    source: _Path
    destination: _Path
    owner: Account | None = None
    mode: Annotated[str, Field(pattern=r"^0*[0-7]{1,4}$")] | None = None


class EnvStep(_Step):
    kind: Literal["ENV"] = "ENV"
    variables: dict[VariableName, Text]


class WorkdirStep(_Step):
    kind: Literal["WORKDIR"] = "WORKDIR"
    path: _Path


class UserStep(_Step):
    """The account is made if there is none."""

    kind: Literal["USER"] = "USER"
    user: Account


RecipeStep = RunStep | CopyStep | EnvStep | WorkdirStep | UserStep


class Login(Request):
    """For the image's own registry, and for one build."""

    user: Annotated[Text, Field(min_length=1, max_length=1024, pattern="^[^:]*$")]
    password: Annotated[Text, Field(max_length=64 << 10, repr=False)]


class Service(Request):
    """What runs in a template before it is frozen, and so in each of its sandboxes."""

    start: Script | None = None
    ready: Script | None = None
    """Tried again and again until it exits with 0."""
    ready_timeout: Seconds = 120


class Recipe(Request):
    base: Source
    inherits: bool = False
    """`base` is a template, whose working folder and service carry over. Else it is an image."""
    login: Login | None = None
    afresh: bool = False
    """The image is pulled again, and no step is taken from the cache."""
    steps: Annotated[
        list[Annotated[RecipeStep, Field(discriminator="kind")]], Field(max_length=MAX_STEPS)
    ] = Field(default_factory=list)
    service: Service = Field(default_factory=Service)
    timeout: Seconds = 3600


class BuildOrder(Request):
    """What is checked of a build before its recipe is known."""

    names: Annotated[list[TemplateName], Field(min_length=1, max_length=MAX_TAGS)]
    vcpu: Vcpus | None = None
    memory_mb: MemoryMb | None = None
    free_disk_mb: Annotated[int, Field(ge=0, le=1 << 20)] = 0
