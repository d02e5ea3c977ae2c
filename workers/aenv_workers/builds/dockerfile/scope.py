"""What each instruction means, given the variables and settings of those before it."""

import posixpath
import re
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Self

from aenv_broker.errors import InvalidRequest
from aenv_tasks.containers import Healthcheck, Program
from aenv_workers.builds.copying import changed_mode
from aenv_workers.builds.dockerfile.expansion import Expander
from aenv_workers.builds.dockerfile.syntax import (
    WITHOUT_EFFECT,
    Instruction,
    is_heredoc,
    split_words,
)
from aenv_workers.builds.oci.manifests import DEFAULT_PATH
from aenv_workers.builds.sources import rooted
from aenv_workers.builds.steps import Bind, Copy, MakeFolder, Run, Step, require_runnable
from aenv_workers.guest.disk import MAX_PATH_BYTES
from aenv_workers.store.formats import CommandDefaults

PROXY_ARGS = frozenset(
    spell(f"{scheme}_proxy")
    for scheme in ("http", "https", "ftp", "no", "all")
    for spell in (str.lower, str.upper)
)
"""These reach RUN without an ARG, and then are no part of its key."""

_DEFAULT_SHELL = ("/bin/sh", "-c")
_SCRIPTS = "/dev/pipes"
_URL = re.compile(r"https?://")
_GIT = re.compile(r"(git|ssh)://|git@[^/:]+:|https?://[^#]*\.git(#|$)")
_CHECKSUM = re.compile(r"sha256:[0-9a-f]{64}")
_MAX_BINDS = 16
_FLAGS = {
    "FROM": ("platform",),
    "RUN": ("mount", "network", "security"),
    "COPY": ("from", "chown", "chmod", "link"),
    "ADD": ("chown", "chmod", "link", "checksum"),
    "HEALTHCHECK": ("interval", "timeout", "start-period", "start-interval", "retries"),
}
_HARMLESS_RUN_FLAGS = (("network", "default"), ("network", "none"), ("security", "sandbox"))


@dataclass(frozen=True)
class Action:
    instruction: Instruction
    step: Step | None = None
    note: str = ""
    """How it differs from Docker's."""


@dataclass
class Scope:
    """The variables and settings of a stage, or of the lines before the first FROM."""

    expander: Expander
    given: Mapping[str, str]
    """The caller's build arguments."""
    outer: Mapping[str, str]
    """The global ones, which a stage gets by naming them."""
    defaults: CommandDefaults
    args: dict[str, str] = field(default_factory=dict)
    program: Program = field(default_factory=Program)
    has_own_cmd: bool = False
    knows_entrypoint: bool = True
    """Its base may have been stored without one."""

    def inherited(self) -> Self:
        return replace(self, args=dict(self.args), has_own_cmd=False)

    def expand(self, word: str) -> str:
        return self.expander.word(word, self._variables())

    def flags(self, instruction: Instruction) -> dict[str, str]:
        flags: dict[str, str] = {}
        for name, value in instruction.flags:
            if name not in _FLAGS.get(instruction.keyword, ()):
                raise InvalidRequest(f"{instruction.keyword} --{name} is not supported")
            if name in flags and name != "mount":
                raise InvalidRequest(f"--{name} is given twice")
            if not value and name != "link":
                raise InvalidRequest(f"--{name} needs a value, as in --{name}=VALUE")
            flags[name] = self.expand(value)
        return flags

    def apply(self, instruction: Instruction) -> Action:
        if instruction.keyword in WITHOUT_EFFECT:
            return Action(instruction, note=f"{instruction.keyword} has no effect on a template")
        flags = self.flags(instruction)
        match instruction.keyword:
            case "RUN":
                run = self._run(instruction, flags)
                note = "it runs without the cache mount, and keeps what it writes there"
                return Action(instruction, run, note if run.caches else "")
            case "COPY" | "ADD":
                return Action(instruction, self._copy(instruction, flags))
            case "WORKDIR":
                self._set(cwd=(cwd := self._absolute(self._expand_path(instruction.text))))
                if cwd != "/":
                    return Action(instruction, MakeFolder(cwd, self.defaults.user))
            case "ARG":
                self._declare(instruction.text)
            case "ENV":
                self._set(env=self.defaults.env | self._assignments(instruction.text))
                require_runnable(["true"], self.defaults.env, self.defaults.user)
            case "USER":
                if len(split_words(instruction.text, self.expander.escape)) > 1:
                    raise InvalidRequest("USER takes one word: USER or USER:GROUP")
                self._set(user=self.expand(instruction.text) or "root")
            case "SHELL":
                if not (shell := instruction.json_form()):
                    raise InvalidRequest('SHELL takes a JSON array, such as ["/bin/bash", "-c"]')
                self._set(shell=tuple(shell))
            case "CMD":
                self._set_program(cmd=self._argv(instruction))
                self.has_own_cmd = True
            case "ENTRYPOINT":
                cmd = self.program.cmd if self.has_own_cmd else ()
                self._set_program(entrypoint=self._argv(instruction), cmd=cmd)
                self.knows_entrypoint = True
            case "VOLUME":
                paths = map(self.expand, instruction.json_form() or instruction.text.split())
                self._set_program(volumes=(*self.program.volumes, *paths))
            case "HEALTHCHECK":
                self._set_program(healthcheck=_healthcheck(instruction, flags))
        return Action(instruction)

    def _argv(self, instruction: Instruction) -> tuple[str, ...]:
        if (argv := instruction.json_form()) is None:
            argv = [*(self.defaults.shell or _DEFAULT_SHELL), instruction.text]
        require_runnable(argv or ["true"], {})
        return tuple(argv)

    def _set_program(self, **changes: object) -> None:
        self.program = self.program.model_copy(update=changes)

    def _proxies(self) -> dict[str, str]:
        return {name: self.given[name] for name in PROXY_ARGS if name in self.given}

    def _declare(self, text: str) -> None:
        for word in split_words(text, self.expander.escape):
            written, has_default, default = word.partition("=")
            if (name := self._name(written)) in self.given:
                self.args[name] = self.given[name]
            elif has_default:
                self.args[name] = self.expand(default)
            elif name in self.outer:
                self.args[name] = self.outer[name]

    def _assignments(self, text: str) -> dict[str, str]:
        words = split_words(text, self.expander.escape)
        if "=" not in words[0] and len(words) > 1:  # the older form: ENV name a value
            return {self._name(words[0]): self.expand(text[len(words[0]) :].lstrip())}
        assignments = {}
        for word in words:
            name, has_value, value = word.partition("=")
            if not has_value:
                raise InvalidRequest(f"write NAME=VALUE, not {word!r}; quote a value with spaces")
            assignments[self._name(name)] = self.expand(value)
        return assignments

    def _run(self, instruction: Instruction, flags: dict[str, str]) -> Run:
        for name, value in flags.items():
            if name != "mount" and (name, value) not in _HARMLESS_RUN_FLAGS:
                raise InvalidRequest(f"RUN --{name}={value} is not supported")
        mounts = [self._mount(value) for name, value in instruction.flags if name == "mount"]
        binds = [each for each in mounts if isinstance(each, Bind)]
        folders, covered = (x for x in mounts if isinstance(x, str)), [b.target for b in binds]
        caches: tuple[str, ...] = ()
        for folder in folders:
            if any(folder.startswith(f"{target}/") for target in covered):
                binds.append(Bind(None, folder, True, ""))  # a folder of the image would be hidden
            else:
                caches += (folder,)
        binds.sort(key=lambda bind: bind.target)
        if len(binds) > _MAX_BINDS:
            raise InvalidRequest(f"a RUN may have {_MAX_BINDS} mounts")
        command, script = _shell_command(instruction)
        if (argv := instruction.json_form()) is None:
            argv = [*(self.defaults.shell or _DEFAULT_SHELL), command]
        env, proxies = self._variables(), self._proxies()
        user, cwd = self.defaults.user, self.defaults.cwd or "/"
        require_runnable(argv, proxies | env, user)
        variables = tuple(sorted(env.items()))
        return Run(
            tuple(argv), variables, user, cwd, script, caches, (*proxies.items(),), (*binds,)
        )

    def _mount(self, mount: str) -> Bind | str:
        """Of a cache, only its folder."""
        parts = (option.partition("=") for option in self.expand(mount).split(","))
        options = {name.lower(): value for name, _, value in parts}
        kind, origin = options.get("type", "bind"), options.get("from", "")
        if kind not in ("bind", "cache", "tmpfs") or (origin and kind != "bind"):
            what = f"{kind},from=..." if origin else kind
            raise InvalidRequest(f"RUN --mount=type={what} is not supported")
        if not (
            target := options.get("target") or options.get("dst") or options.get("destination")
        ):
            raise InvalidRequest(f"--mount=type={kind} needs a target")
        if kind == "cache":
            return self._absolute(target)
        if (target := self._absolute(target)) == "/":
            raise InvalidRequest("nothing can be mounted at /: set a WORKDIR, or another target")
        source = rooted(options.get("source") or options.get("src") or "/")
        switches = {name: value.lower() in ("", "true", "1") for name, value in options.items()}
        writable = switches.get("rw") or switches.get("readwrite")
        writable = writable or not switches.get("ro", switches.get("readonly", kind == "bind"))
        return Bind(source if kind == "bind" else None, target, writable, origin)

    def _copy(self, instruction: Instruction, flags: dict[str, str]) -> Copy:
        words = instruction.json_form() or split_words(instruction.text, self.expander.escape)
        if len(words) < 2 or is_heredoc(words[-1]):
            raise InvalidRequest(f"{instruction.keyword} needs a source and then a destination")
        written, patterns = iter(words[:-1]), []
        for word in written:
            if not (instruction.heredocs and is_heredoc(word)):
                patterns.append(self._expand_path(word))
            elif word.endswith(("<<", "<<-")):  # its name is the next word
                next(written, None)
        if git := next(filter(_GIT.match, patterns), None):
            raise InvalidRequest(f"{git!r} is a git repository, which is not supported: RUN git")
        urls, checksum = tuple(filter(_URL.match, patterns)), flags.get("checksum", "")
        if urls and instruction.keyword != "ADD":
            raise InvalidRequest(f"{urls[0]!r} is a URL, which only ADD fetches")
        if checksum and not (len(urls) == len(patterns) == 1 and _CHECKSUM.fullmatch(checksum)):
            raise InvalidRequest("--checksum is sha256: and 64 digits, and is for one URL")
        heredocs, variables = [], self._variables()
        for each in instruction.heredocs:
            text = self.expander.heredoc(each.text, variables) if each.expands else each.text
            heredocs.append((each.name, text))
        if mode := flags.get("chmod", ""):
            changed_mode(0, mode)
        if flags.get("from") == "":
            raise InvalidRequest("--from is empty")
        destination = self._expand_path(words[-1])
        return Copy(
            patterns=tuple(pattern for pattern in patterns if pattern not in urls),
            heredocs=tuple(heredocs),
            destination=self._absolute(destination),
            into_folder=posixpath.basename(destination) in ("", ".", ".."),
            owner=flags.get("chown", ""),
            mode=mode,
            unpacks=instruction.keyword == "ADD",
            origin=flags.get("from", ""),
            urls=urls,
            checksum=checksum,
            proxies=(*self._proxies().items(),),
        )

    def _variables(self) -> dict[str, str]:
        return {"PATH": DEFAULT_PATH} | self.args | self.defaults.env

    def _name(self, word: str) -> str:
        if not (name := self.expand(word)) or "=" in name:
            raise InvalidRequest(f"{name!r} cannot be a variable's name")
        return name

    def _expand_path(self, word: str) -> str:
        if not (expanded := self.expand(word)):
            raise InvalidRequest(f"{word} is empty, so it is not a path")
        return expanded

    def _absolute(self, path: str) -> str:
        joined = posixpath.join("/", self.defaults.cwd, path)
        if len(joined.encode()) > MAX_PATH_BYTES:
            raise InvalidRequest(f"a path may have {MAX_PATH_BYTES} bytes")
        return rooted(joined)

    def _set(self, **changes: object) -> None:
        self.defaults = self.defaults.model_copy(update=changes)


def _healthcheck(instruction: Instruction, flags: dict[str, str]) -> Healthcheck:
    match instruction.text.split(maxsplit=1):
        case [word] if word.upper() == "NONE":
            return Healthcheck(test=("NONE",))
        case [word, command] if word.upper() == "CMD":
            argv = replace(instruction, text=command).json_form()
            terms = {name.replace("-", "_"): value for name, value in flags.items()}
            return Healthcheck.checked(
                test=("CMD", *argv) if argv else ("CMD-SHELL", command), **terms
            )
    raise InvalidRequest("write HEALTHCHECK CMD and a command, or HEALTHCHECK NONE")


def _shell_command(instruction: Instruction) -> tuple[str, tuple[str, str] | None]:
    """What the shell is given, and the script that this names if it is one with a #! line."""
    heredocs, words = instruction.heredocs, split_words(instruction.text)
    alone = len(words) == (2 if words[0] in ("<<", "<<-") else 1) and is_heredoc(words[0])
    if not (heredocs and alone):
        return "\n".join([instruction.text, *(heredoc.raw for heredoc in heredocs)]), None
    if not (text := heredocs[0].text).startswith("#!"):
        return text, None
    path = f"{_SCRIPTS}/{re.sub(r'[^A-Za-z0-9_]', '_', heredocs[0].name[:64])}"
    return path, (path, text)
