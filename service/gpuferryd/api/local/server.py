"""Accept connections on the local socket."""

import asyncio
import logging
import socket
from pathlib import Path

from gpuferryd.api.dispatch import Dispatch
from gpuferryd.api.local.session import Session, SessionCalls
from gpuferryd.core.clients.tenant import Tenant

log = logging.getLogger(__name__)


class LocalServer:
    """Owns one tenant's listening socket and its sessions, until `close`."""

    def __init__(self, dispatch: Dispatch, calls: SessionCalls, path: Path, tenant: Tenant) -> None:
        self._dispatch, self._tenant, self._loop = dispatch, tenant, asyncio.get_running_loop()
        self._calls = calls
        self._sessions: set[Session] = set()
        self._listener = socket.socket(socket.AF_UNIX)
        self._listener.setblocking(False)
        self._listener.bind(str(path))

    def start(self) -> None:
        self._listener.listen(1024)
        self._loop.add_reader(self._listener.fileno(), self._accept)

    def _accept(self) -> None:
        try:
            sock, _ = self._listener.accept()
        except BlockingIOError:
            return
        except OSError as error:
            # Out of descriptors, the listener would stay readable and we would spin.
            log.warning("cannot accept a client: %s", error)
            self._loop.remove_reader(self._listener.fileno())
            self._loop.call_later(0.5, self.start)
            return
        # A client has two at most. The rest is room for those that are being refused or leaving.
        if len(self._sessions) >= 3 * self._dispatch.node.settings.max_clients:
            sock.close()
        else:
            sessions = self._sessions
            sessions.add(Session(sock, self._dispatch, self._calls, self._tenant, sessions.discard))

    async def flushed(self) -> None:
        """Until the kernel has taken all that the clients have been told."""
        while any(session.connection.has_unsent() for session in self._sessions):
            await asyncio.sleep(0.005)

    def close(self) -> None:
        self._loop.remove_reader(self._listener.fileno())
        self._listener.close()
        for session in list(self._sessions):
            session.connection.close()
