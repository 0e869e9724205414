"""Ask NVIDIA's driver what a client must know before every transfer, by way of ctypes.

CUDA's bindings make an object or look up an enum for each result. That adds from a tenth of a
microsecond to a whole one to each of these calls, which every small transfer makes.
"""

import ctypes
from collections.abc import Callable, Mapping

_LIBRARY = "libcuda.so.1"
# CU_POINTER_ATTRIBUTE_BUFFER_ID and CU_STREAM_CAPTURE_MODE_RELAXED.
_BUFFER_ID, _RELAXED = 7, 2
# Room for one result. Each check makes its own, since any thread may be in the middle of another.
_Int, _Word = ctypes.c_int * 1, ctypes.c_uint64 * 1


class Checks:
    """It owns nothing. Every function of the driver's returns 0 for success."""

    def __init__(self, contexts: Mapping[int, int]) -> None:
        """`contexts` has the handle of each primary context that is in use, by its GPU."""
        self._contexts = contexts
        # A call through the second keeps the GIL. That is quicker, but it is only for a call that
        # touches nothing but its own thread's state. Any other may wait for a lock of the driver's.
        self._may_block, self._never_blocks = ctypes.CDLL(_LIBRARY), ctypes.PyDLL(_LIBRARY)

    def buffer_probe(self, address: int) -> Callable[[], int]:
        get_attribute, pointer = self._may_block.cuPointerGetAttribute, ctypes.c_uint64(address)

        def buffer_id() -> int:
            return 0 if get_attribute(number := _Word(), _BUFFER_ID, pointer) else number[0]

        return buffer_id

    def idle_test(self, ordinal: int) -> Callable[[int, bool], bool]:
        contexts, get_context = self._contexts, self._never_blocks.cuCtxGetCurrent
        exchange_mode = self._never_blocks.cuThreadExchangeStreamCaptureMode
        is_capturing, query = self._may_block.cuStreamIsCapturing, self._may_block.cuStreamQuery

        def is_idle(handle: int, or_busy: bool) -> bool:
            if get_context(context := _Word()) or context[0] != contexts.get(ordinal):
                return False
            stream = ctypes.c_void_p(handle) if handle else None
            if is_capturing(stream, result := _Int()) or result[0]:
                return False
            if or_busy:
                return True
            # In any other mode, the query would spoil a graph that some thread is capturing.
            result[0] = _RELAXED
            if exchange_mode(result):
                return False
            try:
                return not query(stream)
            finally:
                exchange_mode(result)

        return is_idle
