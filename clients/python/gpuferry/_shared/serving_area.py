"""The layout of the memory through which an owner serves its daemon; see `local.proto`."""

SLOTS, SLOT_BYTES = 8, 4 << 20
# A byte for each slot, and then room, so that slots lie in whole huge pages.
_HEADER = 2 << 20
SIZE = _HEADER + SLOTS * SLOT_BYTES


def slot_offset(slot: int) -> int:
    return _HEADER + slot * SLOT_BYTES
