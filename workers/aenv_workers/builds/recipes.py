"""Carrying out a recipe. Where E2B differs from Docker, this is as in E2B."""

import posixpath
import re
import shlex
from collections.abc import Callable, Mapping
from contextlib import aclosing
from pathlib import Path

from aenv_broker.errors import BuildFailed, InvalidRequest, UnknownUser
from aenv_broker.models import BASE_TEMPLATE, BuildPlace, Resources
from aenv_tasks.catalog import RecipeRequest
from aenv_tasks.containers import LOGIN
from aenv_tasks.recipes import RECIPE, CopyStep, EnvStep, RecipeStep, RunStep, UserStep, WorkdirStep
from aenv_workers.builds.dockerfile.expansion import Expander
from aenv_workers.builds.dockerfile.syntax import summarize
from aenv_workers.builds.guests import Guests
from aenv_workers.builds.layer import StepLayer
from aenv_workers.builds.oci.manifests import DEFAULT_PATH
from aenv_workers.builds.sources import rooted
from aenv_workers.builds.steps import AddUser, Copy, MakeFolder, Run, Step, require_runnable
from aenv_workers.builds.workspace import Workspace
from aenv_workers.guest.accounts import ASSUMED_USER
from aenv_workers.store.formats import CommandDefaults, Image, Template

_MAX_DISK_BYTES = 1 << 40
_LOGIN_SHELL = (
    *("/bin/sh", "-c"),
    'if [ -x /bin/bash ]; then exec /bin/bash -l -c "$0"; else exec /bin/sh -l -c "$0"; fi',
)
# What E2B's own builds end with, as far as programs rely on it.
_FINISH = r"""
mkdir -p /code /usr/local/bin /home/user
chmod -R a+rwX /code /usr/local
for file in /etc/skel/.[!.]*; do
    [ ! -f "$file" ] || [ -e "/home/user/${file##*/}" ] || cp "$file" /home/user
done
if owner=$(id -u user):$(id -g user); then chown -hR "$owner" /home/user; fi
if [ -d /etc/sudoers.d ] && [ ! -e /etc/sudoers.d/user ]; then
    echo 'user ALL=(ALL:ALL) NOPASSWD: ALL' > /etc/sudoers.d/user
    chmod 440 /etc/sudoers.d/user
fi
"""
_LITERAL = re.compile(r"\\\$|\\|\$\$|\$(?![A-Za-z_{])")


async def follow(
    workspace: Workspace,
    request: RecipeRequest,
    base: Template,
    uploads: Mapping[str, Path],
    resources: Resources,
    at: Callable[[BuildPlace], None],
) -> Image:
    """`at` is told of each step as it begins."""
    recipe, image, afresh = request.recipe, base.image, request.recipe.afresh
    cwd = image.defaults.cwd if recipe.inherits else ""
    scope = RecipeScope(image.defaults.changed(LOGIN, ASSUMED_USER).model_copy(update={"cwd": cwd}))
    async with aclosing(Guests(workspace, resources)) as guests:
        if base.source not in (BASE_TEMPLATE, RECIPE):  # which have the account
            layer = StepLayer(workspace, guests, image, f"FROM {recipe.base}", afresh)
            image = await layer.apply(AddUser(ASSUMED_USER), {})
        for number, written in enumerate(recipe.steps, 1):
            at(number)
            summary, afresh = _summary(written), afresh or written.afresh
            workspace.say(f"[{number}/{len(recipe.steps)}] {summary}")
            where = f"step {number}, {summary}"
            try:
                step = scope.apply(written)
            except InvalidRequest as error:
                raise BuildFailed(f"{where}: {error}") from None
            if not step:
                continue
            try:
                image = await StepLayer(workspace, guests, image, where, afresh).apply(
                    step, uploads
                )
            except BuildFailed as error:
                if not (isinstance(step, Run) and isinstance(error.__cause__, UnknownUser)):
                    raise
                raise BuildFailed(  # in the words that E2B's callers match
                    f"{where}: failed to run command '{summary.removeprefix('RUN ')}': "
                    f"command failed: unauthenticated: invalid username: '{step.user}'"
                ) from None
        if base.source != RECIPE or image != base.image:
            image = await finish(workspace, guests, image)
    # How full the filesystem is is not known here, so the room that was asked for lies beyond it.
    roomy = min(image.filesystem.size + (request.build.free_disk_mb << 20), _MAX_DISK_BYTES)
    disk_bytes = max(image.disk_bytes, roomy)
    return image.model_copy(update={"defaults": scope.defaults, "disk_bytes": disk_bytes})


async def finish(workspace: Workspace, guests: Guests, image: Image) -> Image:
    """An image without a shell and its tools stays as it is."""
    workspace.say(where := f"opening /code, /usr/local and its home to {ASSUMED_USER}")
    step = Run(("/bin/sh", "-ec", _FINISH), (("PATH", DEFAULT_PATH),), "root", "/")
    try:
        return await StepLayer(workspace, guests, image, where, afresh=False).apply(step, {})
    except BuildFailed as error:
        if "exit code 127" not in str(error):
            raise
        workspace.say("  skipped, as the image lacks the programs for it")
        return image


class RecipeScope:
    """What each step means, given the variables, user and folder that those before it left."""

    def __init__(self, defaults: CommandDefaults) -> None:
        self.defaults = defaults
        self._expander = Expander("\\")

    def apply(self, step: RecipeStep) -> Step | None:
        match step:
            case RunStep():
                return self._run(step)
            case CopyStep():
                return self._copy(step)
            case WorkdirStep():
                self._set(cwd=(cwd := self._absolute(self._expand(step.path))))
                return None if cwd == "/" else MakeFolder(cwd, self.defaults.user)
            case EnvStep():
                values = {name: self._expand(value) for name, value in step.variables.items()}
                self._set(env=self.defaults.env | values)
                require_runnable(["true"], self.defaults.env)
                return None
            case UserStep():
                self._set(user=step.user)
                name = step.user.partition(":")[0]
                return None if name in ("root", ASSUMED_USER) or name.isdecimal() else AddUser(name)

    def _run(self, step: RunStep) -> Run:
        env = {"PATH": DEFAULT_PATH} | self.defaults.env
        # A login shell's profile starts the PATH afresh.
        script = f"PATH={shlex.quote(env['PATH'])}:$PATH; {step.script}"
        user, variables = step.user or self.defaults.user, tuple(sorted(env.items()))
        return Run((*_LOGIN_SHELL, script), variables, user, self.defaults.cwd)

    def _copy(self, step: CopyStep) -> Copy:
        destination = self._expand(step.destination)
        return Copy(
            patterns=(step.source,),
            heredocs=(),
            destination=self._absolute(destination),
            into_folder=posixpath.basename(destination) in ("", ".", ".."),
            owner=step.owner or self.defaults.user,
            mode=step.mode or "",
            unpacks=False,
            origin=step.upload,
        )

    def _expand(self, text: str) -> str:
        r"""Only `$NAME`, `${...}` and `\$` are special."""

        def escape(found: re.Match[str]) -> str:
            return found[0] if found[0] == r"\$" else "".join(f"\\{c}" for c in found[0])

        variables = {"PATH": DEFAULT_PATH, "HOME": self._home()} | self.defaults.env
        return self._expander.heredoc(_LITERAL.sub(escape, text), variables)

    def _absolute(self, path: str) -> str:
        return rooted(posixpath.join(self.defaults.cwd or self._home(), path))

    def _home(self) -> str:
        """By convention, since a cached step has no guest to ask."""
        name = self.defaults.user.partition(":")[0]
        return "/root" if name in ("root", "0") else f"/home/{name}"

    def _set(self, **changes: object) -> None:
        self.defaults = self.defaults.model_copy(update=changes)


def _summary(step: RecipeStep) -> str:
    match step:
        case RunStep():
            words = step.script.split()
        case CopyStep():
            words = [step.source, step.destination]
        case EnvStep():
            words = list(step.variables)  # a value may be a secret
        case WorkdirStep():
            words = [step.path]
        case UserStep():
            words = [step.user]
    return summarize(step.kind, words)
