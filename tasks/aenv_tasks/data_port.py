"""The calls of a node's data port, which carries what is too bulky for Redis."""

from typing import Annotated, Literal

from pydantic import AfterValidator, Field, NonNegativeInt

from aenv_broker.models import ExecResult
from aenv_broker.rpc import Done, Method, WithData
from aenv_broker.schema import Id, Model, Request, Seconds
from aenv_broker.usage import NodeLoad, SandboxUsage
from aenv_tasks.requests import NoArguments, SandboxRequest, TerminalSize, User

CHUNK_BYTES = 256 << 10
"""The most data that a call carries for one file or stream."""
CALL_SECONDS = 300
"""The longest that a call takes, as it may have to wait out a pause."""


def _check_path(path: bytes) -> bytes:
    if not 0 < len(path) < 4096 or b"\0" in path:
        raise ValueError("a path must have 1 to 4095 bytes and no NUL")
    return path


# Bytes, because Linux does not require file names to be text.
GuestPath = Annotated[bytes, AfterValidator(_check_path)]
Offset = Annotated[int, Field(ge=0, lt=1 << 63)]

Until = Literal["output", "exit", "exit, draining"]
"""What a read waits for, for a few seconds at most.

Waiting for output frees what lies before the offsets. Draining drops unread output from then on,
rather than let it block the process.
"""


class Greeting(Request):
    version: Literal[1] = 1
    key: str


class ProcessRequest(SandboxRequest):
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


class Output(WithData):
    """`data` is stdout's span followed by stderr's."""

    stdout: Span
    stderr: Span
    exit: ExecResult | None
    """Without output, once the command has ended."""


class WriteInput(ProcessRequest, WithData):
    close: bool = False


class Written(Model):
    size: int
    """May be less than was sent, if the process or server is not reading."""


class Signal(ProcessRequest):
    number: Annotated[int, Field(ge=1, le=64)]


class Resize(ProcessRequest):
    size: TerminalSize


class ConnectionRequest(SandboxRequest):
    connection: Id
    """Chosen by the client, so that every call about it can be repeated."""


class Connect(ConnectionRequest):
    port: Annotated[int, Field(ge=1, le=65535)]
    lease_seconds: Seconds
    """The guest resets a connection after running this long without a call about it."""


class Receive(ConnectionRequest):
    """Frees what lies before the offset, and waits a few seconds at most for more."""

    offset: Offset


class Received(WithData):
    ended: bool
    """Nothing will follow."""


class Send(ConnectionRequest, WithData):
    """What the guest already has of it is passed over, and counts as written."""

    offset: Offset
    last: bool = False


class Disconnect(ConnectionRequest):
    reset: bool = False


class FileRequest(SandboxRequest):
    path: GuestPath
    user: User | None = None


class Entry(Model):
    name: bytes = b""
    mode: int
    size: int
    target: bytes = b""


class ListFolder(FileRequest):
    cursor: Annotated[int, Field(ge=0, lt=1 << 64)] = 0


class Listing(Model):
    """A page of a folder. The last page is empty."""

    entries: list[Entry]
    cursor: int


class ReadFile(FileRequest):
    offset: Offset


class WriteFile(FileRequest, WithData):
    """Chunks gather in a draft, which replaces `path` only when the last has arrived."""

    draft: Id
    offset: Offset
    final_mode: Annotated[int, Field(ge=0, le=0o7777)] | None = None
    """Marks the last chunk."""


class DiscardDraft(FileRequest):
    draft: Id


class MakeSymlink(FileRequest):
    target: GuestPath


class ChangeMode(FileRequest):
    mode: Annotated[int, Field(ge=0, le=0o7777)]


class WriteParcel(Request, WithData):
    """A parcel is a file that a pull or a build will need. Its pieces arrive in order."""

    parcel: Id
    offset: Offset


class ReadLog(Request):
    parcel: Id
    offset: Offset


class LogPiece(WithData):
    start: NonNegativeInt
    """Beyond the offset asked for, if older output was dropped."""


GREET = Method("greet", Greeting, Done)
READ_CONSOLE = Method("read_console", SandboxRequest, WithData)

READ_OUTPUT = Method("read_output", ReadOutput, Output)
WRITE_INPUT = Method("write_input", WriteInput, Written)
SIGNAL = Method("signal", Signal, Done)
RESIZE = Method("resize", Resize, Done)

CONNECT = Method("connect", Connect, Done)
RECEIVE = Method("receive", Receive, Received)
SEND = Method("send", Send, Written)
DISCONNECT = Method("disconnect", Disconnect, Done)

STAT = Method("stat", FileRequest, Entry)
LIST_FOLDER = Method("list_folder", ListFolder, Listing)
READ_FILE = Method("read_file", ReadFile, WithData)
WRITE_FILE = Method("write_file", WriteFile, Done)
DISCARD_DRAFT = Method("discard_draft", DiscardDraft, Done)
MAKE_FOLDERS = Method("make_folders", FileRequest, Done)
MAKE_SYMLINK = Method("make_symlink", MakeSymlink, Done)
CHANGE_MODE = Method("change_mode", ChangeMode, Done)

WRITE_PARCEL = Method("write_parcel", WriteParcel, Done)
READ_LOG = Method("read_log", ReadLog, LogPiece)

READ_USAGE = Method("read_usage", SandboxRequest, SandboxUsage)
READ_LOAD = Method("read_load", NoArguments, NodeLoad)
