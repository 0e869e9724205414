"""Serve memory that has no handle: a thread copies it to and from a window that the daemon maps."""

import atexit
import os
import socket
import threading
from collections.abc import Mapping
from contextlib import suppress

import numpy as np
from numpy.typing import NDArray

from gpuferry import errors
from gpuferry._memory.allocations import ShareableBuffer
from gpuferry._memory.held import HeldArrays
from gpuferry._session.threads import start_thread
from gpuferry._shared import serving_area
from gpuferry._shared.array_spec import checked_spec
from gpuferry._shared.framing import framed
from gpuferry._shared.gpu import driver as drivers
from gpuferry._shared.pieces import Int64, copy_pieces
from gpuferry.errors import InvalidRequest, Unavailable
from gpuferry.v1.local_pb2 import Order, Request, Response, Served, ServeRequest

_WITHDRAWAL_FLAGS = checked_spec("uint8", [serving_area.SLOTS])


class ServingThread:
    """It has a connection of its own, so it goes on whatever the application waits for.

    Its thread lets go of the window and of its streams when it ends, after `stop`.
    """

    def __init__(
        self,
        sock: socket.socket,
        secret: str,
        buffer: ShareableBuffer,
        regions: Mapping[int, HeldArrays],
        timeout: float,
    ) -> None:
        self._sock, self._reader, self._regions = sock, sock.makefile("rb"), regions
        self._buffer: ShareableBuffer = buffer
        self._streams: dict[int, drivers.Stream] = {}
        #: The byte that withdraws the order being copied, and a lock that is held until its end.
        self._copying: tuple[NDArray[np.uint8], threading.RLock] | None = None
        self._stopped, self._pid = False, os.getpid()
        #: Its thread's, for as long as that runs.
        self.ident = 0
        try:
            sock.settimeout(timeout)
            self._send(Request(id=1, serve=ServeRequest(client=secret)))
            if (answer := self._receive()).HasField("news"):
                raise errors.decode(answer.news.farewell)
            sock.settimeout(None)
            self.thread = start_thread("gpuferry-server", self._run)
        except BaseException as error:
            self._close_socket()
            if isinstance(error, OSError):
                raise Unavailable(f"lost the daemon: {error}") from None
            raise
        atexit.register(self.stop)  # Before the interpreter frees the arrays.

    @property
    def uses_a_gpu(self) -> bool:
        return bool(self._streams)

    def prepare(self, gpu: int) -> None:
        """Get ready to serve a GPU's memory. This may wait for it, which a copy must not."""
        if gpu not in self._streams:
            driver = drivers.load()
            with drivers.on_gpu(driver, gpu):
                if driver.pinned_by(self._buffer.address) is None:
                    driver.pin(self._buffer.address, self._buffer.size)
                self._streams[gpu] = driver.create_stream(urgent=True)

    def wait_for_withdrawn_copy(self) -> None:
        """Return once no order that the daemon has withdrawn will touch memory any more."""
        if (copying := self._copying) and copying[0][0]:
            with copying[1]:
                pass

    def stop(self) -> None:
        """On return no memory is touched any more."""
        if self._pid == os.getpid():  # A forked child has the socket, but not the thread.
            self._stopped = True
            atexit.unregister(self.stop)
            with suppress(OSError):
                self._sock.shutdown(socket.SHUT_RDWR)
            if copying := self._copying:
                with copying[1]:
                    pass

    def _send(self, request: Request) -> None:
        self._sock.sendall(framed(request.SerializeToString()), socket.MSG_NOSIGNAL)

    def _receive(self) -> Response:
        size = int.from_bytes(self._reader.read(4), "little")
        if not size or len(data := self._reader.read(size)) < size:
            raise ConnectionResetError("it hung up")
        return Response.FromString(data)

    def _close_socket(self) -> None:
        self._reader.close()
        self._sock.close()

    def _run(self) -> None:
        self.ident = threading.get_ident()
        with suppress(OSError):
            while (response := self._receive()).HasField("order") and not self._stopped:
                self._send(Request(served=self._execute(response.order)))
        self._close_socket()
        with suppress(errors.Error):
            for number, (gpu, stream) in enumerate(list(self._streams.items())):
                with drivers.on_gpu(driver := drivers.load(), gpu):
                    driver.destroy_stream(stream)
                    if not number:
                        driver.unpin(self._buffer.address)
        self._buffer, self.ident = ShareableBuffer(0, None), 0

    def _execute(self, order: Order) -> Served:
        answer, lock = Served(slot=order.slot), threading.RLock()
        withdrawn = self._buffer.numpy(_WITHDRAWAL_FLAGS)[order.slot :]
        with lock:
            # Shown before the checks, so that whoever sets either one then finds us here.
            self._copying = withdrawn, lock
            try:
                if self._stopped:
                    answer.failure = "its client has ended"
                elif not withdrawn[0]:
                    self._copy(order)
            except Exception as error:
                answer.failure = str(error) or repr(error)
                answer.gone = isinstance(error, InvalidRequest)
            finally:
                self._copying = None
        return answer

    def _copy(self, order: Order) -> None:
        ours, sizes = np.frombuffer(order.addresses, "<i8"), np.frombuffer(order.sizes, "<i8")
        packed = (
            self._buffer.address + serving_area.slot_offset(order.slot) + sizes.cumsum() - sizes
        )
        reads, writes = (ours, packed) if order.outward else (packed, ours)
        self._check_in_place(order, ours, sizes)
        if order.HasField("gpu"):
            self._copy_on_gpu(order.gpu, reads, writes, sizes)
        else:
            copy_pieces(reads, writes, sizes, not order.outward, order.outward)
        self._check_in_place(order, ours, sizes)  # It may have moved during the copy.

    def _check_in_place(self, order: Order, addresses: Int64, sizes: Int64) -> None:
        # An older daemon does not name the regions.
        for number in order.regions or list(self._regions):
            if held := self._regions.get(number):
                held.check_pieces(addresses, sizes)

    def _copy_on_gpu(self, gpu: int, reads: Int64, writes: Int64, sizes: Int64) -> None:
        driver, stream = drivers.load(), self._streams[gpu]
        with drivers.on_gpu(driver, gpu):
            try:
                for piece in zip(writes.tolist(), reads.tolist(), sizes.tolist(), strict=True):
                    driver.copy(*piece, stream)
            finally:
                driver.synchronize(stream)
