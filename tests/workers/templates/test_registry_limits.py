"""A bare word that cannot be pulled is taken for a misspelt name, unless the registry is limiting.

Such a word means Docker Hub, which no test may ask, so the pull is a stand-in that fails.
"""

import asyncio
from unittest.mock import AsyncMock, Mock

import pytest

from aenv_broker.errors import NotFound, RegistryRateLimited, RegistryUnavailable
from aenv_gateway.control.sources import find_or_pull
from aenv_gateway.errors import status_of
from aenv_workers.templates.service import TemplateService


@pytest.mark.parametrize(
    ("failure", "raised", "status"),
    [(RegistryUnavailable, NotFound, 404), (RegistryRateLimited, RegistryRateLimited, 429)],
)
def test_on_a_node_and_in_the_gateway(failure, raised, status):
    pull, absent = AsyncMock(side_effect=failure("no")), AsyncMock(side_effect=NotFound("no"))
    stored = Mock(find=AsyncMock(return_value=None), architectures=AsyncMock(return_value=[]))
    service = Mock(stored=stored, _from_registry=pull)
    gateway = Mock(fleet=Mock(pull=pull, snapshot=absent, template=absent))
    for finding in (
        TemplateService.resolve(service, "ubuntu", Mock(), Mock()),
        find_or_pull(gateway, "ubuntu:22.04"),
    ):
        with pytest.raises(raised) as caught:
            asyncio.run(finding)
        assert status_of(caught.value) == status
