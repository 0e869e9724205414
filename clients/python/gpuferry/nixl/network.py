"""Offer NIXL's back ends for networks, as one client of this node's daemon."""

import atexit
import logging
import queue
import threading
import time
from collections.abc import Callable
from contextlib import suppress

import gpuferry
from gpuferry.nixl import errors, metadata
from gpuferry.nixl.directory import Directory
from gpuferry.nixl.notifications import Inbox, Outbox
from gpuferry.nixl.owner_served import OwnerServedWarning
from gpuferry.nixl.peers import Peer, Peers
from gpuferry.nixl.registry import Registry
from gpuferry.nixl.requests import Request

log = logging.getLogger(__name__)

_LAST_NOTES_SECONDS = 5
# The progress thread's pauses begin at the first when it has found work, and double up to the last.
_SHORTEST_PAUSE, _LONGEST_PAUSE = 0.004, 0.5


class Network:
    """Owns an agent's client, with its regions and transfers, and a progress thread, until `close`.

    The thread does what NIXL's does for a caller that never polls: it takes in notifications, and
    sees to transfers and notifications whose first attempt has failed. It looks now and then rather
    than waiting on the client, since a thread that waits there slows every transfer.
    """

    def __init__(self, name: str) -> None:
        self.name, self._work = name, queue.SimpleQueue[Callable[[], None] | None]()
        #: Has the progress thread do some work. It is safe in a finalizer.
        self.put_off = self._work.put
        #: The requests that have been posted, and are not yet known to have ended.
        self.running: set[Request] = set()
        self.kinds_registered: set[int] = set()
        #: When to stop waiting for the last notifications, or 0 if that wait has not begun.
        self._deadline = 0.0
        with errors.translated():
            self.client = client = _connect()
            try:
                # A notification is always addressed to a region, so peers send theirs to this
                # empty one.
                mailbox, self._directory = client.allocate(0), Directory(client)
                self._mailbox = mailbox.share(write=True)
            except BaseException:
                client.close()
                raise
        self.registry = Registry(client, name, self._directory, self.put_off)
        self.peers = Peers(client, Peer(client, self.registry.memory, self._mailbox, ""))
        self.inbox, self.outbox = Inbox(client), Outbox(client, name, mailbox)
        self.check_path = OwnerServedWarning(client, self.put_off).check
        threading.Thread(target=self._progress, name="gpuferry-nixl-progress", daemon=True).start()

    def describe(self, entries: list[bytes] | None = None, connects: bool = True) -> bytes:
        """This agent's metadata, with these entries or else those of all its registrations."""
        version = self.registry.version
        entries = self.registry.entries() if entries is None else entries
        tokens = self._mailbox, self._directory.token
        return metadata.describe(self.name, *tokens, version, entries, connects)

    def remove_peer(self, name: str) -> bool:
        if not (peer := self.peers.find(name)) or peer is self.peers.own:
            return False
        self.peers.remove(peer)
        self.outbox.failures.pop(peer.mailbox, None)
        return True

    def _progress(self) -> None:
        pause = _SHORTEST_PAUSE
        while True:
            try:
                if not self._do_what_was_put_off(pause):
                    return
                self._poll_running()
                busy = self.outbox.advance() | self.inbox.collect()
            except (gpuferry.Unavailable, gpuferry.Cancelled):
                return  # The client has ended.
            pause = _SHORTEST_PAUSE if busy else min(2 * pause, _LONGEST_PAUSE)

    def _do_what_was_put_off(self, pause: float) -> bool:
        """Wait up to `pause` seconds for some. Returns False once the agent has been closed."""
        try:
            if (work := self._work.get(timeout=pause)) is None:
                return False
            work()
        except queue.Empty:
            pass
        except (gpuferry.Error, TimeoutError, errors.NixlError) as error:
            log.warning(
                "agent %r has failed in work that it had put off: %s", self.name, str(error)
            )
        return True

    def _poll_running(self) -> bool:
        """Returns whether any that is still running has a notification to deliver."""
        return bool([it for it in self.running.copy() if not it.poll() and it.note])

    def note_registered(self, kind: int) -> None:
        """At exit, wait for notifications while their transfers' memory is still served.

        The first registration of a kind may have started the client's thread for that. An exit
        handler stops it, and the handler that was added last runs first.
        """
        if kind not in self.kinds_registered:
            self.kinds_registered.add(kind)
            atexit.register(self._await_notifications)

    def _await_notifications(self) -> None:
        deadline = self._deadline = self._deadline or time.monotonic() + _LAST_NOTES_SECONDS
        with suppress(gpuferry.Error, RuntimeError):
            while self._poll_running() | self.outbox.advance() and time.monotonic() < deadline:
                time.sleep(0.001)
            if time.monotonic() < deadline:  # Those that are sent later get their own time.
                self._deadline = 0.0

    def close(self) -> None:
        """Closing cancels transfers, so the notifications get a moment to arrive first."""
        atexit.unregister(self._await_notifications)
        self._await_notifications()
        self.put_off(None)
        with suppress(gpuferry.Error, TimeoutError):
            self.client.close()
        self.running.clear()


def _connect() -> gpuferry.Client:
    """NIXL has no daemon that could restart, so a program written for it must not notice ours."""
    try:
        return gpuferry.connect(reconnect=True)
    except gpuferry.Unsupported as error:
        log.warning("a restart of the daemon will end this agent: %s", str(error))
        return gpuferry.connect()
