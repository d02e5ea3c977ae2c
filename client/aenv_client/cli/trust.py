"""The variables that make a shell's programs trust the gateway's private CA, and all else still."""

import hashlib
import os
import re
import ssl
import tempfile
from contextlib import suppress
from pathlib import Path

from aenv_broker.errors import ConfigError, SetupError, os_errors_as
from aenv_broker.home import Home

_PEM = re.compile(r"-----BEGIN (?:TRUSTED )?CERTIFICATE-----[^-]+-----END [A-Z ]+-----")
_MAX_FILE_BYTES = 16 << 20
_SYSTEM_FILES = (
    "/etc/ssl/certs/ca-certificates.crt",
    "/etc/pki/tls/certs/ca-bundle.crt",
    "/etc/ssl/ca-bundle.pem",
    "/etc/ssl/cert.pem",
)


def variables(home: Home, ca: Path | None, certificate: Path | None) -> dict[str, str]:
    """Empty if no private CA is known."""
    if not (ours := _private_ca(ca, certificate)):
        return {}
    # Python's variable replaces what is trusted, while Node's adds to it.
    for_node = _certificates_if_any(os.environ.get("NODE_EXTRA_CA_CERTS"))
    return {
        "SSL_CERT_FILE": _bundle(home, [*_trusted_now(), *ours]),
        "NODE_EXTRA_CA_CERTS": _bundle(home, [*for_node, *ours]),
    }


def _private_ca(ca: Path | None, certificate: Path | None) -> list[str]:
    if not (file := ca or certificate):
        return []
    setting = "gateway.tls_ca" if ca else "gateway.tls_certificate"
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    with os_errors_as(ConfigError, f"cannot read {setting}"):
        found = _certificates(file)
    try:
        context.load_verify_locations(cadata="\n".join(found))
    except (ssl.SSLError, ValueError):
        raise ConfigError(f"{setting}: {file} is no PEM certificate") from None
    if ca:
        return found
    issuers = zip(context.get_ca_certs(), context.get_ca_certs(binary_form=True), strict=True)
    roots = (der for fields, der in issuers if fields["issuer"] == fields["subject"])
    return [ssl.DER_cert_to_PEM_cert(der).strip() for der in roots]


def _trusted_now() -> list[str]:
    """This Python may have been built to look where nothing is, so other places are tried too."""
    paths = ssl.get_default_verify_paths()
    for file in (paths.cafile, *_SYSTEM_FILES):
        if found := _certificates_if_any(file):
            return found
    by_hash = sorted(Path(paths.capath).glob("????????.[0-9]")) if paths.capath else []
    if found := [each for file in by_hash for each in _certificates_if_any(file)]:
        return found
    raise SetupError("found no public CAs to keep trusting: set SSL_CERT_FILE to a file of them")


def _certificates(file: Path) -> list[str]:
    """And nothing else that the file holds, such as a key."""
    with open(file, "rb", opener=lambda path, flags: os.open(path, flags | os.O_NONBLOCK)) as pem:
        return _PEM.findall((pem.read(_MAX_FILE_BYTES) or b"").decode("ascii", "replace"))


def _certificates_if_any(file: str | Path | None) -> list[str]:
    with suppress(OSError):
        return _certificates(Path(file)) if file else []
    return []


def _bundle(home: Home, certificates: list[str]) -> str:
    """It is named by its content, so that no shell changes what another trusts."""
    content = "".join(f"{each}\n" for each in dict.fromkeys(certificates)).encode()
    file = home.path / "trusted" / f"{hashlib.sha256(content).hexdigest()[:16]}.pem"
    with os_errors_as(SetupError, f"cannot keep certificates in {file.parent}"):
        if not file.exists():
            home.path.mkdir(mode=0o700, parents=True, exist_ok=True)
            file.parent.mkdir(exist_ok=True)
            with tempfile.NamedTemporaryFile(dir=file.parent, delete=False) as draft:
                draft.write(content)
            Path(draft.name).replace(file)
    return str(file)
