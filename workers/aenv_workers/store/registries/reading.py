"""Reading parts of an image's blobs from the first of its endpoints that serves them soundly."""

import threading
import time
from collections.abc import Callable
from functools import partial
from typing import TypeVar

import httpx

from aenv_broker.errors import (
    AenvError,
    ImageDenied,
    InvalidImage,
    RegistryUnavailable,
    StorageError,
)
from aenv_broker.retry import doubling
from aenv_broker.settings import ImageSettings
from aenv_workers.store.overlaybd.blobs import Fetch
from aenv_workers.store.overlaybd.layer import RemoteLayer
from aenv_workers.store.registries.endpoints import endpoints_for
from aenv_workers.store.registries.ranges import Ranges, RangesIgnored, new_client

T = TypeVar("T")

_FIRST_DELAY, _LONGEST_DELAY = 0.5, 20.0


class Registries:
    """Any thread may use it. Calls block, and try each endpoint once."""

    def __init__(self, settings: ImageSettings) -> None:
        self._settings = settings
        self._lock, self._closed = threading.Lock(), threading.Event()
        self._clients: dict[str, httpx.Client] = {}
        self._endpoints: dict[tuple[str, str], list[Ranges]] = {}
        """The last to serve comes first."""

    def close(self) -> None:
        self._closed.set()
        with self._lock:
            for client in self._clients.values():
                client.close()

    def read(self, layer: RemoteLayer, span: range) -> bytes:
        """Of a layer that a pull has accepted, so that what fails now is no caller's fault."""
        image = f"the overlaybd image {layer.registry}/{layer.repository}"
        try:
            return self.attempt(layer.registry, layer.repository, partial(layer.read, span))
        except RegistryUnavailable as error:
            raise RegistryUnavailable(f"{image} cannot be read: {error}") from None
        except AenvError as error:
            raise StorageError(f"{image} cannot be read: {error}") from None

    def attempt(
        self, registry: str, repository: str, act: Callable[[Fetch], T], *, may_skip: bool = True
    ) -> T:
        """The registry's own error decides the type, unless a mirror's trouble may pass."""
        endpoints, errors = self._endpoints_of(registry, repository), list[Exception]()
        for ranges in endpoints:
            try:
                result = act(partial(ranges.fetch, may_skip=may_skip))
            except (RegistryUnavailable, ImageDenied, InvalidImage, RangesIgnored) as error:
                errors.insert(0 if ranges.endpoint.host == registry else len(errors), error)
            else:
                others = (each for each in endpoints if each is not ranges)
                self._endpoints[registry, repository] = [ranges, *others]
                return result
        kinds = [type(error) for error in errors]
        kind = next(each for each in (RangesIgnored, RegistryUnavailable, *kinds) if each in kinds)
        raise kind("; at a mirror, ".join(map(str, errors)))

    def patiently(self, ask: Callable[[], T]) -> T:
        """Repeat one of those calls for `images.retry_seconds`, while its failure may pass."""
        delays = doubling(_FIRST_DELAY, _LONGEST_DELAY)
        deadline = time.monotonic() + self._settings.retry_seconds
        while True:
            try:
                return ask()
            except RegistryUnavailable:
                pause = min(next(delays), deadline - time.monotonic())
                if pause <= 0 or self._closed.wait(pause):
                    raise

    def _endpoints_of(self, registry: str, repository: str) -> list[Ranges]:
        with self._lock:
            if (registry, repository) not in self._endpoints:
                found = []
                for each in endpoints_for(registry, repository, self._settings):
                    if each.host not in self._clients:
                        self._clients[each.host] = new_client(each)
                    found.append(Ranges(each, self._clients[each.host], self._settings.auth_file))
                self._endpoints[registry, repository] = found
            return self._endpoints[registry, repository]
