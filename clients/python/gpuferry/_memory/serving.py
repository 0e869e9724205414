"""Serve memory that has no handle, by copying it whenever the daemon asks.

The daemon cannot map such memory. Instead both processes map the *serving area*, which is divided
into slots. The daemon sends an *order* to copy some pieces to or from a slot, and a thread here
carries it out and answers. To stop a transfer, the daemon *withdraws* its order by setting a byte
in the serving area, and does not wait for the thread. A client that serves much memory also has
slots on a GPU, so that bytes bound for a GPU need not pass through the host. `local.proto` gives
the details.
"""

import atexit
import os
import socket
import threading
from collections.abc import Callable, Mapping
from contextlib import suppress
from functools import partial
from queue import SimpleQueue

import numpy as np
from numpy.typing import NDArray

from gpuferry import errors
from gpuferry._memory.allocations import ShareableBuffer
from gpuferry._memory.gpu_copier import GpuCopier
from gpuferry._memory.held import HeldArrays
from gpuferry._shared import serving_area
from gpuferry._shared.array_spec import checked_spec
from gpuferry._shared.framing import framed
from gpuferry._shared.gpu import driver as drivers
from gpuferry._shared.grids import Axis, Grid
from gpuferry._shared.host_grids import copy_grids
from gpuferry._shared.pieces import Int64, copy_pieces
from gpuferry._threads import start_thread
from gpuferry.errors import InvalidRequest, Unavailable
from gpuferry.v1.local_pb2 import Order, Request, Response, Served, ServeRequest, ShareSlotsRequest

# The serving area begins with one byte for each slot, which is set to withdraw that slot's order.
_WITHDRAWAL_FLAGS = checked_spec("uint8", [serving_area.ALL_SLOTS])
_HEADER = checked_spec("uint8", [serving_area.TABLE_OFFSET])


class _Orders:
    """The connection on which one daemon sends its orders. It owns that socket until `close`."""

    def __init__(self, sock: socket.socket, secret: str, timeout: float) -> None:
        self._sock, self._reader = sock, sock.makefile("rb")
        #: No more orders may be carried out, though some may have arrived.
        self.ended = False
        try:
            sock.settimeout(timeout)
            self.send(Request(id=1, serve=ServeRequest(client=secret)))
            if (answer := self.receive()).HasField("news"):
                raise errors.decode(answer.news.farewell)
            sock.settimeout(None)
        except BaseException as error:
            self.close()
            if isinstance(error, OSError):
                raise Unavailable(f"lost the daemon: {error}") from None
            raise

    def send(self, request: Request) -> None:
        self._sock.sendall(framed(request.SerializeToString()), socket.MSG_NOSIGNAL)

    def receive(self) -> Response:
        size = int.from_bytes(self._reader.read(4), "little")
        if not size or len(data := self._reader.read(size)) < size:
            raise ConnectionResetError("it hung up")
        return Response.FromString(data)

    def end(self) -> None:
        """Safe on any thread. It wakes the one that is receiving."""
        self.ended = True
        with suppress(OSError):
            self._sock.shutdown(socket.SHUT_RDWR)

    def close(self) -> None:
        self._reader.close()
        self._sock.close()


class ServingThread:
    """The thread that carries out the daemon's orders for one client.

    It has its own connection, so it keeps working whatever the application is waiting for. It owns
    that socket and a copier for each GPU that it uses, and holds the serving area. It lets go of
    them all when it exits, which is after `stop`. Unless it has slots on a GPU, or its client
    `reconnects`, it also exits when the daemon closes the connection.
    """

    def __init__(
        self,
        sock: socket.socket,
        secret: str,
        buffer: ShareableBuffer,
        regions: Mapping[int, HeldArrays],
        timeout: float,
        reconnects: bool = False,
    ) -> None:
        self._regions, self._reconnects = regions, reconnects
        self._buffer: ShareableBuffer = buffer
        self._copiers: dict[int, GpuCopier] = {}
        self._pinned_by: int | None = None
        self._sharing = threading.RLock()
        #: Gets each new daemon's connection, and None from `stop`. Unlike an event, it is safe to
        #: use in a signal handler.
        self._next: SimpleQueue[_Orders | None] = SimpleQueue()
        #: While an order is being carried out: its withdrawal flag, and a lock that is held until
        #: it is finished, which is how other threads wait for it.
        self._copying: tuple[NDArray[np.uint8], threading.RLock] | None = None
        self._stopped, self._pid = False, os.getpid()
        #: The thread's identifier while it runs, and otherwise 0.
        self.ident = 0
        buffer.numpy(_HEADER)[serving_area.TAKES_GRIDS_OFFSET] = 1
        self._orders = _Orders(sock, secret, timeout)
        try:
            self.thread = start_thread("gpuferry-server", partial(self._run, self._orders))
        except BaseException:
            self._orders.close()
            raise
        # Copying must stop before the exiting interpreter frees the arrays.
        atexit.register(self.stop)

    @property
    def uses_a_gpu(self) -> bool:
        return bool(self._copiers)

    def prepare(self, gpu: int) -> None:
        """Pin the serving area and make a copier, so that this GPU's memory can be served.

        Either may wait for the GPU's other work, so it is done at registration and not in a copy.
        """
        if gpu not in self._copiers:
            driver = drivers.load()
            with drivers.on_gpu(driver, gpu):
                if driver.pinned_by(self._buffer.address) is None:
                    driver.pin(self._buffer.address, self._buffer.size)
                    self._pinned_by = gpu
            self._copiers[gpu] = GpuCopier(gpu, self._buffer)

    def has_slots_on(self, gpu: int) -> bool:
        return gpu in self._copiers and self._copiers[gpu].slots is not None

    def share_slots(self, gpu: int, ask: Callable[[Request], object]) -> None:
        """Give the daemon slots on a prepared GPU, unless it has them. `ask` makes the call.

        If the GPU has no room or the daemon refuses, this raises, and the serving area still works.
        """
        with self._sharing:
            if (copier := self._copiers[gpu]).slots:
                return
            slots = ShareableBuffer(serving_area.GPU_SLOTS * serving_area.GPU_SLOT_BYTES, gpu)
            request = _slots_request(gpu, slots)
            # An order may arrive before the answer does. For the same reason the slots are kept
            # after a timeout or an interruption, since the daemon may yet take them.
            copier.slots = slots
            try:
                ask(request)
            except errors.Error:
                copier.slots = None
                raise

    def serve_anew(
        self, sock: socket.socket, secret: str, timeout: float, ask: Callable[[Request], object]
    ) -> None:
        """Take orders from a new daemon, which has mapped the serving area. `ask` calls it."""
        self.hang_up()
        self._orders = _Orders(sock, secret, timeout)
        self._next.put(self._orders)
        with self._sharing:
            for gpu, copier in list(self._copiers.items()):
                if copier.slots:
                    with suppress(errors.LimitExceeded):  # The serving area still works.
                        ask(_slots_request(gpu, copier.slots))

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
            self._next.put(None)
            atexit.unregister(self.stop)
            self.hang_up()

    def hang_up(self) -> None:
        """Take no more orders from this daemon. On return, none is being carried out."""
        self._orders.end()
        if copying := self._copying:
            with copying[1]:
                pass

    def _run(self, orders: _Orders | None) -> None:
        self.ident = threading.get_ident()
        while orders:
            with suppress(OSError):
                while (response := orders.receive()).HasField("order") and not self._stopped:
                    orders.send(Request(served=self._execute(response.order, orders)))
            orders.close()
            # The daemon hangs up on us before it unmaps the slots, and the driver forbids freeing
            # memory that another process has mapped. `stop` comes after the client's end.
            has_slots = any(copier.slots for copier in list(self._copiers.values()))
            orders = self._next.get() if has_slots or self._reconnects else None
        for copier in list(self._copiers.values()):
            with suppress(errors.Error):
                copier.close()
        if self._pinned_by is not None:
            with suppress(errors.Error), drivers.on_gpu(driver := drivers.load(), self._pinned_by):
                driver.unpin(self._buffer.address)
        # Swap in an empty buffer, so that the serving area is freed even if this object lives on.
        self._buffer, self.ident = ShareableBuffer(0, None), 0

    def _execute(self, order: Order, orders: _Orders) -> Served:
        """Carry out one order, unless it has been withdrawn, and return the answer to it."""
        answer, lock = Served(slot=order.slot), threading.RLock()
        withdrawn = self._buffer.numpy(_WITHDRAWAL_FLAGS)[order.slot :]
        with lock:
            # This is set before the two checks below. So a thread that stops us, or learns of the
            # withdrawal, either was in time for those checks or finds this and waits for the lock.
            self._copying = withdrawn, lock
            try:
                if self._stopped or orders.ended:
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
        grid = None
        if order.axes:
            axes = tuple(Axis(it.size, it.stride, it.offsets) for it in order.axes)
            grid = Grid(ours.item(0), axes, sizes.item(0))
            # A listed first axis may go from part to part, past others that are not touched.
            ours, size = grid.ranges(1 if axes[0].offsets else 0)
            sizes = np.full_like(ours, size)
        self._check_in_place(order, ours, sizes)
        copier, slot, across_pcie = self._locate_slot(order)
        outward = order.outward
        if copier and grid:
            copier.copy_grid(grid, slot, outward, across_pcie)
        elif copier:
            copier.copy(ours, sizes, slot, outward, across_pcie)
        elif grid:
            whole = Grid(slot, (), grid.nbytes)
            copy_grids(*((grid, whole) if outward else (whole, grid)))
        else:
            packed = slot + sizes.cumsum() - sizes
            reads, writes = (ours, packed) if outward else (packed, ours)
            copy_pieces(reads, writes, sizes, not outward, outward)
        self._check_in_place(order, ours, sizes)  # The memory may have moved during the copy.

    def _locate_slot(self, order: Order) -> tuple[GpuCopier | None, int, bool]:
        """The copier if a GPU copies, the slot's address for it, and whether it crosses PCIe."""
        on_gpu = order.HasField("gpu")
        if order.slot >= serving_area.SLOTS:
            gpu, position = serving_area.locate_gpu_slot(order.slot)
            return self._copiers[gpu], self._copiers[gpu].slot_address(position), not on_gpu
        offset = serving_area.slot_offset(order.slot)
        if on_gpu:
            return self._copiers[order.gpu], self._copiers[order.gpu].area_address + offset, True
        return None, self._buffer.address + offset, False

    def _check_in_place(self, order: Order, addresses: Int64, sizes: Int64) -> None:
        """Raise `InvalidRequest` if memory that the order names has been freed or moved."""
        # An older daemon does not name the order's regions, so all of them are checked.
        for number in order.regions or list(self._regions):
            if held := self._regions.get(number):
                held.check_pieces(addresses, sizes)


def _slots_request(gpu: int, slots: ShareableBuffer) -> Request:
    driver = drivers.load()
    request = ShareSlotsRequest(gpu=gpu, slot_bytes=serving_area.GPU_SLOT_BYTES)
    request.memory.gpu = driver.gpus[gpu].uuid
    with drivers.on_gpu(driver, gpu):
        request.memory.cuda_ipc = driver.export_ipc(slots.address)
    return Request(share_slots=request)
