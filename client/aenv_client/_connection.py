"""A TCP connection to a port inside a sandbox."""

from typing import Self

from aenv_broker.errors import InvalidRequest
from aenv_client._operation import Operation
from aenv_client._port_stream import PortStream
from aenv_client._session import Session
from aenv_tasks.data_port import CHUNK_BYTES


class Connection:
    """It outlives snapshots, forks, pauses and its node's worker, but not this client.

    As a context manager it is closed on the way out, and reset if an exception is the reason.
    """

    def __init__(self, session: Session, stream: PortStream) -> None:
        self._session = session
        self._stream = stream

    def __enter__(self) -> Self:
        return self

    def __exit__(self, failure: object, *_: object) -> None:
        self.close(reset=failure is not None).get()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, failure: object, *_: object) -> None:
        await self.close(reset=failure is not None)

    def read(self, max_bytes: int = CHUNK_BYTES) -> Operation[bytes]:
        """The next bytes as soon as there are any, or `b""` once the server has sent its last."""
        if max_bytes < 1:
            raise InvalidRequest(f"max_bytes must be at least 1, not {max_bytes}")
        return self._session.wait(self._stream.read(max_bytes))

    def write(self, data: bytes | str) -> Operation[None]:
        """It ends when the guest has taken it all. Writes arrive in the order of the calls."""
        raw = data.encode() if isinstance(data, str) else bytes(data)
        return self._session.run(self._stream.write(raw))

    def close_write(self) -> Operation[None]:
        """The server reads to the end of what was written, and can still answer."""
        return self._session.run(self._stream.close_write())

    def close(self, *, reset: bool = False) -> Operation[None]:
        """Writes under way get a few seconds to finish. `reset` aborts the connection at once."""
        return self._session.run(self._stream.close(reset=reset))
