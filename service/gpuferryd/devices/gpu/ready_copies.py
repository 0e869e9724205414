"""Copies within one GPU whose launch has been described in advance, and only has to be queued."""

from collections.abc import Awaitable, Callable
from functools import partial
from typing import Any

from gpuferry._shared.gpu import scatter
from gpuferry._shared.gpu.grid_launch import GridLaunch
from gpuferry._shared.pieces import MEMORY, address_of
from gpuferry.errors import Error
from gpuferryd.core.memory.device import IndexedCopy, Recheck, Replay, ResidentCopy
from gpuferryd.core.planning.indexed import IndexedSide
from gpuferryd.core.transfers.transfer import KERNEL, Transfer
from gpuferryd.devices.gpu.early import GpuEarlyKernel
from gpuferryd.devices.gpu.launcher import STAMPS_AT, CopyStream, Launcher, indexed_side
from gpuferryd.devices.gpu.streams import SMALL, Streams

_PASSED = bytes(8)


def start_kernel(streams: Streams, launch: scatter.Launch | GridLaunch, transfer: Transfer) -> bool:
    """Start a transfer that is one launch, with no tables to upload."""
    size = transfer.nbytes
    if not (lent := streams.urgent if size <= SMALL else streams.take(transfer, size)):
        return False
    transfer.route, failure = KERNEL, None
    try:
        streams.context.use()
        launch.queue(lent.completions.stream, lent.words, transfer.flag, transfer.number)
    except Exception as error:
        failure = error
    streams.queued(lent, size, transfer.end, failure)
    return True


class ResidentKernel(ResidentCopy):
    """A prepared transfer's launch."""

    def __init__(
        self,
        start: Callable[[Transfer], bool],
        record: Callable[[int, int], Awaitable[Replay | None]],
        free: Callable[[], None] = lambda: None,
    ) -> None:
        self.start, self._record, self._free = start, record, free

    async def record(self, flag: int, value: int) -> Replay | None:
        return await self._record(flag, value)

    def close(self) -> None:
        self._free()


class FewIndices(IndexedCopy):
    """The CPU checks the indices, which are int64, and they travel in the launch itself."""

    def __init__(
        self, streams: Streams, launcher: Launcher, source: IndexedSide, destination: IndexedSide
    ) -> None:
        super().__init__(source, destination)
        self._streams = streams
        self._launch = launcher.indexed(source, destination, scatter.Launch(launcher.kernels))
        self._forms = source.form, destination.form  # Their rows stay on the GPU while they live.
        self.early: GpuEarlyKernel = GpuEarlyKernel(
            streams, self._launch, source.nbytes, self._forms
        )

    def _take_indices(self, source: bytes, destination: bytes) -> bool:
        """Put them into the launch, if they pass the check."""
        if not self._checked(source, destination):
            return False
        self._launch.set_indices(source, destination)
        return True

    def check(self, source: bytes, destination: bytes, flag: int, value: int) -> bool:
        return self._take_indices(source, destination) and self.early.check(flag, value)

    def start(self, transfer: Transfer, source: bytes, destination: bytes) -> bool:
        if not self._take_indices(source, destination):
            return False
        transfer.forms = self._forms
        return start_kernel(self._streams, self._launch, transfer)


class ManyIndices(IndexedCopy):
    """One kernel checks the indices where they lie in pinned memory, and a second copies if it may.

    The check reads each index only once and passes on its copy, so they may lie in memory that
    changes.

    Old contents of the stamps can make good indices seem repeated, but never the reverse.
    """

    def __init__(
        self,
        streams: Streams,
        launcher: Launcher,
        source: IndexedSide,
        destination: IndexedSide,
        recheck: Recheck,
    ) -> None:
        super().__init__(source, destination)
        self._streams, self._launcher, self._recheck = streams, launcher, recheck
        self._sides = source.without_indices(), destination.without_indices()
        #: Each stream has its own buffers, and so its own parameters for the two kernels.
        self._described: dict[CopyStream, tuple[scatter.Check, scatter.Launch]] = {}

    def _describe(self, lent: CopyStream) -> tuple[scatter.Check, scatter.Launch]:
        (source, destination), count, kernels = self._sides, self._count, self._launcher.kernels
        checked, refused, verdict = lent.gpu_tables, lent.words + 8, lent.host_tables
        limits = (source.width, source.form.limit), (destination.width, destination.form.limit)
        check = scatter.Check(
            kernels, count, *limits, checked, checked + STAMPS_AT, refused, verdict
        )
        launch = scatter.Launch(kernels)
        sides = indexed_side(source, checked), indexed_side(destination, checked + 4 * count)
        launch.describe(*sides, source.nbytes, source.pieces)
        self._described[lent] = check, launch
        return check, launch

    def start(self, transfer: Transfer, source: bytes, destination: bytes) -> bool:
        streams, size = self._streams, transfer.nbytes
        if not (lent := streams.take(transfer, size, tables=True)):
            return False
        transfer.route, failure = KERNEL, None
        stream, verdict = lent.completions.stream, lent.host_tables
        in_place = self._addresses(source, destination) if transfer.indices_are_pinned else None
        transfer.reads_pinned_indices = in_place is not None
        reads, writes = in_place or (verdict + 8, verdict + 8 + 8 * self._count)
        try:
            check, launch = self._described.get(lent) or self._describe(lent)
            MEMORY[verdict : verdict + 8] = _PASSED
            if not in_place:
                MEMORY[reads : reads + len(source)] = source
                MEMORY[writes : writes + len(destination)] = destination
            streams.context.use()
            check.queue(stream, reads, writes, serial := next(self._launcher.serials))
            launch.unless(lent.words + 8, serial)
            launch.queue(stream, lent.words, transfer.flag, transfer.number)
        except Exception as error:
            failure = error
        streams.queued(lent, size, partial(self._ended, transfer, verdict, reads, writes), failure)
        return True

    def _addresses(self, source: Any, destination: Any) -> tuple[int, int] | None:
        """Of two views, unless one is misaligned, which would be a fault on the GPU."""
        if not isinstance(source, memoryview):
            return None
        reads, writes = address_of(source), address_of(destination)
        aligned = not (reads % self._sides[0].width or writes % self._sides[1].width)
        return (reads, writes) if aligned else None

    def _ended(
        self, transfer: Transfer, verdict: int, reads: int, writes: int, error: Error | None
    ) -> None:
        if error or MEMORY[verdict : verdict + 8] == _PASSED:
            transfer.end(error)
            return
        count, (source, destination) = self._count, self._sides
        self._recheck(
            transfer,
            MEMORY[reads : reads + source.width * count].tobytes(),
            MEMORY[writes : writes + destination.width * count].tobytes(),
        )
