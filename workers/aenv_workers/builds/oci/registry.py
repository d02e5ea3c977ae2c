"""An image in a registry, fetched from the first of its endpoints that serves it."""

import asyncio
import hashlib
import random
import time
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import AsyncExitStack, asynccontextmanager
from functools import partial
from pathlib import Path
from typing import TypeVar

from aenv_broker.errors import AenvError, ImageDenied, ImageNotFound, InvalidImage
from aenv_broker.retry import doubling
from aenv_broker.settings import ImageSettings
from aenv_tasks.recipes import Login
from aenv_workers.builds.oci.client import RegistryClient
from aenv_workers.builds.oci.manifests import (
    Blob,
    Descriptor,
    Manifest,
    SourceImage,
    SourceLayer,
    choose_image,
    parse,
    parse_config,
    verified,
)
from aenv_workers.builds.oci.reference import Reference
from aenv_workers.builds.oci.skopeo import Refusal
from aenv_workers.store.registries.endpoints import endpoints_for

_FIRST_DELAY, _LONGEST_DELAY = 0.5, 20.0

T = TypeVar("T")


@asynccontextmanager
async def open_registry(
    reference: Reference,
    settings: ImageSettings,
    spool: Path,
    say: Callable[[str], None],
    login: Login | None = None,
) -> AsyncIterator[SourceImage]:
    """Fetches the manifest and, by way of `spool`, the configuration. Layers come when asked."""
    *mirrors, own = endpoints_for(reference.registry, reference.repository, settings)
    clients = [RegistryClient(each, settings.auth_file) for each in mirrors]
    clients.append(RegistryClient(own, settings.auth_file, login))
    async with AsyncExitStack() as undo:
        for client in clients:
            undo.push_async_callback(client.close)
        yield await _Registry(clients, settings.retry_seconds, say).image(reference, spool)


class _Registry:
    def __init__(
        self, clients: list[RegistryClient], retry_seconds: float, say: Callable[[str], None]
    ) -> None:
        self._clients, self._retry_seconds, self._say = clients, retry_seconds, say
        self._last_to_serve = clients[0]

    async def image(self, reference: Reference, spool: Path) -> SourceImage:
        document = await self._manifest(reference.digest or reference.tag or "latest")
        digest, described, layers = await choose_image(
            parse(Manifest, document, "manifest"),
            reference.digest or f"sha256:{hashlib.sha256(document).hexdigest()}",
            lambda descriptor: self._manifest(descriptor.digest),
        )
        await self._blob(digest, described, spool)
        config = parse_config(await asyncio.to_thread(spool.read_bytes), len(layers))
        return SourceImage(
            config,
            [
                SourceLayer(
                    diff_id,
                    blob.size,
                    partial(self._blob, digest, blob),
                    blob.digest,
                    blob.annotations,
                )
                for blob, diff_id in zip(layers, config.rootfs.diff_ids, strict=True)
            ],
        )

    async def _manifest(self, version: str) -> bytes:
        async def attempt(client: RegistryClient) -> bytes:
            document = await client.manifest(version)
            return verified(document, version) if ":" in version else document

        return await self._from_any(attempt)

    async def _blob(self, image: str, blob: Descriptor, into: Path) -> Blob:
        try:
            await self._from_any(lambda client: client.download(image, blob, into))
        except ImageNotFound as error:
            raise InvalidImage(f"its blob {blob.digest} is missing: {error}") from None
        return Blob(into, 0, blob.size)

    async def _from_any(self, attempt: Callable[[RegistryClient], Awaitable[T]]) -> T:
        """Try every endpoint, and go round again while any failure might pass."""
        candidates = sorted(self._clients, key=lambda client: client is not self._last_to_serve)
        refusals: dict[RegistryClient, Refusal] = {}
        delays, first_failed = doubling(_FIRST_DELAY, _LONGEST_DELAY), None
        while True:
            for client in candidates:
                try:
                    result = await attempt(client)
                except Refusal as refusal:
                    refusals[client] = refusal
                except (ImageDenied, InvalidImage) as error:
                    refusals[client] = Refusal(error)
                else:
                    self._last_to_serve = client
                    return result

            # Counted from the first failure, which may come late in a long download.
            first_failed = first_failed or time.monotonic()
            waited = time.monotonic() - first_failed
            left = {
                client: min(refusals[client].retry_seconds, self._retry_seconds) - waited
                for client in candidates
            }
            candidates = [client for client in candidates if left[client] > 0]
            if not candidates:
                raise self._combined_error(refusals)
            pause = min(next(delays) * random.uniform(0.5, 1), max(left.values()))
            self._say(f"{refusals[candidates[-1]]}. Trying again in {pause:.1f} s")
            await asyncio.sleep(pause)

    def _combined_error(self, refusals: dict[RegistryClient, Refusal]) -> AenvError:
        """The registry's own error decides the type."""
        *mirrors, own = (refusals[client] for client in self._clients)
        return type(own.error)("; the mirror ".join(map(str, (own, *mirrors))))
