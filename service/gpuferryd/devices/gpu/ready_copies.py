"""Copies within one GPU whose launch has been described in advance, and only has to be queued."""

from collections.abc import Callable
from functools import partial

from gpuferry._shared.gpu import scatter
from gpuferry._shared.pieces import MEMORY
from gpuferry.errors import Error
from gpuferryd.core.memory.device import Doubted, Gpu, IndexedCopy, ResidentCopy
from gpuferryd.core.planning.indexed import IndexedSide
from gpuferryd.core.transfers.transfer import KERNEL, Transfer
from gpuferryd.devices.gpu.launcher import STAMPS_AT, CopyStream, Launcher, indexed_side
from gpuferryd.devices.gpu.streams import Streams

# A kernel can set the flag itself, which saves a call. But each of its threads then needs a fence,
# which slows a larger copy down.
_KERNEL_SETS_FLAG = 4 << 20
_PASSED = bytes(8)


def start_kernel(gpu: Gpu, streams: Streams, launch: scatter.Launch, transfer: Transfer) -> bool:
    """Start a transfer that is one launch, with no tables to upload."""
    if not (lent := streams.take(transfer, size := transfer.nbytes)):
        return False
    transfer.route, stream = KERNEL, lent.completions.stream
    flag = transfer.flag.address_for(transfer, gpu) if transfer.flag else 0
    try:
        streams.context.use()
        if flag and size > _KERNEL_SETS_FLAG:
            launch.queue(stream)
            streams.context.driver.write_word(stream, flag, transfer.number)
        else:
            launch.queue(stream, lent.words, flag, transfer.number)
    except Exception as error:
        streams.queued(lent, size, transfer.end, error)
    else:
        streams.queued(lent, size, transfer.end, None)
    return True


class ResidentKernel(ResidentCopy):
    """A prepared transfer's launch."""

    def __init__(
        self, gpu: Gpu, streams: Streams, launch: scatter.Launch, free: Callable[[], None]
    ) -> None:
        self._gpu, self._streams, self._launch, self._free = gpu, streams, launch, free

    def start(self, transfer: Transfer) -> bool:
        return start_kernel(self._gpu, self._streams, self._launch, transfer)

    def close(self) -> None:
        self._free()


class FewIndices(IndexedCopy):
    """The CPU checks the indices, which are int64, and they travel in the launch itself."""

    def __init__(
        self,
        gpu: Gpu,
        streams: Streams,
        launcher: Launcher,
        source: IndexedSide,
        destination: IndexedSide,
    ) -> None:
        super().__init__(source, destination)
        self._gpu, self._streams = gpu, streams
        self._launch = launcher.indexed(source, destination, scatter.Launch(launcher.kernels))
        self._forms = source.form, destination.form  # Their rows stay on the GPU while they live.

    def start(self, transfer: Transfer, source: bytes, destination: bytes) -> bool:
        if not self._checked(source, destination):
            return False
        self._launch.set_indices(source, destination)
        transfer.forms = self._forms
        return start_kernel(self._gpu, self._streams, self._launch, transfer)


class ManyIndices(IndexedCopy):
    """One kernel checks the indices where they lie in pinned memory, and a second copies if it may.

    The indices are read only once, to copy them there, so they may lie in memory that changes.

    Old contents of the stamps can make good indices seem repeated, but never the reverse.
    """

    def __init__(
        self,
        gpu: Gpu,
        streams: Streams,
        launcher: Launcher,
        source: IndexedSide,
        destination: IndexedSide,
        doubted: Doubted,
    ) -> None:
        super().__init__(source, destination)
        self._gpu, self._streams, self._launcher, self._doubted = gpu, streams, launcher, doubted
        self._sides = source.without_indices(), destination.without_indices()
        #: Each stream has its own buffers, so for each: the check's parameters, and the launch.
        self._described: dict[CopyStream, tuple[list[int], scatter.Launch]] = {}

    def _describe(self, lent: CopyStream) -> tuple[list[int], scatter.Launch]:
        (source, destination), count = self._sides, self._count
        verdict, checked, refused = lent.host_tables, lent.gpu_tables, lent.words + 8
        check = [
            *(verdict + 8, source.width, source.form.limit),
            *(verdict + 8 + 8 * count, destination.width, destination.form.limit),
            *(count, checked, checked + STAMPS_AT, 0, refused, verdict),
        ]
        launch = scatter.Launch(self._launcher.kernels)
        sides = indexed_side(source, checked), indexed_side(destination, checked + 4 * count)
        launch.describe(*sides, source.nbytes, source.pieces)
        self._described[lent] = check, launch
        return check, launch

    def start(self, transfer: Transfer, source: bytes, destination: bytes) -> bool:
        streams, launcher, size = self._streams, self._launcher, transfer.nbytes
        if not (lent := streams.take(transfer, size, tables=True)):
            return False
        transfer.route, stream = KERNEL, lent.completions.stream
        flag = transfer.flag.address_for(transfer, self._gpu) if transfer.flag else 0
        done = partial(self._ended, lent.host_tables, transfer)
        try:
            check, launch = self._described.get(lent) or self._describe(lent)
            reads, writes, refused, verdict = check[0], check[3], check[10], check[11]
            check[9] = serial = next(launcher.serials)
            MEMORY[verdict : verdict + 8] = _PASSED
            MEMORY[reads : reads + len(source)] = source
            MEMORY[writes : writes + len(destination)] = destination
            streams.context.use()
            launcher.kernels.check(self._count, check, stream)
            launch.unless(refused, serial)
            if flag and size > _KERNEL_SETS_FLAG:
                # Only the GPU knows whether it has copied, so an empty launch sets the flag.
                launch.queue(stream)
                launch = launcher.empty
                launch.unless(refused, serial)
            launch.queue(stream, lent.words, flag, transfer.number)
        except Exception as error:
            streams.queued(lent, size, done, error)
        else:
            streams.queued(lent, size, done, None)
        return True

    def _ended(self, verdict: int, transfer: Transfer, error: Error | None) -> None:
        if error or MEMORY[verdict : verdict + 8] == _PASSED:
            transfer.end(error)
            return
        count, (source, destination) = self._count, self._sides
        reads, writes = verdict + 8, verdict + 8 + 8 * count
        self._doubted(
            transfer,
            MEMORY[reads : reads + source.width * count].tobytes(),
            MEMORY[writes : writes + destination.width * count].tobytes(),
        )
