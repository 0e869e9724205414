"""Serve memory that has no handle: a thread copies it to and from a window that the daemon maps."""

import atexit
import ctypes
import os
import socket
import threading
from contextlib import suppress

import numpy as np

from gpuferry import errors, window
from gpuferry.blocks import Block
from gpuferry.errors import Unavailable
from gpuferry.framing import framed
from gpuferry.gpu import driver as drivers
from gpuferry.pieces import Int64, copy_pieces
from gpuferry.v1.local_pb2 import Order, Request, Response, Served, ServeRequest


class Server:
    """It has a connection of its own, so it goes on whatever the application waits for."""

    def __init__(self, sock: socket.socket, secret: str, block: Block, timeout: float) -> None:
        self._sock, self._reader, self._block = sock, sock.makefile("rb"), block
        self._withdrawn = (ctypes.c_uint8 * window.SLOTS).from_address(block.address)
        self._streams: dict[int, drivers.Stream] = {}
        #: The slot that is being copied, and what says that it no longer is.
        self._copying: tuple[int, threading.Event] | None = None
        self._stopped, self._pid = False, os.getpid()
        try:
            sock.settimeout(timeout)
            self._send(Request(id=1, serve=ServeRequest(client=secret)))
            if (answer := self._receive()).HasField("news"):
                raise errors.decode(answer.news.farewell)
            sock.settimeout(None)
        except BaseException as error:
            self._hang_up()
            if isinstance(error, OSError):
                raise Unavailable(f"lost the daemon: {error}") from None
            raise
        threading.Thread(target=self._run, name="gpuferry-server", daemon=True).start()
        atexit.register(self.stop)  # Before the interpreter frees the arrays.

    def prepare(self, gpu: int) -> None:
        """Get ready to serve a GPU's memory. This may wait for it, which a copy must not."""
        if gpu not in self._streams:
            driver = drivers.load()
            with drivers.on_gpu(driver, gpu):
                if not self._streams:
                    driver.pin(self._block.address, self._block.size)
                self._streams[gpu] = driver.create_stream(urgent=True)

    def settle(self) -> None:
        """Return once no order that the daemon has withdrawn will touch memory any more."""
        if (copying := self._copying) and self._withdrawn[copying[0]]:
            copying[1].wait()

    def stop(self) -> None:
        """On return no memory is touched any more."""
        if self._pid == os.getpid():  # A forked child has the socket, but not the thread.
            self._stopped = True
            atexit.unregister(self.stop)
            with suppress(OSError):
                self._sock.shutdown(socket.SHUT_RDWR)
            if copying := self._copying:
                copying[1].wait()

    def _send(self, request: Request) -> None:
        self._sock.sendall(framed(request.SerializeToString()), socket.MSG_NOSIGNAL)

    def _receive(self) -> Response:
        size = int.from_bytes(self._reader.read(4), "little")
        if not size or len(data := self._reader.read(size)) < size:
            raise ConnectionResetError("it hung up")
        return Response.FromString(data)

    def _hang_up(self) -> None:
        self._reader.close()
        self._sock.close()

    def _run(self) -> None:
        with suppress(OSError):
            while (response := self._receive()).HasField("order"):
                order, failure, copied = response.order, "", threading.Event()
                # Shown before the checks, so that whoever sets either one then finds us here.
                self._copying = order.slot, copied
                try:
                    if self._stopped:
                        break
                    if not self._withdrawn[order.slot]:
                        self._copy(order)
                except Exception as error:
                    failure = str(error) or repr(error)
                finally:
                    self._copying = None
                    copied.set()
                self._send(Request(served=Served(slot=order.slot, failure=failure)))
        self._hang_up()
        for gpu in list(self._streams)[:1]:
            with suppress(errors.Error), drivers.on_gpu(drivers.load(), gpu):
                drivers.load().unpin(self._block.address)

    def _copy(self, order: Order) -> None:
        ours, sizes = np.frombuffer(order.addresses, "<i8"), np.frombuffer(order.sizes, "<i8")
        packed = self._block.address + window.slot_offset(order.slot) + sizes.cumsum() - sizes
        reads, writes = (ours, packed) if order.outward else (packed, ours)
        if order.HasField("gpu"):
            self._copy_on_gpu(order.gpu, reads, writes, sizes)
        else:
            copy_pieces(reads, writes, sizes, not order.outward, order.outward)

    def _copy_on_gpu(self, gpu: int, reads: Int64, writes: Int64, sizes: Int64) -> None:
        driver, stream = drivers.load(), self._streams[gpu]
        with drivers.on_gpu(driver, gpu):
            try:
                for piece in zip(writes.tolist(), reads.tolist(), sizes.tolist(), strict=True):
                    driver.copy(*piece, stream)
            finally:
                driver.synchronize(stream)
