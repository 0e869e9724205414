"""The ways to register memory with a NIC, fastest first."""

import errno
import logging
import os
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple

from gpuferryd.core.memory.device import DmaBuf, Mapping
from gpuferryd.transports.rdma import verbs
from gpuferryd.transports.rdma.nic import Nic

log = logging.getLogger(__name__)

# No peer ever reads by RDMA. Relaxed ordering is safe, since a receiver learns of a window's end
# from a completion, and that never overtakes the writes before it.
_ACCESS = verbs.LOCAL_WRITE | verbs.REMOTE_WRITE | verbs.RELAXED_ORDERING


class Method(NamedTuple):
    """One way to register a mapping, and what a receipt calls it."""

    path: str
    #: Takes an offset in the mapping and a size. Gives a region, and the NIC's address for it.
    register: Callable[[int, int], tuple[Any, int]]


class RegistrationMethods:
    """Those that one NIC and this release of pyverbs offer. It lasts as long as the NIC."""

    def __init__(self, nic: Nic) -> None:
        self._nic, self._mr = nic, verbs.load().mr
        self._extended = hasattr(self._mr, "MREx")
        self._handle = None
        if (hint := nic.settings.rdma_processing_hint) is not None:
            try:
                if not self._extended:
                    raise OSError(0, "it needs pyverbs 60")
                with verbs.doing("make a DMA handle"):
                    wanted = self._mr.DmaHandleInitAttr(comp_mask=verbs.HINT_MASK, ph=hint)
                    self._handle = self._mr.DMAHandle(nic.context, wanted)
            except OSError as error:
                log.warning("rdma_processing_hint is unused on %s: %s", nic.name, error.strerror)

    def in_order(self, mapping: Mapping) -> Iterator[Method]:
        if mapping.device.name == "cpu":
            yield Method("verbs", partial(self._by_pointer, mapping))
            return
        if not self._nic.settings.dma_buf:
            yield Method("dma-buf", partial(_refuse, "the dma_buf setting is off"))
        elif not isinstance(mapping.dma_buf, DmaBuf):
            yield Method("dma-buf", partial(_refuse, mapping.dma_buf))
        else:
            if self._extended:  # Few providers have it, so the older call follows.
                yield Method("dma-buf", partial(self._at_own_address, mapping, mapping.dma_buf))
            yield Method("dma-buf", partial(self._at_offset, mapping.dma_buf))
        yield Method("peer-memory", partial(self._by_pointer, mapping))

    def _at_own_address(
        self, mapping: Mapping, dma_buf: DmaBuf, at: int, size: int
    ) -> tuple[Any, int]:
        iova, (descriptor, offset) = mapping.address + at, dma_buf
        where = {"iova": iova, "fd": descriptor, "fd_offset": offset + at, "dmah": self._handle}
        return self._mr.MREx(self._nic.domain, size, _ACCESS, **where), iova

    def _at_offset(self, dma_buf: DmaBuf, at: int, size: int) -> tuple[Any, int]:
        offset = dma_buf.offset + at  # pyverbs makes this the iova too.
        return self._mr.DmaBufMR(
            self._nic.domain, size, _ACCESS, dma_buf.descriptor, offset
        ), offset

    def _by_pointer(self, mapping: Mapping, at: int, size: int) -> tuple[Any, int]:
        address = mapping.address + at
        return self._mr.MR(self._nic.domain, size, _ACCESS, address=address), address


def takes_dma_bufs(nic: Nic) -> bool:
    """Tries to register /dev/null. Any NIC refuses that, but one with no support says so first."""
    try:
        with open(os.devnull, "rb") as nothing, verbs.doing("register"):
            verbs.load().mr.DmaBufMR(nic.domain, 4096, _ACCESS, nothing.fileno()).close()
    except OSError as error:
        return error.errno not in (errno.EOPNOTSUPP, errno.EPROTONOSUPPORT)
    return True


def _refuse(reason: str, at: int, size: int) -> tuple[Any, int]:
    raise OSError(0, reason)
