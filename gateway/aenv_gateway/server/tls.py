"""The gateway's certificate and key."""

import ssl
from contextlib import suppress
from pathlib import Path
from typing import NoReturn

from aenv_broker.errors import ConfigError, os_errors_as
from aenv_broker.settings import GatewaySettings


def server_context(settings: GatewaySettings) -> ssl.SSLContext | None:
    certificate, key = settings.tls_certificate, settings.tls_key
    if not (certificate or key):
        return None
    if not (certificate and key):
        raise ConfigError("gateway.tls_certificate and gateway.tls_key must be set together")
    # Alone first, since OpenSSL does not say which of two files is at fault.
    client = _client_that_trusts("gateway.tls_certificate", certificate)
    if settings.tls_ca:
        client = _client_that_trusts("gateway.tls_ca", settings.tls_ca)
    _require_file("gateway.tls_key", key)

    def refuse_to_prompt() -> NoReturn:
        raise ConfigError(f"gateway.tls_key: {key} needs a passphrase; give a key that has none")

    context = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    context.set_alpn_protocols(["h2", "http/1.1"] if settings.http2 else ["http/1.1"])
    try:
        context.load_cert_chain(certificate, key, refuse_to_prompt)
    except ssl.SSLError as error:
        if error.reason in ("KEY_VALUES_MISMATCH", "NO_CERTIFICATE_ASSIGNED"):
            problem = f"gateway.tls_key: {key} is not for the first certificate in {certificate}"
        elif error.reason in (None, "PEM_LIB"):
            problem = f"gateway.tls_key: {key} is no PEM private key"
        else:
            problem = f"gateway.tls_certificate: OpenSSL refuses {certificate}: {error.reason}"
        raise ConfigError(problem) from None
    try:
        _shake_hands(client, context)
    except ssl.SSLCertVerificationError as error:
        who = "clients that trust gateway.tls_ca" if settings.tls_ca else "clients"
        problem = f"{who} would refuse {certificate}: {error.verify_message}"
        raise ConfigError(f"gateway.tls_certificate: {problem}") from None
    return context


def _client_that_trusts(setting: str, file: Path) -> ssl.SSLContext:
    _require_file(setting, file)
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    context.check_hostname = False
    context.verify_flags |= ssl.VERIFY_X509_PARTIAL_CHAIN
    try:
        context.load_verify_locations(file)
    except ssl.SSLError:
        raise ConfigError(f"{setting}: {file} is no PEM certificate") from None
    return context


def _shake_hands(client: ssl.SSLContext, server: ssl.SSLContext) -> None:
    """In memory, and only as far as the client's check of the certificate."""
    up, down = ssl.MemoryBIO(), ssl.MemoryBIO()
    ends = client.wrap_bio(down, up), server.wrap_bio(up, down, server_side=True)
    for end in ends * 3:
        with suppress(ssl.SSLWantReadError):
            end.do_handshake()


def _require_file(setting: str, file: Path) -> None:
    with os_errors_as(ConfigError, f"cannot read {setting}"):
        if file.exists() and not file.is_file():  # a pipe would block
            raise ConfigError(f"{setting}: {file} is not a file")
        file.open("rb").close()
