"""The scatter kernel as a Python loop."""

import ctypes
from bisect import bisect_right

from tests.support.standin.memory import reach

WORDS = 12


def scatter(gpu, words):
    size, at = words[10], 0
    read, write = locator(*words[:5]), locator(*words[5:10])
    while at < size:
        (source, readable), (destination, writable) = read(at), write(at)
        step = min(size - at, readable, writable)
        reach(gpu, source, step, by_copy_engine=False)
        reach(gpu, destination, step, by_copy_engine=False)
        ctypes.memmove(destination, source, step)
        at += step


def locator(table, rows, begin, width, scale):
    """Reads one side's parameters as scatter.cu documents them."""
    if not rows:
        return lambda at: (table + at, 1 << 62)
    words = ctypes.cast(table, ctypes.POINTER(ctypes.c_int64))
    kind = {2: ctypes.c_uint16, 4: ctypes.c_int32, 8: ctypes.c_int64}[width]
    offsets = ctypes.cast(table + 8 * (4 * rows + 1), ctypes.POINTER(kind))
    starts = words[: rows + 1]
    assert len(set(starts)) == len(starts), "an empty row"

    def locate(at):
        row = bisect_right(starts, at + begin) - 1
        address, length, first = (words[n * rows + 1 + row] for n in (1, 2, 3))
        piece, skip = divmod(at + begin - starts[row], length)
        return address + scale * offsets[first + piece] + skip, length - skip

    return locate
