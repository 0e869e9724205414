"""The kernels of scatter.cu as Python loops. Each reads its parameters as that file documents."""

import ctypes
from bisect import bisect_right

import numpy as np

from tests.support.standin.memory import reach

FEW = 64
#: How many parameters each kernel has, and how many words each of those.
_PARAMETERS = {
    "scatter": (1, 23),
    "scatter_few": (1, 23 + 2 * FEW),
    "check": (1, 12),
    "piece": (1, 6),
    "long_piece": (1, 4),
    "store_word": (1, 2),
    "copy_grid": (1, 14 + 4 * 30),
    "released_scatter": (12, 1),
}
_KINDS = {2: ctypes.c_uint16, 4: ctypes.c_int32, 8: ctypes.c_int64}


def parameters(name, pointers):
    """Copy a launch's parameters as words, as the driver does when it queues the kernel."""
    count, words = _PARAMETERS[name]
    addresses = (ctypes.c_int64 * count).from_address(pointers)
    return [word for at in addresses for word in (ctypes.c_int64 * words).from_address(at)]


def array(gpu, address, count, width=8):
    assert address % width == 0, "a GPU faults on a misaligned load"
    reach(gpu, address, count * width, by_copy_engine=False)
    return (_KINDS[width] * count).from_address(address)


def scatter(gpu, words):
    size, _, refused, serial, finished, flag, value = words[16:23]
    if refused and array(gpu, refused, 1)[0] == serial:
        return
    read = locator(gpu, words[23 : 23 + FEW], *words[:8])
    write = locator(gpu, words[23 + FEW :], *words[8:16])
    at = 0
    while at < size:
        (source, readable), (destination, writable) = read(at), write(at)
        step = min(size - at, readable, writable)
        reach(gpu, source, step, by_copy_engine=False)
        reach(gpu, destination, step, by_copy_engine=False)
        ctypes.memmove(destination, source, step)
        at += step
    if flag:
        assert not size or array(gpu, finished, 1, 4)[0] == 0
        array(gpu, flag, 1)[0] = value


scatter_few = scatter


def piece(gpu, words):
    destination, source, size, *flag = words
    scatter(gpu, [source, *[0] * 7, destination, *[0] * 7, size, 0, 0, 0, *flag])


def long_piece(gpu, words):
    destination, source, count, _ = words
    assert not (destination | source) % 16, "a GPU faults on a misaligned load"
    piece(gpu, [destination, source, 16 * count, 0, 0, 0])


def store_word(gpu, words):
    array(gpu, words[0], 1)[0] = words[1]


def copy_grid(gpu, words):
    """In NumPy, since a grid may have millions of words."""
    finished, flag, value, tables, source, destination, word, count, rank, tiles = words[:10]
    turn_size, *turn_strides = words[10:13]
    if not tiles:
        return
    axes = [words[14 + 4 * at : 18 + 4 * at] for at in range(rank)]
    ends = []
    for side, address in enumerate((source, destination)):
        places = np.array([address])
        for packed, _, *steps in axes:
            size, step = packed & 0xFFFFFFFF, steps[side]
            if packed >> 48 + side & 1:
                offsets = np.ctypeslib.as_array(array(gpu, tables + 8 * step, size))
            else:
                offsets = np.arange(size) * step
            places = np.add.outer(offsets, places).ravel()
        assert len(places) == count
        places = np.add.outer(np.arange(turn_size or 1) * turn_strides[side], places).ravel()
        assert not (places % word).any(), "a GPU faults on a misaligned load"
        ends.append(_words_at(gpu, places, word))
    (values, reads), (out, writes) = ends
    out[writes] = values[reads]
    if flag:
        assert array(gpu, finished, 1, 4)[0] == 0
        array(gpu, flag, 1)[0] = value


def _words_at(gpu, places, word):
    """An array of words, and the position in it of each of these addresses."""
    low, high = int(places.min()), int(places.max())
    # Allocations are whole pages, but for their ends. So check the span within each page.
    ordered = np.sort(places)
    firsts = np.flatnonzero(np.diff(ordered >> 12, prepend=-1))
    lasts = np.append(firsts[1:], len(ordered)) - 1
    for first, last in zip(ordered[firsts].tolist(), ordered[lasts].tolist(), strict=True):
        reach(gpu, first, last + word - first, by_copy_engine=False)
    memory = (ctypes.c_char * (high + word - low)).from_address(low)
    return np.frombuffer(memory, f"V{word}"), (places - low) // word


def released_scatter(gpu, words):
    """Release 0.1's daemons run here too. Their kernel takes five words a side, and a size."""
    source, destination = ([*words[at : at + 5], 0, 0, 0] for at in (0, 5))
    scatter(gpu, [*source, *destination, words[10], *[0] * (6 + 2 * FEW)])


def locator(gpu, few, table, rows, begin, width, scale, length, count, indices):
    if not rows:
        return lambda at: (table + at, 1 << 62)
    if length:
        firsts = array(gpu, table, rows) if rows > 1 else [table]
        return indexed(
            firsts, array(gpu, indices, count, 4) if indices else few[:count], scale, length
        )
    words = array(gpu, table, 4 * rows + 1)
    offsets = ctypes.cast(table + 8 * (4 * rows + 1), ctypes.POINTER(_KINDS[width]))
    starts = words[: rows + 1]
    assert len(set(starts)) == len(starts), "an empty row"

    def locate(at):
        row = bisect_right(starts, at + begin) - 1
        address, length, first = (words[n * rows + 1 + row] for n in (1, 2, 3))
        piece, skip = divmod(at + begin - starts[row], length)
        return address + scale * offsets[first + piece] + skip, length - skip

    return locate


def indexed(firsts, indices, scale, length):
    def locate(at):
        piece, skip = divmod(at, length)
        row, piece = divmod(piece, len(indices))
        return firsts[row] + scale * indices[piece] + skip, length - skip

    return locate


def check(gpu, words):
    count, checked, stamps, serial, refused, verdict = words[6:]
    out, good = np.ctypeslib.as_array(array(gpu, checked, 2 * count, 4)).reshape(2, count), True
    for side, (address, width, limit) in enumerate((words[:3], words[3:6])):
        out[side] = given = np.ctypeslib.as_array(array(gpu, address, count, width))
        good &= bool(given.min() >= 0 and given.max() < limit)
    array(gpu, stamps, words[5], 4)
    if not good or len(np.unique(out[1])) < count:
        array(gpu, refused, 1)[0] = array(gpu, verdict, 1)[0] = serial
