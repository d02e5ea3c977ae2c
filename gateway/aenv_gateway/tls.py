"""The gateway's certificate and key."""

import ssl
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
    _require_file("gateway.tls_certificate", certificate)
    _require_file("gateway.tls_key", key)
    try:  # alone first, since OpenSSL does not say which of the two files is at fault
        ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT).load_verify_locations(certificate)
    except ssl.SSLError:
        raise ConfigError(f"gateway.tls_certificate: {certificate} is no PEM certificate") from None

    def refuse_to_prompt() -> NoReturn:
        raise ConfigError(f"gateway.tls_key: {key} needs a passphrase; give a key that has none")

    context = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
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
    return context


def _require_file(setting: str, file: Path) -> None:
    with os_errors_as(ConfigError, f"cannot read {setting}"):
        if file.exists() and not file.is_file():  # a pipe would block
            raise ConfigError(f"{setting}: {file} is not a file")
        file.open("rb").close()
