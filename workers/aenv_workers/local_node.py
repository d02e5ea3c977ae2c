"""The Node protocol, as this host provides it."""

from aenv_broker.models import TemplateInfo
from aenv_broker.rpc import Done
from aenv_broker.store_reports import Collection, NodeUsage, StoreUsage, Verification
from aenv_tasks import template_requests as templates
from aenv_tasks.node import Call
from aenv_tasks.recipes import RecipeRequest
from aenv_tasks.requests import CollectRequest, NoArguments
from aenv_workers.sandboxes.host import Host
from aenv_workers.sandboxes.operations import SandboxOperations
from aenv_workers.sandboxes.registry import Registry
from aenv_workers.sandboxes.snapshots import Snapshots
from aenv_workers.templates.boots import Boots
from aenv_workers.templates.library import Library
from aenv_workers.upkeep.upkeep import Upkeep


class LocalNode(SandboxOperations):
    def __init__(
        self,
        host: Host,
        registry: Registry,
        snapshots: Snapshots,
        library: Library,
        boots: Boots,
        upkeep: Upkeep,
    ) -> None:
        super().__init__(host, registry, snapshots, library, boots)
        self._upkeep = upkeep

    async def pull(self, request: templates.PullRequest, call: Call) -> TemplateInfo:
        return await self._library.pull(request, call.report)

    async def build(self, request: templates.BuildRequest, call: Call) -> TemplateInfo:
        return await self._library.build(request, call.report)

    async def follow_recipe(self, request: RecipeRequest, call: Call) -> TemplateInfo:
        return await self._library.follow_recipe(request, call.report)

    async def find_template(self, request: templates.TemplateRequest, call: Call) -> TemplateInfo:
        return await self._library.shelf.describe(request.template)

    async def list_templates(self, request: NoArguments, call: Call) -> templates.TemplateList:
        return templates.TemplateList(templates=await self._library.shelf.all())

    async def tag_template(self, request: templates.TagRequest, call: Call) -> TemplateInfo:
        return await self._library.shelf.tag(request.template, request.name)

    async def delete_template(self, request: templates.TemplateRequest, call: Call) -> Done:
        await self._library.shelf.delete(request.template)
        return Done()

    async def node_usage(self, request: NoArguments, call: Call) -> NodeUsage:
        return await self._upkeep.node_usage()

    async def store_usage(self, request: NoArguments, call: Call) -> StoreUsage:
        return await self._upkeep.store_usage()

    async def verify_store(self, request: NoArguments, call: Call) -> Verification:
        return await self._upkeep.verify(call.report)

    async def collect_garbage(self, request: CollectRequest, call: Call) -> Collection:
        return await self._upkeep.collect(call.report, caches=request.caches)
