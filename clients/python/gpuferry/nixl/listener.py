"""Exchange metadata over TCP, as NIXL's listener thread does.

A connection carries one request and its answer. Each is a letter, a length and so many bytes.
"""

import logging
import os
import socket
import struct
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

from gpuferry.nixl.errors import NixlError
from gpuferry.nixl.network import Network

log = logging.getLogger(__name__)

#: The requests: here is metadata, send me yours, and forget the agent with this name.
LOAD, FETCH, INVALIDATE = b"L", b"F", b"I"
_ANSWER, _PAUSE_SECONDS = b"A", 0.5
_HEAD = struct.Struct("<4scI")
_MAGIC, _MOST_BYTES, _TIMEOUT_SECONDS = b"gfmd", 256 << 20, 10


def _write(connection: socket.socket, letter: bytes, body: bytes) -> None:
    connection.sendall(_HEAD.pack(_MAGIC, letter, len(body)) + body)


def _read(connection: socket.socket) -> tuple[bytes, bytes]:
    with connection.makefile("rb") as stream:
        if len(head := stream.read(_HEAD.size)) < _HEAD.size:
            raise ConnectionError("the other end has hung up")
        magic, letter, size = _HEAD.unpack(head)
        if magic != _MAGIC or size > _MOST_BYTES:
            raise ConnectionError(
                "the other end is no agent on gpuferry; both must use the adapter"
            )
        if len(body := stream.read(size)) < size:
            raise ConnectionError("the other end has hung up")
    return letter, body


class Listener:
    """Answers other agents' requests. It owns a socket and a thread, until `close`."""

    def __init__(self, network: Network, port: int) -> None:
        # NIXL has no setting for the address, and always listens on all of them.
        host, self._network = os.environ.get("GPUFERRY_NIXL_HOST", ""), network
        try:
            self._socket = socket.create_server((host, port))
        except (OSError, OverflowError) as error:
            raise RuntimeError(f"cannot listen for metadata on {host}:{port}: {error}") from None
        self._pid, self._closed = os.getpid(), threading.Event()
        threading.Thread(target=self._accept, name="gpuferry-nixl-listen", daemon=True).start()

    def _accept(self) -> None:
        with self._socket:
            while not self._closed.is_set():
                try:
                    self._accept_one()
                except (OSError, RuntimeError) as error:  # A shortage of descriptors or threads.
                    if not self._closed.wait(_PAUSE_SECONDS):
                        log.warning("agent %r cannot take a request: %s", self._network.name, error)

    def _accept_one(self) -> None:
        connection = self._socket.accept()[0]
        try:
            threading.Thread(target=self._answer, args=[connection], daemon=True).start()
        except RuntimeError:
            connection.close()
            raise

    def _answer(self, connection: socket.socket) -> None:
        network = self._network
        try:
            with connection:
                connection.settimeout(_TIMEOUT_SECONDS)
                letter, body = _read(connection)
                if letter == LOAD:
                    network.peers.add(body)
                elif letter == INVALIDATE:
                    network.remove_peer(body.decode(errors="replace"))
                _write(connection, _ANSWER, network.describe() if letter == FETCH else b"")
        except (OSError, NixlError) as error:
            log.warning("agent %r has refused a request to its listener: %s", network.name, error)

    def close(self) -> None:
        if os.getpid() == self._pid:  # In a forked child, this would stop the parent's listener.
            self._closed.set()
            with suppress(OSError):
                self._socket.shutdown(socket.SHUT_RDWR)


class Caller:
    """Sends requests to listeners, in order for each. As in NIXL, a failure is only logged."""

    def __init__(self, network: Network) -> None:
        self._network = network
        self._threads: dict[tuple[str, int], ThreadPoolExecutor] = {}

    def send(self, host: str, port: int, letter: bytes, body: bytes = b"") -> None:
        thread = self._threads.setdefault((host, port), ThreadPoolExecutor(1, "gpuferry-nixl-call"))
        try:
            thread.submit(self._call, host, port, letter, body)
        except RuntimeError:  # Python has begun to exit.
            self._call(host, port, letter, body)

    def _call(self, host: str, port: int, letter: bytes, body: bytes) -> None:
        try:
            with socket.create_connection((host, port), _TIMEOUT_SECONDS) as connection:
                _write(connection, letter, body)
                answer = _read(connection)[1]
            if letter == FETCH:
                self._network.peers.add(answer)
        except (OSError, OverflowError, NixlError) as error:
            log.warning("the metadata listener at %s:%d has not answered: %s", host, port, error)

    def close(self) -> None:
        """Wait for the requests that have been made."""
        for thread in list(self._threads.values()):
            with suppress(RuntimeError):  # The agent may be collected on that very thread.
                thread.shutdown()
