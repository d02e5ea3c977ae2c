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
from aenv_broker.settings import ImageSettings
from aenv_tasks.recipes import Login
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
from aenv_workers.builds.oci.reference import Reference, endpoints_for
from aenv_workers.builds.oci.skopeo import Refusal, Skopeo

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
    *mirrors, own = endpoints_for(reference, settings)
    clients = [Skopeo(each, settings.auth_file) for each in mirrors]
    clients.append(Skopeo(own, settings.auth_file, login))
    async with AsyncExitStack() as stack:
        for client in clients:
            stack.push_async_callback(client.close)
        yield await _Registry(clients, settings.retry_seconds, say).image(reference, spool)


class _Registry:
    def __init__(
        self, clients: list[Skopeo], retry_seconds: float, say: Callable[[str], None]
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
                SourceLayer(diff_id, blob.size, partial(self._blob, digest, blob))
                for blob, diff_id in zip(layers, config.rootfs.diff_ids, strict=True)
            ],
        )

    async def _manifest(self, version: str) -> bytes:
        async def attempt(client: Skopeo) -> bytes:
            document = await client.manifest(version)
            return verified(document, version) if ":" in version else document

        return await self._persist(attempt)

    async def _blob(self, image: str, blob: Descriptor, into: Path) -> Blob:
        try:
            await self._persist(lambda client: client.download(image, blob, into))
        except ImageNotFound as error:
            raise InvalidImage(f"its blob {blob.digest} is missing: {error}") from None
        return Blob(into, 0, blob.size)

    async def _persist(self, attempt: Callable[[Skopeo], Awaitable[T]]) -> T:
        """Try every endpoint, and go round again while any failure might pass."""
        hopeful = sorted(self._clients, key=lambda client: client is not self._last_to_serve)
        refusals: dict[Skopeo, Refusal] = {}
        delay, first_failed = _FIRST_DELAY, None
        while True:
            for client in hopeful:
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
                client: min(refusals[client].patience, self._retry_seconds) - waited
                for client in hopeful
            }
            hopeful = [client for client in hopeful if left[client] > 0]
            if not hopeful:
                raise self._verdict(refusals)
            pause = min(random.uniform(delay / 2, delay), max(left.values()))
            self._say(f"{refusals[hopeful[-1]]}. Trying again in {pause:.1f} s")
            await asyncio.sleep(pause)
            delay = min(2 * delay, _LONGEST_DELAY)

    def _verdict(self, refusals: dict[Skopeo, Refusal]) -> AenvError:
        """The registry's own error decides the type."""
        *mirrors, own = (refusals[client] for client in self._clients)
        return type(own.error)("; the mirror ".join(map(str, (own, *mirrors))))
