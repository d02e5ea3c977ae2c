"""What skopeo's complaints mean. It reports every failure as text."""

import math
import re

from aenv_broker.errors import (
    AenvError,
    ImageDenied,
    ImageNotFound,
    InvalidImage,
    InvalidRequest,
    RegistryUnavailable,
    SetupError,
)
from aenv_workers.images.oci.endpoints import Endpoint

# For a host that is not there. It rides out a blip, yet a misspelt name fails promptly.
_BRIEFLY = 2.0
_MAX_DETAIL = 400

_STATUS = r"(?:StatusCode:|HTTP status:|status code from registry|parsing HTTP|status code:?) "
_SECRETS = re.compile(r"(?<=://)[^/@\s]*@|\?[^\s\"]+|\b(?:Bearer|Basic) [\w+/=.~-]{8,}")
_FATAL_LINE = re.compile(r'level=fatal msg="(.*)"')
_PREAMBLE = re.compile(r'^Error parsing image name "[^"]*": ')

# The first match counts: a pattern, the error, what it means, and how long it is worth retrying.
_MEANINGS: list[tuple[str, type[AenvError], str, float]] = [
    (
        r"invalid reference format",
        InvalidRequest,
        "is not an address that this node's skopeo accepts",
        0,
    ),
    (
        r"getting username and password|registries configuration|policy\.json",
        SetupError,
        "cannot be asked, because skopeo's own files are wrong",
        0,
    ),
    (
        r"x509:|HTTP response to HTTPS|does not look like a TLS",
        RegistryUnavailable,
        "offers no TLS that the node trusts, and is not in `images.insecure_registries`",
        0,
    ),
    (
        r"dial tcp: lookup |no such host|connection refused|no route to host|is unreachable",
        RegistryUnavailable,
        "cannot be reached",
        _BRIEFLY,
    ),
    (
        rf"{_STATUS}429|too ?many ?requests",
        RegistryUnavailable,
        "is limiting requests",
        math.inf,
    ),
    (rf"{_STATUS}(?:408|5\d\d)", RegistryUnavailable, "is failing", math.inf),
    (
        rf"{_STATUS}40[13]|unauthorized|denied|authentication required|username/password",
        ImageDenied,
        "refused access, so the node's credentials are missing or wrong, or there is no such image",
        0,
    ),
    (r"rejected by policy|signature was required", ImageDenied, "is refused by skopeo's policy", 0),
    (rf"pinging .*{_STATUS}4|V1 container", RegistryUnavailable, "is not an image registry", 0),
    (
        rf"{_STATUS}404|(?:manifest|name|blob) unknown|not found|name not known",
        ImageNotFound,
        "does not have it",
        0,
    ),
    (
        r"corrupted blob|does not match|bytes in blob|exceeded maximum allowed size",
        InvalidImage,
        "sent damaged data",
        0,
    ),
    (
        r"\bEOF\b|connection reset|broken pipe|timeout|timed out|stream error|GOAWAY|closed",
        RegistryUnavailable,
        "broke off",
        math.inf,
    ),
]


class Refusal(Exception):
    """One endpoint's failure, and for how many seconds it is worth trying again."""

    def __init__(self, error: AenvError, patience: float = 0) -> None:
        super().__init__(str(error))
        self.error, self.patience = error, patience


def interruption(endpoint: Endpoint, problem: str) -> Refusal:
    return Refusal(RegistryUnavailable(f"{endpoint.host} {problem}"), math.inf)


def refusal_from(endpoint: Endpoint, complaint: str, version: str) -> Refusal:
    if fatal := _FATAL_LINE.search(complaint):
        complaint = fatal[1].replace('\\"', '"').replace("\\n", " ")
    # Redirects lead to signed URLs, and a token request's query names the account.
    detail = _SECRETS.sub("", _PREAMBLE.sub("", complaint)).strip()
    # The image may be called `denied` or `timeout`.
    evidence = detail.replace(f"manifest {version} in ", "")
    evidence = re.sub(rf"https?://\S+|{re.escape(endpoint.host)}\S*", "", evidence)
    shown = " ".join(detail.split())[-_MAX_DETAIL:]
    for pattern, kind, meaning, patience in _MEANINGS:
        if re.search(pattern, evidence, re.IGNORECASE):
            return Refusal(kind(f"{endpoint.host} {meaning} ({shown})"), patience)
    return Refusal(RegistryUnavailable(f"{endpoint.host} could not serve it ({shown})"), _BRIEFLY)
