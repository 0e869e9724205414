"""Lay out the serving area, through which a client serves memory that the daemon cannot map.

`ShareWindowRequest` in `local.proto` describes how the two sides use it.
"""

SLOTS, SLOT_BYTES = 8, 4 << 20
# The header has one byte for each slot, which the daemon sets to withdraw that slot's order. It is
# padded to a huge page, so that the slots lie in whole huge pages.
_HEADER = 2 << 20
SIZE = _HEADER + SLOTS * SLOT_BYTES


def slot_offset(slot: int) -> int:
    return _HEADER + slot * SLOT_BYTES
