"""Exchange metadata through the PyTorch `TCPStore` that NIXL_TCPSTORE_ENDPOINT names."""

import logging
import os
import socket
import struct
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

from gpuferry.nixl.errors import NixlError
from gpuferry.nixl.network import Network

log = logging.getLogger(__name__)

# From TCPStore's protocol: what a connection begins with, and the first byte of each request.
_GREETING = struct.pack("<BI", 0, 0x3C85F7CE)
_SET, _GET, _CHECK, _DELETE = b"\1", b"\3", b"\5", b"\10"
_NUMBER = struct.Struct("<Q")
_READY = b"\0"
_PAUSE_SECONDS = 0.05


def _sized(data: bytes) -> bytes:
    return _NUMBER.pack(len(data)) + data


def _key(agent: str, label: str) -> bytes:
    return _sized(f"/nixl/agents/{label or 'metadata'}/{agent}/NULL_AGENT".encode())


def _checking(key: bytes) -> bytes:
    return _CHECK + _NUMBER.pack(1) + key


class Store:
    """Publishes and fetches metadata without making the caller wait. A failure is only logged."""

    def __init__(self, network: Network, endpoint: str) -> None:
        host, _, port = endpoint.rpartition(":")
        if not (host and port.isdecimal() and 0 < int(port) < 1 << 16):
            raise RuntimeError(f"NIXL_TCPSTORE_ENDPOINT: {endpoint!r} is not HOST:PORT")
        self._network, self._address = network, (host, int(port))
        self._patience = int(os.environ.get("NIXL_TCPSTORE_TIMEOUT_MS", 30_000)) / 1000
        self._timeout = int(os.environ.get("NIXL_TCPSTORE_OP_TIMEOUT_MS", 5000)) / 1000
        self._writer = ThreadPoolExecutor(1, "gpuferry-nixl-store")
        self._published: set[bytes] = set()
        self._closed = threading.Event()

    def _ask(self, request: bytes, size: int | None) -> bytes:
        """The answer, which has `size` bytes or else says how many."""
        with socket.create_connection(self._address, self._timeout) as connection:
            connection.sendall(_GREETING + request)
            with connection.makefile("rb") as stream:
                if size is None:
                    size = int.from_bytes(stream.read(_NUMBER.size), "little")
                if len(answer := stream.read(size)) < size:
                    raise ConnectionError("the store has hung up")
        return answer

    def _write(self, request: bytes, size: int) -> None:
        deadline = time.monotonic() + self._patience
        while True:
            try:
                self._ask(request, size)
                return
            except OSError as error:  # The store may not have started yet.
                if time.monotonic() > deadline or not threading.main_thread().is_alive():
                    log.warning("the store at %s:%d has not answered: %s", *self._address, error)
                    return
            if self._closed.wait(_PAUSE_SECONDS):
                return

    def _write_in_turn(self, request: bytes, size: int) -> None:
        try:
            self._writer.submit(self._write, request, size)
        except RuntimeError:  # Python has begun to exit.
            self._write(request, size)

    def publish(self, label: str, metadata: bytes) -> None:
        self._published.add(key := _key(self._network.name, label))
        # A set has no answer, so a check follows to show that it has been done.
        self._write_in_turn(_SET + key + _sized(metadata) + _checking(key), len(_READY))

    def invalidate(self) -> None:
        while self._published:
            self._write_in_turn(_DELETE + self._published.pop(), _NUMBER.size)

    def fetch(self, agent: str, label: str) -> None:
        """Add an agent as soon as it has published its metadata."""
        threading.Thread(target=self._fetch, args=(agent, label), daemon=True).start()

    def _fetch(self, agent: str, label: str) -> None:
        key, deadline = _key(agent, label), time.monotonic() + self._patience
        cause = "it has not been published"
        while time.monotonic() < deadline:
            try:
                if self._ask(_checking(key), len(_READY)) == _READY:
                    self._network.peers.add(self._ask(_GET + key, None))
                    return
            except OSError as error:
                cause = str(error)
            except NixlError as error:
                cause, deadline = str(error), 0
            if self._closed.wait(_PAUSE_SECONDS):
                return
        log.warning("cannot fetch the metadata of agent %r from the store: %s", agent, cause)

    def close(self) -> None:
        self._closed.set()
        with suppress(RuntimeError):  # The agent may be collected on that very thread.
            self._writer.shutdown()
