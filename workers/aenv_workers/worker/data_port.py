"""The node's data port: streams, terminals, files and ports, for clients with the node's key.

Every worker accepts connections on it, and passes each call on to the one whose sandbox it is.
"""

import hmac
from collections.abc import Awaitable, Callable
from typing import TypeVar

from aenv_broker.errors import NodeUnavailable, NotFound, TunnelUnavailable
from aenv_broker.reports import SandboxUsage
from aenv_broker.rpc import Method, R, Service, WithData
from aenv_broker.schema import Request
from aenv_tasks import data_port as calls
from aenv_tasks.catalog import SandboxRequest, subject_of
from aenv_tasks.tunnels.calls import ANSWER, REPORT_FAULT, TunnelFault
from aenv_workers.guest.files import GuestFiles, GuestWatches
from aenv_workers.guest.metrics import measure_guest
from aenv_workers.guest.ports import GuestPorts
from aenv_workers.machine.sharing import SharingMeter
from aenv_workers.sandboxes.registry import Registry
from aenv_workers.sandboxes.sandbox import Sandbox
from aenv_workers.sandboxes.usage import measure_sandboxes
from aenv_workers.templates.service import TemplateService
from aenv_workers.worker.peers import Peers

A = TypeVar("A", bound=Request)
Q = TypeVar("Q", bound=SandboxRequest)
F = TypeVar("F", bound=calls.FileRequest | calls.ListFolders)

# The owner, which knows more, reports a deadline.
_PASSING_ON_SECONDS = 2 * calls.CALL_SECONDS + calls.MAX_WAITING_SECONDS

# Watching a sandbox, or tidying up after a call, is no reason to resume it.
_DO_NOT_RESUME = (
    *(calls.READ_USAGE, calls.READ_CONSOLE, calls.READ_OUTPUT, calls.CHECK_NETWORK),
    *(calls.RECEIVE, calls.DISCONNECT, calls.DISCARD_DRAFT, ANSWER, REPORT_FAULT),
    *(calls.READ_METRICS, calls.READ_CHANGES, calls.STOP_WATCH),
)


def data_port_service(
    registry: Registry,
    templates: TemplateService,
    sharing: SharingMeter,
    peers: Peers,
    key: str,
    for_peers: Service,
) -> Service:
    """It adds the same calls to `for_peers`."""
    service = Service(greeting=calls.GREET)

    def route(method: Method[A, R], handler: Callable[[A], Awaitable[R | None]]) -> None:
        async def handle(request: A) -> R | None:
            if registry.share.has(subject := subject_of(request)):
                return await handler(request)
            return await peers.owner_of(subject).call(method, request, _PASSING_ON_SECONDS)

        service.on(method, handle)
        for_peers.on(method, handler)

    async def greet(request: calls.Greeting) -> None:
        if not hmac.compare_digest(request.key.encode(), key.encode()):
            raise NodeUnavailable("the node refused the key to its data port")

    def on(method: Method[Q, R], handler: Callable[[Sandbox, Q], Awaitable[R | None]]) -> None:
        async def handle(request: Q) -> R:
            find = registry.get_to_watch if method in _DO_NOT_RESUME else registry.get_awake
            sandbox = await find(request.sandbox)
            generation = sandbox.guest.generation
            if isinstance(request, calls.GuestRequest):
                sandbox.guest.require_generation(request.generation)
            try:
                async with sandbox.guest.deadline(calls.CALL_SECONDS, f"answer {method.name}"):
                    reply = await handler(sandbox, request) or method.reply()
            except NotFound:
                if isinstance(request, calls.ProcessRequest):
                    sandbox.guest.require_not_lost(request.process)
                raise
            if isinstance(reply, calls.GuestReply):
                return reply.model_copy(update={"generation": generation})
            return reply

        route(method, handle)

    def on_files(
        method: Method[F, R], call: Callable[[GuestFiles, F], Awaitable[R | None]]
    ) -> None:
        on(method, lambda box, request: call(box.guest.files(request.service), request))

    async def read_usage(sandbox: Sandbox, _: SandboxRequest) -> SandboxUsage:
        return (await measure_sandboxes([sandbox], sharing))[0]

    service.on(calls.GREET, greet)
    route(calls.WRITE_UPLOAD, templates.uploads.write)
    route(calls.GIVE_LOGIN, templates.logins.keep)
    route(calls.READ_LOG, templates.logs.read)
    on(calls.READ_USAGE, read_usage)
    on(calls.CHECK_NETWORK, lambda box, _: box.check_network())
    on(calls.READ_CONSOLE, _read_console)
    on(calls.READ_OUTPUT, _read_output)
    on(calls.WRITE_INPUT, _write_input)
    on(calls.SIGNAL, lambda box, request: box.guest.commands().signal(request))
    on(calls.RESIZE, lambda box, request: box.guest.commands().resize(request))
    on(calls.LIST_PROCESSES, lambda box, request: box.guest.commands().running(request))
    on(calls.READ_METRICS, lambda box, _: measure_guest(box.guest.commands().link))
    on(calls.CONNECT, _connect)
    on(calls.RECEIVE, lambda box, request: _ports(box).receive(request))
    on(calls.SEND, lambda box, request: _ports(box).send(request))
    on(calls.DISCONNECT, lambda box, request: _ports(box).disconnect(request))
    on(ANSWER, lambda box, request: box.tunnels.answer(request))
    on(REPORT_FAULT, _note_tunnel_fault)
    on_files(calls.STAT, GuestFiles.stat)
    on_files(calls.LIST_FOLDER, GuestFiles.list_folder)
    on(calls.READ_FILE, _read_file)
    on_files(calls.WRITE_FILE, GuestFiles.write)
    on_files(calls.DISCARD_DRAFT, GuestFiles.discard_draft)
    on_files(calls.MAKE_FOLDERS, GuestFiles.make_folders)
    on_files(calls.MAKE_SYMLINK, GuestFiles.make_symlink)
    on_files(calls.CHANGE_MODE, GuestFiles.change_mode)
    on_files(calls.CHANGE_OWNER, GuestFiles.change_owner)
    on_files(calls.WRITE_IN_PLACE, GuestFiles.write_in_place)
    on_files(calls.DESCRIBE, GuestFiles.describe)
    on_files(calls.LIST_FOLDERS, GuestFiles.list_folders)
    on_files(calls.MOVE, GuestFiles.move)
    on_files(calls.REMOVE, GuestFiles.remove_tree)
    on_files(calls.SET_ATTRIBUTES, GuestFiles.set_attributes)
    on(calls.START_WATCH, _start_watch)
    on(calls.READ_CHANGES, lambda box, request: _watches(box).read(request))
    on(calls.STOP_WATCH, lambda box, request: _watches(box).stop(request))
    return service


def _ports(sandbox: Sandbox) -> GuestPorts:
    return GuestPorts(sandbox.guest.commands().link)


async def _connect(sandbox: Sandbox, request: calls.Connect) -> None:
    service, port = request.service, request.port
    if (composition := sandbox.guest.composition) and not service:
        service, port = composition.project.behind(port)
    link = sandbox.guest.commands(service).link
    await GuestPorts(link).connect(request.model_copy(update={"port": port}))


def _watches(sandbox: Sandbox, service: str | None = None) -> GuestWatches:
    return GuestWatches(sandbox.guest.commands(service).link)


async def _start_watch(sandbox: Sandbox, request: calls.StartWatch) -> None:
    user = sandbox.guest.files(request.service).user_of(request.user)
    await _watches(sandbox, request.service).start(request, user)


async def _note_tunnel_fault(sandbox: Sandbox, request: TunnelFault) -> None:
    await sandbox.tunnels.note_fault(TunnelUnavailable(request.message))


async def _read_console(sandbox: Sandbox, _: SandboxRequest) -> WithData:
    return WithData(data=await sandbox.machine.process.console() if sandbox.machine else b"")


async def _read_output(sandbox: Sandbox, request: calls.ReadOutput) -> calls.Output:
    offsets = request.stdout_offset, request.stderr_offset
    return await sandbox.guest.commands().read(request.process, *offsets, request.until)


async def _write_input(sandbox: Sandbox, request: calls.WriteInput) -> calls.Written:
    commands = sandbox.guest.commands()
    if request.close:
        await commands.close_input(request.process)
        return calls.Written(size=0)
    return calls.Written(size=await commands.write(request.process, request.data))


async def _read_file(sandbox: Sandbox, request: calls.ReadFile) -> calls.FilePiece:
    return calls.FilePiece(data=await sandbox.guest.files(request.service).read(request))
