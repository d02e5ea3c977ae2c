"""The registry logins that clients send for builds. They are kept in memory alone."""

import asyncio

from aenv_broker.errors import NoCapacity, NodeUnavailable
from aenv_broker.records.builds import LEASE_SECONDS
from aenv_tasks.data_port import GiveLogin
from aenv_tasks.recipes import Login

_KEPT_SECONDS = 2 * LEASE_SECONDS  # by when a build that has not begun has failed
_MOST_WAITING = 1024


class ClientLogins:
    def __init__(self) -> None:
        self._waiting: dict[str, Login] = {}

    async def keep(self, request: GiveLogin) -> None:
        if len(self._waiting) >= _MOST_WAITING:
            raise NoCapacity(f"the node holds {_MOST_WAITING} logins for builds yet to begin")
        self._waiting[request.login_id] = request.login
        loop = asyncio.get_running_loop()
        loop.call_later(_KEPT_SECONDS, self._waiting.pop, request.login_id, None)

    def take(self, login_id: str) -> Login:
        if not (login := self._waiting.pop(login_id, None)):
            raise NodeUnavailable("the node no longer has the build's login: start another build")
        return login
