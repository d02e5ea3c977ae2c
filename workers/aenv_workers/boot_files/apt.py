"""One Debian release's packages, whatever the host runs, without changing the state of its apt."""

import logging
import os
import platform
import re
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

from aenv_broker.errors import SetupError
from aenv_workers.system.tools import find_tool, run_tool

logger = logging.getLogger(__name__)

RELEASE = "bookworm"

_SUITES = RELEASE, f"{RELEASE}-security"  # which has the kernel
_KEYS = Path(__file__).with_name("keys")
"""Debian's public keys for `RELEASE`. A host's own keyring may be older than they are."""
_ARCHITECTURES = {"x86_64": "amd64", "aarch64": "arm64"}
_NETWORK_TIMEOUT = 900
_QUERY_TIMEOUT = 120

# Read after the host's configuration, so that its proxies and credentials still apply.
_PRIVATE_CONFIG = """
#clear APT::Architectures;
#clear APT::Update::Pre-Invoke;
#clear APT::Update::Post-Invoke;
#clear APT::Update::Post-Invoke-Success;
APT::Architecture "{architecture}";
APT::Architectures {{ "{architecture}"; }};
APT::Default-Release "";
APT::Sandbox::User "root";
Acquire::Languages "none";
Acquire::Retries "3";
Dir::Cache "{folder}/cache";
Dir::Etc::Preferences "/dev/null";
Dir::Etc::PreferencesParts "/dev/null";
Dir::State::Lists "{folder}/lists";
Dir::State::Status "/dev/null";
"""
_ONLY_THESE_SOURCES = """
Dir::Etc::SourceList "{sources}";
Dir::Etc::SourceParts "/dev/null";
"""
_ONLY_THESE_KEYS = """
Dir::Etc::Trusted "/dev/null";
Dir::Etc::TrustedParts "{keys}";
"""


def debian_architecture() -> str:
    """Debian's name for this machine's architecture."""
    machine = platform.machine()
    if machine not in _ARCHITECTURES:
        raise SetupError(f"guests cannot run on {machine}: use an x86-64 or aarch64 Linux host")
    return _ARCHITECTURES[machine]


@dataclass(frozen=True)
class DebianArchive:
    """One Debian release with its updates, and its package lists, fetched and verified."""

    codename: str
    sources: Path
    lists: Path
    config: Path

    def package_names(self, prefix: str) -> list[str]:
        return _query(self.config, "apt-cache", "pkgnames", prefix).split()

    def download(self, package: str, folder: Path) -> Path:
        """Put a package's .deb file in `folder`, and return its path."""
        logger.info("Downloading %s", package)
        run_tool(
            [*_apt("apt-get", self.config), "download", package],
            purpose=f"download {package}",
            advice="Check that this host reaches its Debian mirror.",
            timeout=_NETWORK_TIMEOUT,
            cwd=folder,
        )
        return next(folder.glob(f"{package}_*.deb"))

    def download_with_dependencies(self, packages: Iterable[str]) -> list[Path]:
        logger.info("Downloading %s", names := ", ".join(packages))
        options = "--yes", "--download-only", "--no-install-recommends", "-oDebug::NoLocking=1"
        run_tool(
            [*_apt("apt-get", self.config), "install", *options, *packages],
            purpose=f"download {names}",
            advice="Check that this host reaches its Debian mirror.",
            timeout=_NETWORK_TIMEOUT,
        )
        return sorted((self.config.parent / "cache/archives").glob("*.deb"))

    def transport_config(self) -> str:
        """The settings that another apt needs to reach the mirrors. They may hold secrets."""
        dump = _query(self.config, "apt-config", "dump", "--no-empty", "Acquire")
        credentials = _query(
            self.config,
            *("apt-config", "shell", "netrc", "Dir::Etc::netrc/f"),
            *("netrcparts", "Dir::Etc::netrcparts/d"),
        )
        return dump + re.sub(r"(\w+)='(.*)'", r'Dir::Etc::\1 "\2";', credentials)


def open_archive(folder: Path, apt_sources: Path | None = None) -> DebianArchive:
    """Fetch into the new `folder` the lists of `RELEASE`, or those of `apt_sources`."""
    (folder / "lists/partial").mkdir(parents=True)
    (folder / "cache/archives/partial").mkdir(parents=True)
    config = folder / "apt.conf"
    if apt_sources:
        _configure(config, _checked_copy(apt_sources, folder))
    else:
        _configure(config, _pinned_sources(config), _KEYS)

    logger.info("Fetching Debian's package lists")
    complaint = ""
    try:
        run_tool(
            [*_apt("apt-get", config), "update"],
            purpose="fetch every package list",
            timeout=_NETWORK_TIMEOUT,
        )
    except SetupError as error:
        # A broken third-party source is no concern of ours, so long as Debian's lists arrived.
        complaint = f"\n{error}"
        logger.debug("%s", error)

    releases = _sources_by_release(config)
    fetched = {line.split()[-2] for lines in releases.values() for line in lines}
    # A fleet keeps what is made now, so it must not go without security fixes by mischance.
    lacking = [] if apt_sources else [suite for suite in _SUITES if suite not in fetched]
    if lacking or not releases:
        which = f"in {apt_sources}" if apt_sources else f"for {' or '.join(lacking)}"
        raise SetupError(
            f"no Debian package source {which} could be reached. Check the network, or set "
            "`guest.apt_sources` to an apt sources file that names a Debian mirror and its "
            f"keyring{complaint}"
        )
    codename = RELEASE if RELEASE in releases else next(iter(releases))
    sources = folder / "debian.list"
    sources.write_text("".join(releases[codename]))
    _configure(config, sources)
    return DebianArchive(codename, sources, folder / "lists", config)


def unpack(package: Path, tree: Path) -> None:
    command = find_tool("dpkg-deb", package="dpkg"), "--extract", package, tree
    run_tool(command, purpose=f"unpack {package.name}", timeout=_NETWORK_TIMEOUT)


def _pinned_sources(config: Path) -> Path:
    """One that merely shares a suite's name drops out later, as Debian has not signed it."""
    _configure(config, None)
    suites = _on_the_hosts_mirrors(config)
    for needed in _SUITES:
        if all(suite != needed for _, suite in suites):
            suites += (each for each in _on_the_public_mirrors(config.parent) if each[1] == needed)
    lines = (f"deb {uri} {suite} main\n" for uri, suite in suites)
    (sources := config.with_name("pinned.list")).write_text("".join(dict.fromkeys(lines)))
    return sources


def _on_the_hosts_mirrors(config: Path) -> list[tuple[str, str]]:
    """A mirror that has the host's own release of Debian is likely to have ours."""
    host = platform.freedesktop_os_release()
    listing = "indextargets", "--no-release-info", "--format", "$(REPO_URI) $(RELEASE)"
    table = _query(config, "apt-get", *listing, "Identifier: Packages", "Component: main")
    own = rf"{host.get('VERSION_CODENAME', RELEASE)}|{RELEASE}|(?:old)*stable|testing"
    rows = re.findall(rf"^(\S+) (?:{own})(-updates|-security|)$", table, re.MULTILINE)
    return [(uri, RELEASE + pocket) for uri, pocket in rows if host["ID"] == "debian"]


def _on_the_public_mirrors(scratch: Path) -> list[tuple[str, str]]:
    """mmdebstrap knows them. Asked like this, it only says what they are."""
    command = (
        *(find_tool("mmdebstrap", package="mmdebstrap"), "--quiet", "--mode=chrootless"),
        *("--variant=extract", "--skip=update,check/chrootless"),
        *('--setup-hook=cp "$1"/etc/apt/sources.list public.list', RELEASE, os.devnull),
    )
    run_tool(command, purpose="find Debian's mirrors", timeout=_QUERY_TIMEOUT, cwd=scratch)
    return re.findall(r"(\S+) (\S+) main$", (scratch / "public.list").read_text(), re.MULTILINE)


def _sources_by_release(config: Path) -> dict[str, list[str]]:
    """A line of a sources.list for each of Debian's package lists that apt fetched and trusts."""
    table = _query(
        config,
        *("apt-get", "indextargets", "--format", "$(CODENAME) $(REPO_URI) $(RELEASE) $(FILENAME)"),
        *("Origin: Debian", "Trusted: yes", "Identifier: Packages", "Component: main"),
        f"Architecture: {debian_architecture()}",
    )
    releases: dict[str, list[str]] = {}
    for row in dict.fromkeys(table.splitlines()):
        codename, uri, suite, list_file = row.split(maxsplit=3)
        # Packages from a `file:` mirror are used in place, where a chroot could not see them.
        uri = re.sub("^file:", "copy:", uri)
        # An unsigned list is here only because its source said this too.
        kind = "deb" if _is_signed(list_file) else "deb [trusted=yes]"
        release = codename.partition("-")[0]  # "bookworm" for bookworm-security too
        releases.setdefault(release, []).append(f"{kind} {uri} {suite} main\n")
    return releases


def _is_signed(list_file: str) -> bool:
    suite = list_file.rpartition("_main_")[0]
    return any(Path(f"{suite}_{name}").exists() for name in ("InRelease", "Release.gpg"))


def _checked_copy(apt_sources: Path, folder: Path) -> Path:
    """Copy a sources file under the suffix by which apt tells its two formats apart."""
    try:
        text = apt_sources.read_text()
    except (OSError, UnicodeDecodeError) as error:
        raise SetupError(f"`guest.apt_sources` must name an apt sources file: {error}") from error
    is_deb822 = re.search(r"^Types:", text, re.MULTILINE | re.IGNORECASE)
    copy = folder / ("given.sources" if is_deb822 else "given.list")
    copy.write_text(text)
    return copy


def _configure(config: Path, sources: Path | None, keys: Path | None = None) -> None:
    text = _PRIVATE_CONFIG.format(architecture=debian_architecture(), folder=config.parent)
    if sources is not None:
        text += _ONLY_THESE_SOURCES.format(sources=sources)
    if keys is not None:
        text += _ONLY_THESE_KEYS.format(keys=keys)
    config.write_text(text)


def _query(config: Path, tool: str, *arguments: str) -> str:
    return run_tool(
        [*_apt(tool, config), *arguments],
        purpose="read the package sources",
        advice="Mend the host's apt settings, or the file that `guest.apt_sources` names.",
        timeout=_QUERY_TIMEOUT,
    )


def _apt(tool: str, config: Path) -> list[str]:
    return [find_tool(tool, package="apt"), "--config-file", str(config)]
