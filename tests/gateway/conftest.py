"""One stack with a gateway for all of these tests, and the E2B SDK pointed at it."""

import os

import e2b
import httpx
import pytest

from aenv_client import Fleet
from tests.rigs import head_start
from tests.rigs.embedded import Embedded
from tests.rigs.gateways import Certificates, running_gateway


@pytest.fixture(scope="session")
def stack(tmp_path_factory):
    with head_start.stack_with_gateway(tmp_path_factory.mktemp("gateway")) as stack:
        yield stack


@pytest.fixture(scope="session", autouse=True)
def e2b_environment(stack):
    """For every test, so that the SDK can reach nothing but our gateway."""
    variables = {
        "E2B_API_URL": stack.api_url,
        "E2B_SANDBOX_URL": stack.api_url,
        "E2B_API_KEY": stack.api_key,
    }
    with pytest.MonkeyPatch.context() as patch:
        for name in [name for name in os.environ if name.startswith("E2B_")]:
            patch.delenv(name)
        for name, value in variables.items():
            patch.setenv(name, value)
        yield variables


@pytest.fixture(scope="session")
def certificates(tmp_path_factory):
    return Certificates.make(tmp_path_factory.mktemp("certificates"))


@pytest.fixture(scope="session")
def secure_host(stack, certificates, tmp_path_factory):
    """Another machine, with a gateway that serves the stack's fleet over TLS at `api_url`."""
    folder = tmp_path_factory.mktemp("secure")
    host = Embedded(folder / "home")
    variables = certificates.variables | {"AENV_REDIS_URL": stack.redis_url}
    with running_gateway(host, folder / "gateway.log", **variables) as gateway:
        host.api_url = gateway.url
        host.env |= variables | {"AENV_GATEWAY_PORT": gateway.url.rpartition(":")[2]}
        yield host


@pytest.fixture(scope="session")
def fleet(stack):
    with Fleet.connect(stack.redis_url) as fleet:
        yield fleet


@pytest.fixture(scope="session")
def http(stack):
    """It sends no key."""
    with httpx.Client(base_url=stack.api_url, timeout=300, trust_env=False) as client:
        yield client


@pytest.fixture(scope="session")
def api(stack):
    """It sends the key."""
    headers = {"Authorization": f"Bearer {stack.api_key}"}
    with httpx.Client(
        base_url=stack.api_url, headers=headers, timeout=300, trust_env=False
    ) as client:
        yield client


@pytest.fixture(scope="session")
def sandbox(e2b_environment):
    """An E2B sandbox that all tests share. Leave it running, and work in a folder of your own."""
    with e2b.Sandbox.create(timeout=3600, request_timeout=600) as shared:
        yield shared


@pytest.fixture
def new_sandbox(sandbox):
    """`e2b.Sandbox.create`, for sandboxes that are killed after the test."""
    made = []

    def create(*arguments, **options):
        made.append(e2b.Sandbox.create(*arguments, **{"request_timeout": 600} | options))
        return made[-1]

    yield create
    for box in made:
        box.kill()
