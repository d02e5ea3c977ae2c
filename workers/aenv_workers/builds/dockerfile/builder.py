"""Carrying out a Dockerfile."""

from contextlib import aclosing
from pathlib import Path

from aenv_broker.models import Resources
from aenv_tasks.catalog import BuildRequest
from aenv_workers.builds.archives import Context
from aenv_workers.builds.dockerfile.plan import Resolve, Stage, make_plan
from aenv_workers.builds.guests import Guests
from aenv_workers.builds.layer import Origin, StepLayer
from aenv_workers.builds.workspace import Workspace
from aenv_workers.store.formats import Image


async def build(
    workspace: Workspace,
    request: BuildRequest,
    context: Path,
    resources: Resources,
    resolve: Resolve,
) -> Image:
    """`context` is an uncompressed tar. `resolve` finds what a FROM or `--from` names."""
    async with Context.open(context) as files, aclosing(Guests(workspace, resources)) as guests:
        plan = await make_plan(request, files, resolve)
        if plan.unused_args:
            workspace.say(f"warning: no ARG takes {', '.join(plan.unused_args)}")
        built: dict[Stage, Image] = {}

        def image_of(origin: Stage | Image) -> Image:
            return built[origin] if isinstance(origin, Stage) else origin

        for stage in plan.stages:
            label = f"{stage.name} " if len(plan.stages) > 1 else ""
            total = len(stage.actions) + 1
            workspace.say(f"[{label}1/{total}] {stage.start.summary}")
            image = Image(
                filesystem=image_of(stage.base).filesystem,
                defaults=stage.scope.defaults,
                disk_bytes=stage.disk_bytes,
                program=stage.scope.program if stage.scope.knows_entrypoint else None,
            )
            origins: dict[str, Origin] = {name: image_of(o) for name, o in stage.origins.items()}
            origins[""] = files
            for number, action in enumerate(stage.actions, 2):
                workspace.say(f"[{label}{number}/{total}] {action.instruction.summary}")
                if action.note:
                    workspace.say(f"  {action.note}")
                if not (step := action.step):
                    continue
                where = f"Dockerfile line {action.instruction.line}: {action.instruction.summary}"
                layer = StepLayer(workspace, guests, image, where, not request.cache)
                image = await layer.apply(step, origins)
            built[stage] = image
        return built[plan.stages[-1]]
