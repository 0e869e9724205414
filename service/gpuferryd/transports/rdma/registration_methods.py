"""The ways to register memory with a NIC, fastest first."""

import errno
import logging
import os
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from itertools import accumulate, pairwise
from typing import NamedTuple

from gpuferryd.core.memory.device import DmaBuf, Mapping
from gpuferryd.transports.rdma.libibverbs import Region
from gpuferryd.transports.rdma.nic import Nic

log = logging.getLogger(__name__)


class Method(NamedTuple):
    """One way to register a mapping, and what a receipt calls it."""

    path: str
    #: Takes an offset in the mapping and a size. It blocks.
    register: Callable[[int, int], Region]
    #: The offset and the size of each region that the mapping needs.
    spans: Sequence[tuple[int, int]] = ((0, 0),)


def spans(sizes: Sequence[int], largest: int) -> list[tuple[int, int]]:
    """Offsets and sizes that cover neighbouring blocks of these sizes, each within one block."""
    return [
        (at, min(largest, end - at))
        for begin, end in pairwise(accumulate(sizes, initial=0))
        for at in range(begin, end, largest)
    ]


class RegistrationMethods:
    """Those that one NIC offers. It lasts as long as the NIC."""

    def __init__(self, nic: Nic) -> None:
        self._nic, self._hint = nic, 0
        if (hint := nic.settings.rdma_processing_hint) is not None:
            try:
                self._hint = nic.c_domain.processing_hint(hint)
            except OSError as error:
                log.warning("rdma_processing_hint is unused on %s: %s", nic.name, error.strerror)

    def in_order(self, mapping: Mapping) -> Iterator[Method]:
        nic, dma_buf = self._nic, mapping.dma_buf
        if mapping.device.name == "cpu":
            yield self._by_pointer("verbs", mapping)
            return
        if not nic.settings.dma_buf:
            yield Method("dma-buf", partial(_refuse, "the dma_buf setting is off"))
        elif not isinstance(dma_buf, DmaBuf):
            yield Method("dma-buf", partial(_refuse, dma_buf))
        else:
            # The kernel maps all of a dma-buf for each region, however little of it that covers.
            whole = spans([mapping.size], nic.largest_region)
            if self._hint:  # Few providers take one, so the plain call follows.
                yield Method("dma-buf", partial(self._in_dma_buf, dma_buf, self._hint), whole)
            yield Method("dma-buf", partial(self._in_dma_buf, dma_buf, 0), whole)
        yield self._by_pointer("peer-memory", mapping)

    def _in_dma_buf(self, dma_buf: DmaBuf, hint: int, at: int, size: int) -> Region:
        descriptor, offset = dma_buf
        return self._nic.c_domain.register_dma_buf(descriptor, offset + at, size, hint)

    def _by_pointer(self, path: str, mapping: Mapping) -> Method:
        def register(at: int, size: int) -> Region:
            return self._nic.c_domain.register(mapping.address + at, size, path == "verbs")

        # NVIDIA's driver refuses a range that leaves the chunk in which it begins.
        blocks = mapping.chunk_sizes or [mapping.size]
        return Method(path, register, spans(blocks, self._nic.chunk))


def takes_dma_bufs(nic: Nic) -> bool:
    """Tries to register /dev/null. Any NIC refuses that, but one with no support says so first."""
    try:
        with open(os.devnull, "rb") as nothing:
            nic.c_domain.register_dma_buf(nothing.fileno(), 0, 4096).close()
    except OSError as error:
        return error.errno not in (errno.EOPNOTSUPP, errno.EPROTONOSUPPORT)
    return True


def _refuse(reason: str, at: int, size: int) -> Region:
    raise OSError(0, reason)
