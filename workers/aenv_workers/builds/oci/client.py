"""Manifests and blobs from one endpoint, for as few requests for manifests as Docker makes.

Docker Hub counts each of those as a pull, and skopeo asks for the manifest again before it hands
over any blob. So a blob is first asked for directly. skopeo knows more registries' ways, and takes
over at the first trouble of any kind.
"""

import asyncio
import logging
from contextlib import ExitStack
from pathlib import Path

from aenv_broker.errors import AenvError
from aenv_tasks.recipes import Login
from aenv_workers.builds.oci.manifests import Descriptor
from aenv_workers.builds.oci.skopeo import Skopeo, has_policy_for
from aenv_workers.store.registries.credentials import Credential
from aenv_workers.store.registries.endpoints import Endpoint
from aenv_workers.store.registries.ranges import Ranges, new_client

log = logging.getLogger(__name__)


class RegistryClient:
    def __init__(
        self, endpoint: Endpoint, auth_file: Path | None, login: Login | None = None
    ) -> None:
        """A `login` takes the place of the node's own credentials."""
        self._endpoint, self._auth_file = endpoint, auth_file
        self._login = Credential.of(login.user, login.password) if login else None
        self._skopeo = Skopeo(endpoint, auth_file, self._login)
        self._is_direct = not has_policy_for(endpoint.host)
        self._direct: Ranges | None = None
        self._undo = ExitStack()

    async def close(self) -> None:
        self._undo.close()
        await self._skopeo.close()

    async def manifest(self, version: str) -> bytes:
        """As the registry sent it, unverified."""
        return await self._skopeo.manifest(version)

    async def download(self, image: str, blob: Descriptor, into: Path) -> None:
        """Fetch and verify a blob of the image with that digest, which is the same in each call."""
        if self._is_direct:
            try:
                return await self._download_directly(blob, into)
            except (AenvError, OSError, ValueError, ImportError) as error:  # the last, for SOCKS
                log.info("leaving a pull's blobs to skopeo, after %s", type(error).__name__)
                self._is_direct = False
        return await self._skopeo.download(image, blob, into)

    async def _download_directly(self, blob: Descriptor, into: Path) -> None:
        if not self._direct:
            http = self._undo.enter_context(await asyncio.to_thread(new_client, self._endpoint))
            self._direct = Ranges(self._endpoint, http, self._auth_file, self._login)
        with into.open("wb") as file:  # after a cancellation, the thread ends at its next write
            await asyncio.to_thread(self._direct.download, blob.digest, blob.size, file)
