"""Ask NVIDIA's driver what a client must know before every transfer, by way of ctypes.

CUDA's bindings make an object or look up an enum for each result. That adds from a tenth of a
microsecond to a whole one to each of these calls, which every small transfer makes.
"""

import ctypes
from collections.abc import Callable, Mapping
from typing import Any, TypeAlias

_LIBRARY = "libcuda.so.1"
# CU_POINTER_ATTRIBUTE_BUFFER_ID and CU_STREAM_CAPTURE_MODE_RELAXED.
_BUFFER_ID, _RELAXED = 7, 2
#: Room for one result: a pointer to pass, and a view to read it by.
_Room: TypeAlias = tuple[Any, memoryview]
# Making one takes a third as long as a call. A check takes its own out of this list, since any
# thread may be in the middle of another check, and even this one if a signal handler runs.
_spare_rooms: list[_Room] = []


def _new_room() -> _Room:
    word = ctypes.c_uint64()
    return ctypes.byref(word), memoryview(word).cast("B").cast("Q")


class Checks:
    """It owns nothing. Every function of the driver's returns 0 for success."""

    def __init__(self, contexts: Mapping[int, int]) -> None:
        """`contexts` has the handle of each primary context that is in use, by its GPU."""
        self._contexts = contexts
        # A call through the second keeps the GIL. That is quicker, but it is only for a call that
        # touches nothing but its own thread's state. Any other may wait for a lock of the driver's.
        self._may_block, self._never_blocks = ctypes.CDLL(_LIBRARY), ctypes.PyDLL(_LIBRARY)

    def buffer_probe(self, address: int) -> Callable[[], int]:
        get_attribute = self._may_block.cuPointerGetAttribute
        pointer = ctypes.c_void_p.from_param(address)  # Or ctypes would convert it for each call.

        def buffer_id() -> int:
            try:
                out, result = room = _spare_rooms.pop()
            except IndexError:
                out, result = room = _new_room()
            number = 0 if get_attribute(out, _BUFFER_ID, pointer) else result[0]
            _spare_rooms.append(room)
            return number

        return buffer_id

    def idle_test(self, ordinal: int) -> Callable[[int, bool], bool]:
        contexts, get_context = self._contexts, self._never_blocks.cuCtxGetCurrent
        exchange_mode = self._never_blocks.cuThreadExchangeStreamCaptureMode
        is_capturing, query = self._may_block.cuStreamIsCapturing, self._may_block.cuStreamQuery

        def is_idle(handle: int, or_busy: bool) -> bool:
            try:
                out, result = room = _spare_rooms.pop()
            except IndexError:
                out, result = room = _new_room()
            try:
                if get_context(out) or result[0] != contexts.get(ordinal):
                    return False
                # The other results are 32 bits wide, and leave the rest of the word as it is.
                stream, result[0] = ctypes.c_void_p(handle) if handle else None, 0
                if is_capturing(stream, out) or result[0]:
                    return False
                if or_busy:
                    return True
                # In any other mode, the query would spoil a graph that some thread is capturing.
                result[0] = _RELAXED
                if exchange_mode(out):
                    return False
                try:
                    return not query(stream)
                finally:
                    exchange_mode(out)
            finally:
                _spare_rooms.append(room)

        return is_idle
