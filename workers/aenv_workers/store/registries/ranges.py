"""Blobs, and parts of them, from one endpoint, over HTTP. Each call is one attempt, and blocks."""

import hashlib
import logging
import re
import ssl
import threading
import time
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from pathlib import Path
from typing import IO
from urllib.request import parse_http_list, parse_keqv_list

import httpx
from pydantic import Field, ValidationError

from aenv_broker.errors import ImageDenied, InvalidImage, RegistryUnavailable
from aenv_broker.home import user_home
from aenv_workers.store.registries.credentials import Credential, Lenient, credential_for
from aenv_workers.store.registries.endpoints import DOCKER_HUB, Endpoint, is_loopback

logging.getLogger("httpx").setLevel(logging.WARNING)  # or it would log signed URLs

_STALL_SECONDS = 15
_SLOWEST_BYTES_A_SECOND = 64 << 10
_MAX_REDIRECTS = 5
_MAX_TOKEN_BYTES = 1 << 20
_CERTIFICATES = ".config/containers/certs.d", "/etc/containers/certs.d", "/etc/docker/certs.d"
_RANGE = re.compile(r"bytes (\d{1,18})-(?:\d+/(\d{1,18}))?")


class RangesIgnored(Exception):
    """The endpoint sends only whole blobs."""


class _Token(Lenient, frozen=True):
    token: str = Field("", pattern=r"^[!-~]*$")
    access_token: str = Field("", pattern=r"^[!-~]*$")


def new_client(endpoint: Endpoint) -> httpx.Client:
    """For all of that host's repositories. It trusts the authorities that skopeo does."""
    trusted = ssl.create_default_context()
    for folder in (user_home() / each / endpoint.host for each in _CERTIFICATES):
        for authority in folder.glob("*.crt"):
            trusted.load_verify_locations(authority)
        for own in folder.glob("*.cert"):
            trusted.load_cert_chain(own, own.with_suffix(".key"))
    return httpx.Client(
        verify=trusted if endpoint.verifies_tls else False,
        trust_env=not is_loopback(endpoint.host),  # as Go's programs use no proxy for that
        timeout=_STALL_SECONDS,
        headers={"Accept-Encoding": "identity"},
    )


class Ranges:
    """Any thread may use it."""

    def __init__(
        self,
        endpoint: Endpoint,
        client: httpx.Client,
        auth_file: Path | None,
        login: Credential | None = None,
    ) -> None:
        """A `login` takes the place of the node's own credentials."""
        self.endpoint, self._client, self._auth_file = endpoint, client, auth_file
        self._login = login
        self._schemes = ["https"] if endpoint.verifies_tls else ["https", "http"]
        self._authorization: dict[str, str] = {}
        self._logging_in = threading.Lock()
        self._moved: dict[str, httpx.URL] = {}
        """Where each blob was last found, if on another host. That saves a round trip."""

    def fetch(self, digest: str, span: range, *, may_skip: bool = True) -> bytes:
        """Where ranges are ignored it reads up to the one wanted, if it `may_skip`."""
        wanted = {"Range": f"bytes={span.start}-{span.stop - 1}"}
        with (
            self._reaching(),
            closing(self._ask_moved(digest, wanted) or self._ask(digest, wanted)) as reply,
        ):
            self._require_success(reply, digest)
            if reply.status_code != httpx.codes.PARTIAL_CONTENT:
                if not may_skip:
                    raise RangesIgnored
                start, size = 0, reply.headers.get("Content-Length")
            elif given := _RANGE.match(reply.headers.get("Content-Range", "")):
                start, size = int(given[1]), given[2]
            else:
                start, size = span.stop, None
            if size and int(size) < span.stop:
                raise InvalidImage(f"{digest} is cut short at {self.endpoint.host}")
            if start > span.start:
                raise self._unavailable("sent another range than was asked for")
            content = self._body(reply, range(span.start - start, span.stop - start))
        if len(content) < len(span):
            raise self._unavailable(f"broke off in {digest}")
        return content

    def download(self, digest: str, size: int, file: IO[bytes]) -> None:
        """A whole blob, verified."""
        algorithm, _, expected = digest.partition(":")
        hashed, received = hashlib.new(algorithm), 0
        with self._reaching(), closing(self._ask(digest, {})) as reply:
            self._require_success(reply, digest)
            for piece in reply.iter_raw():
                if (received := received + len(piece)) > size:
                    break
                hashed.update(piece)
                file.write(piece)
        if (received, hashed.hexdigest()) != (size, expected):
            raise InvalidImage(f"{self.endpoint.host} sent something else than {digest}")

    @contextmanager
    def _reaching(self) -> Iterator[None]:
        try:
            yield
        except (httpx.HTTPError, httpx.InvalidURL) as error:
            # Only these never quote a header or a URL, which may be secret.
            why = error if isinstance(error, httpx.NetworkError) else type(error).__name__
            raise self._unavailable(f"cannot be reached, or broke off ({why})") from None

    def _ask_moved(self, digest: str, wanted: dict[str, str]) -> httpx.Response | None:
        if url := self._moved.get(digest):
            with suppress(httpx.TransportError):
                if (reply := self._send("GET", url, wanted)).is_success:
                    return reply
                reply.close()  # its signature has expired, most likely
            self._moved.pop(digest, None)
        return None

    def _ask(self, digest: str, wanted: dict[str, str]) -> httpx.Response:
        used = self._authorization
        reply = self._ask_registry(digest, wanted | used)
        if used and reply.status_code == httpx.codes.FORBIDDEN:  # as some say of an old password
            reply.close()
            reply = self._ask_registry(digest, wanted)
        if reply.status_code == httpx.codes.UNAUTHORIZED:  # the first time, or the token expired
            reply.close()
            with self._logging_in:
                if self._authorization is used:
                    self._authorization = self._log_in(reply.headers.get("WWW-Authenticate", ""))
            reply = self._ask_registry(digest, wanted | self._authorization)
        origin = reply.url.netloc
        reply = self._followed(reply)
        if reply.is_success and reply.url.netloc != origin:
            self._moved[digest] = reply.url
        return reply

    def _ask_registry(self, digest: str, headers: dict[str, str]) -> httpx.Response:
        host = "registry-1.docker.io" if self.endpoint.host == DOCKER_HUB else self.endpoint.host
        rest = f"://{host}/v2/{self.endpoint.repository}/blobs/{digest}"
        *first, last = self._schemes
        for scheme in first:
            with suppress(httpx.ConnectError, httpx.ConnectTimeout):
                return self._send("GET", scheme + rest, headers)
        reply = self._send("GET", last + rest, headers)
        if reply.status_code != httpx.codes.BAD_REQUEST:  # which a port for TLS says to HTTP
            self._schemes = [last]
        return reply

    def _followed(self, reply: httpx.Response) -> httpx.Response:
        """httpx leaves the credentials out of a request to another origin."""
        for _ in range(_MAX_REDIRECTS):
            if not (request := reply.next_request):
                break
            reply.close()
            self._require_tls(request.url)
            reply = self._client.send(request, stream=True)
        return reply

    def _log_in(self, challenge: str) -> dict[str, str]:
        """The credentials are read anew each time, as they may have been replaced."""
        try:
            found = self._login or credential_for(self.endpoint, self._auth_file)
        except ImageDenied as error:  # a helper asks a service, whose trouble may pass
            raise self._unavailable(f"wants credentials, and {error}") from None
        credential = found or Credential.model_construct()
        basic = {"Authorization": f"Basic {credential.auth}"} if credential.auth else {}
        scheme, _, rest = challenge.partition(" ")
        if scheme.lower() != "bearer":
            return basic
        try:
            fields = parse_keqv_list(parse_http_list(rest))
            self._require_tls(realm := httpx.URL(fields["realm"]))
        except (ValueError, LookupError):
            raise self._unavailable("asked for a token, and did not say from where") from None
        query = {"scope": f"repository:{self.endpoint.repository}:pull"}
        query |= {"service": fields["service"]} if "service" in fields else {}
        if refresh := credential.identitytoken:
            query |= {"grant_type": "refresh_token", "refresh_token": refresh, "client_id": "aenv"}
            reply = self._send("POST", realm, {}, query)
        else:
            reply = self._followed(self._send("GET", realm.copy_merge_params(query), basic))
        with closing(reply), suppress(ValidationError):
            self._require_success(reply, "a token")
            answer = _Token.model_validate_json(self._body(reply, range(_MAX_TOKEN_BYTES)))
            if token := answer.token or answer.access_token:
                return {"Authorization": f"Bearer {token}"}
        raise self._unavailable("gave no token")

    def _send(
        self,
        method: str,
        url: httpx.URL | str,
        headers: dict[str, str],
        form: dict[str, str] | None = None,
    ) -> httpx.Response:
        request = self._client.build_request(method, url, headers=headers, data=form)
        return self._client.send(request, stream=True)

    def _body(self, reply: httpx.Response, span: range) -> bytes:
        """Those bytes of it, or fewer if it ends. One that ends there leaves its link open."""
        content, seen, began = bytearray(), 0, time.monotonic()
        for piece in reply.iter_raw():
            content += piece[max(0, span.start - seen) : span.stop - seen]
            if (seen := seen + len(piece)) > span.stop:
                break
            if time.monotonic() - began > _STALL_SECONDS + seen / _SLOWEST_BYTES_A_SECOND:
                raise self._unavailable("is too slow")
        return bytes(content)

    def _require_success(self, reply: httpx.Response, what: str) -> None:
        host, status = self.endpoint.host, reply.status_code
        if status in (httpx.codes.UNAUTHORIZED, httpx.codes.FORBIDDEN):
            raise ImageDenied(f"{host} refused the node's credentials for {what} (HTTP {status})")
        if status in (httpx.codes.NOT_FOUND, httpx.codes.REQUESTED_RANGE_NOT_SATISFIABLE):
            raise InvalidImage(f"{what} is missing from {host}, or cut short (HTTP {status})")
        if not reply.is_success:
            raise self._unavailable(f"is failing (HTTP {status})")

    def _require_tls(self, url: httpx.URL) -> None:
        if self.endpoint.verifies_tls and url.scheme != "https":
            raise ImageDenied(
                f"{self.endpoint.host} sent the node to {url.host} without TLS, "
                "and is not in `images.insecure_registries`"
            )

    def _unavailable(self, problem: str) -> RegistryUnavailable:
        return RegistryUnavailable(f"{self.endpoint.host} {problem}")
