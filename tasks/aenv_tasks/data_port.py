"""The calls of a node's data port, which carries what is too bulky for Redis."""

from typing import Annotated, Literal

from pydantic import AfterValidator, Field, NonNegativeInt

from aenv_broker.models import ExecResult
from aenv_broker.reports import NodeLoad, SandboxUsage
from aenv_broker.rpc import Done, Method, NoArguments, WithData
from aenv_broker.schema import Id, Model, Request, Seconds
from aenv_tasks.catalog import SandboxRequest, TerminalSize
from aenv_tasks.fields import ServiceName, User
from aenv_tasks.recipes import Login

CHUNK_BYTES = 256 << 10
"""The most data that a call carries for one file or stream."""
FOLDERS_AT_ONCE = 256
MAX_WAITING_SECONDS = 3600
"""For which a node may keep a sandbox waiting at a time. That does not count against a call."""
CALL_SECONDS = 300
"""The longest that a call takes, as it may have to wait out a pause."""
PRIVILEGED = "+"
"""Before a user, or alone for the default one: files are handled with root's rights, but from that
user's home, and those that are written become that user's."""
LATENCY_BUCKETS = (0.002, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 15, 60, 300)
"""In seconds, for the histograms of both nodes and gateways."""


def _check_path(path: bytes) -> bytes:
    if not 0 < len(path) < 4096 or b"\0" in path:
        raise ValueError("a path must have 1 to 4095 bytes and no NUL")
    return path


# Bytes, because Linux does not require file names to be text.
GuestPath = Annotated[bytes, AfterValidator(_check_path)]
Offset = Annotated[int, Field(ge=0, lt=1 << 63)]
Cursor = Annotated[int, Field(ge=0, lt=1 << 64)]
OwnerId = Annotated[int, Field(ge=0, lt=1 << 32)]
AttributeName = Annotated[str, Field(pattern=r"^user\.[^\x00]+$", max_length=255)]
AttributeValue = Annotated[bytes, Field(max_length=4096)]

ChangeKind = Literal[
    "created", "written", "attributes", "removed", "moved_from", "moved_to", "overflow"
]
"""After `overflow`, some changes were missed."""

Until = Literal["output", "exit", "exit, draining"]
"""What a read waits for, for a few seconds at most.

Waiting for output frees what lies before the offsets. Draining drops unread output from then on,
rather than let it block the process.
"""


class Greeting(Request):
    version: Literal[1] = 1
    key: str


class GuestRequest(SandboxRequest):
    generation: int | None = None
    """That of the replies which it relies on. In any other it is refused with `SandboxReset`."""


class GuestReply(Model):
    generation: int | None = None
    """It changes with each rollback and reboot, which make every position in the guest wrong."""


class ProcessRequest(GuestRequest):
    process: Id


class ReadOutput(ProcessRequest):
    stdout_offset: Offset = 0
    stderr_offset: Offset = 0
    until: Until = "output"


class Span(Model):
    """The part of a stream that a reply holds."""

    start: NonNegativeInt
    """Beyond the offset asked for, if older output was dropped."""
    size: NonNegativeInt
    exhausted: bool
    """Nothing more is buffered."""
    complete: bool
    """Nothing more will be buffered."""
    total: NonNegativeInt
    """All that the command has written, kept or not."""


class Output(GuestReply, WithData):
    """`data` is stdout's span followed by stderr's."""

    stdout: Span
    stderr: Span
    exit: ExecResult | None
    """Without output, once the command has ended. A stream is truncated if its end was cut off."""


class WriteInput(ProcessRequest, WithData):
    close: bool = False


class Written(GuestReply):
    size: int
    """May be less than was sent, if the process or server is not reading."""


class Signal(ProcessRequest):
    number: Annotated[int, Field(ge=1, le=64)]


class Resize(ProcessRequest):
    size: TerminalSize


class ConnectionRequest(GuestRequest):
    connection: Id
    """Chosen by the client, so that every call about it can be repeated."""


class Connect(ConnectionRequest):
    port: Annotated[int, Field(ge=1, le=65535)]
    service: ServiceName | None = None
    lease_seconds: Seconds
    """The guest resets a connection after running this long without a call about it."""


class Receive(ConnectionRequest):
    """Frees what lies before the offset, and waits a few seconds at most for more."""

    offset: Offset


class Received(GuestReply, WithData):
    ended: bool
    """Nothing will follow."""


class Send(ConnectionRequest, WithData):
    """What the guest already has of it is passed over, and counts as written."""

    offset: Offset
    last: bool = False


class Disconnect(ConnectionRequest):
    reset: bool = False


class FileRequest(GuestRequest):
    path: GuestPath
    user: User | None = None
    service: ServiceName | None = None


class Entry(GuestReply):
    name: bytes = b""
    mode: int
    size: int
    target: bytes = b""


class ListFolder(FileRequest):
    cursor: Cursor = 0


class Listing(GuestReply):
    """A page of a folder. The last page is empty."""

    entries: list[Entry]
    cursor: int


class ReadFile(FileRequest):
    offset: Offset


class FilePiece(GuestReply, WithData):
    pass


class WriteFile(FileRequest, WithData):
    """Chunks gather in a draft, which replaces `path` only when the last has arrived."""

    draft: Id
    offset: Offset
    final_mode: Annotated[int, Field(ge=0, le=0o7777)] | None = None
    """Marks the last chunk."""


class WriteInPlace(FileRequest, WithData):
    """Offset 0 creates or empties the file."""

    offset: Offset


class DiscardDraft(FileRequest):
    draft: Id


class MakeSymlink(FileRequest):
    target: GuestPath


class ChangeMode(FileRequest):
    mode: Annotated[int, Field(ge=0, le=0o7777)]


class ChangeOwner(FileRequest):
    uid: OwnerId
    gid: OwnerId


class Move(FileRequest):
    target: GuestPath


class SetAttributes(FileRequest):
    attributes: Annotated[dict[AttributeName, AttributeValue | None], Field(max_length=256)]
    """None removes one."""


class Inode(Model):
    name: bytes
    mode: int
    size: int
    uid: int
    gid: int
    modified_ns: int
    changed_ns: int
    number: int
    device: int
    target: bytes
    resolved: bytes
    """Where a link leads in the end. This and what follows are empty unless details were asked."""
    resolved_mode: int
    owner: bytes
    group: bytes
    attributes: list[tuple[bytes, bytes]]


class Description(GuestReply):
    home: bytes
    """Where relative paths start."""
    inode: Inode


class ListFolders(GuestRequest):
    paths: Annotated[list[GuestPath], Field(min_length=1, max_length=FOLDERS_AT_ONCE)]
    user: User | None = None
    service: ServiceName | None = None
    cursor: Cursor = 0
    """Within the first."""
    detailed: bool = False


class FoldersPage(GuestReply):
    """An error is always the first folder's. That of a later one only ends the page."""

    home: bytes
    entries: list[tuple[int, Inode]]
    """Each with the index of its folder."""
    finished: int
    """How many folders are wholly listed."""
    cursor: int
    """Within the next."""


class WatchRequest(GuestRequest):
    watch: Id
    """Chosen by the client, so that every call about it can be repeated."""


class StartWatch(WatchRequest, FileRequest):
    recursive: bool
    lease_seconds: Seconds
    """The guest ends a watch after running this long without a call about it."""


class ReadChanges(WatchRequest):
    """Frees what lies before the offset, and returns all that has not been freed."""

    offset: Offset
    wait: bool
    """For a few seconds at most."""


class Changes(GuestReply):
    root: bytes
    changes: list[tuple[ChangeKind, bytes]]
    """Each with its path from the root."""
    end: Offset


class ListProcesses(GuestRequest):
    before: Cursor = (1 << 64) - 1
    pid: Annotated[int, Field(ge=1, lt=1 << 32)] | None = None


class Launch(Model):
    """How a process was asked for. The guest keeps it while that runs."""

    format: Literal[1] = 1
    command: str | list[str] = ""
    env: dict[str, str] = Field(default_factory=dict)
    cwd: str | None = None
    user: str | None = None
    tag: str | None = None


class RunningProcess(Model):
    serial: Cursor
    id: Id
    pid: int
    terminal: bool
    read_offsets: tuple[Offset, Offset]
    """How much of stdout and stderr a reader has had."""
    launch: Launch


class Processes(GuestReply):
    """A page, newest first. The last page is empty."""

    processes: list[RunningProcess]


class GuestMetrics(Model):
    """A sandbox's resources as its own kernel sees them."""

    vcpu: int
    cpu_percent: float
    """Of all its processors together, over a fifth of a second."""
    memory_bytes: int
    memory_used_bytes: int
    """Without the caches that it could drop."""
    memory_cached_bytes: int
    disk_bytes: int
    disk_used_bytes: int


class WriteUpload(Request, WithData):
    """A piece of a file that a pull or a build will need. The pieces arrive in order."""

    upload_id: Id
    offset: Offset


class GiveLogin(Request):
    """For a build that is about to be queued. In its task, it would rest in Redis's files."""

    login_id: Id
    login: Login


class ReadLog(Request):
    upload_id: Id
    offset: Offset


class LogPiece(WithData):
    start: NonNegativeInt
    """Beyond the offset asked for, if older output was dropped."""


GREET = Method("greet", Greeting, Done)
READ_CONSOLE = Method("read_console", SandboxRequest, WithData)

READ_OUTPUT = Method("read_output", ReadOutput, Output)
WRITE_INPUT = Method("write_input", WriteInput, Written)
SIGNAL = Method("signal", Signal, GuestReply)
RESIZE = Method("resize", Resize, GuestReply)
LIST_PROCESSES = Method("list_processes", ListProcesses, Processes)

CONNECT = Method("connect", Connect, GuestReply)
RECEIVE = Method("receive", Receive, Received)
SEND = Method("send", Send, Written)
DISCONNECT = Method("disconnect", Disconnect, GuestReply)

STAT = Method("stat", FileRequest, Entry)
LIST_FOLDER = Method("list_folder", ListFolder, Listing)
READ_FILE = Method("read_file", ReadFile, FilePiece)
WRITE_FILE = Method("write_file", WriteFile, GuestReply)
DISCARD_DRAFT = Method("discard_draft", DiscardDraft, GuestReply)
MAKE_FOLDERS = Method("make_folders", FileRequest, GuestReply)
MAKE_SYMLINK = Method("make_symlink", MakeSymlink, GuestReply)
CHANGE_MODE = Method("change_mode", ChangeMode, GuestReply)
CHANGE_OWNER = Method("change_owner", ChangeOwner, GuestReply)
WRITE_IN_PLACE = Method("write_in_place", WriteInPlace, GuestReply)
DESCRIBE = Method("describe", FileRequest, Description)
LIST_FOLDERS = Method("list_folders", ListFolders, FoldersPage)
MOVE = Method("move", Move, GuestReply)
REMOVE = Method("remove", FileRequest, GuestReply)
SET_ATTRIBUTES = Method("set_attributes", SetAttributes, GuestReply)

START_WATCH = Method("start_watch", StartWatch, GuestReply)
READ_CHANGES = Method("read_changes", ReadChanges, Changes)
STOP_WATCH = Method("stop_watch", WatchRequest, GuestReply)

WRITE_UPLOAD = Method("write_upload", WriteUpload, Done)
GIVE_LOGIN = Method("give_login", GiveLogin, Done)
READ_LOG = Method("read_log", ReadLog, LogPiece)

CHECK_NETWORK = Method("check_network", SandboxRequest, Done)
READ_USAGE = Method("read_usage", SandboxRequest, SandboxUsage)
READ_METRICS = Method("measure_guest", SandboxRequest, GuestMetrics)
READ_LOAD = Method("read_load", NoArguments, NodeLoad)
READ_NODE_METRICS = Method("read_metrics", NoArguments, WithData)
"""Replies in Prometheus's text format. Each series has the label `node`."""

LONG_POLLS = (READ_OUTPUT, WRITE_INPUT, RECEIVE, SEND, READ_CHANGES, READ_LOG)
"""These wait for something to happen, so any number may be under way while nothing does."""
