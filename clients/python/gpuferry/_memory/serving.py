"""Serve memory that has no handle, by copying it whenever the daemon asks.

The daemon cannot map such memory. Instead both processes map the *serving area*, which is divided
into slots. The daemon sends an *order* to copy some pieces to or from a slot, and a thread here
carries it out and answers. To stop a transfer, the daemon *withdraws* its order by setting a byte
in the serving area, and does not wait for the thread. `local.proto` gives the details.
"""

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

# The serving area begins with one byte for each slot, which is set to withdraw that slot's order.
_WITHDRAWAL_FLAGS = checked_spec("uint8", [serving_area.SLOTS])


class ServingThread:
    """The thread that carries out the daemon's orders for one client.

    It has its own connection, so it keeps working whatever the application is waiting for. It owns
    that socket and a stream on each GPU that it serves, and holds the serving area. It lets go of
    them all when it exits, which is after `stop` or when the daemon closes the connection.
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
        #: While an order is being carried out: its withdrawal flag, and a lock that is held until
        #: it is finished, which is how other threads wait for it.
        self._copying: tuple[NDArray[np.uint8], threading.RLock] | None = None
        self._stopped, self._pid = False, os.getpid()
        #: The thread's identifier while it runs, and otherwise 0.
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
        # Copying must stop before the exiting interpreter frees the arrays.
        atexit.register(self.stop)

    @property
    def uses_a_gpu(self) -> bool:
        return bool(self._streams)

    def prepare(self, gpu: int) -> None:
        """Pin the serving area and create a stream, so that this GPU's memory can be served.

        Either may wait for the GPU's other work, so it is done at registration and not in a copy.
        """
        if gpu not in self._streams:
            driver = drivers.load()
            with drivers.on_gpu(driver, gpu):
                if driver.pinned_by(self._buffer.address) is None:
                    driver.pin(self._buffer.address, self._buffer.size)
                self._streams[gpu] = driver.create_stream(urgent=True)

    def wait_for_withdrawn_copy(self) -> None:
        """If the order being carried out has been withdrawn, wait for its copy to finish.

        Call this before passing on any response of the daemon's, since that may tell the
        application that its memory is quiet. Withdrawn orders that have not begun will be skipped.
        """
        if (copying := self._copying) and copying[0][0]:
            with copying[1]:
                pass

    def stop(self) -> None:
        """Stop serving. On return, the thread no longer touches the application's memory."""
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
        # Swap in an empty buffer, so that the serving area is freed even if this object lives on.
        self._buffer, self.ident = ShareableBuffer(0, None), 0

    def _execute(self, order: Order) -> Served:
        """Carry out one order, unless it has been withdrawn, and return the answer to it."""
        answer, lock = Served(slot=order.slot), threading.RLock()
        withdrawn = self._buffer.numpy(_WITHDRAWAL_FLAGS)[order.slot :]
        with lock:
            # This is set before the two checks below. So a thread that stops us, or learns of the
            # withdrawal, either was in time for those checks or finds this and waits for the lock.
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
        self._check_in_place(order, ours, sizes)  # The memory may have moved during the copy.

    def _check_in_place(self, order: Order, addresses: Int64, sizes: Int64) -> None:
        """Raise `InvalidRequest` if memory that the order names has been freed or moved."""
        # An older daemon does not name the order's regions, so all of them are checked.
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
