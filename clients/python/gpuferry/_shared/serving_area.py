"""Lay out the slots through which a client serves memory that the daemon cannot map.

`ShareWindowRequest` and `ShareSlotsRequest` in `local.proto` describe how the two sides use them.
"""

SLOTS, SLOT_BYTES = 8, 4 << 20
#: The most pieces in one order.
MOST_PIECES = 16_384
# The header has one byte for each slot, which the daemon sets to withdraw that slot's order. It is
# padded to a huge page, so that the slots lie in whole huge pages.
_HEADER = 2 << 20
SIZE = _HEADER + SLOTS * SLOT_BYTES
#: The daemon leaves the header alone from here on, so the client writes its kernel's table there.
TABLE_OFFSET = _HEADER // 2

#: The number of slots on a GPU. It is part of the protocol, and even: half are for each direction.
GPU_SLOTS = 4
#: The size that this client gives them, and tells the daemon. The two processes take turns on the
#: GPU for every window, so larger slots are faster, but they cost the application GPU memory.
GPU_SLOT_BYTES = 64 << 20
#: A client's numbers for its GPUs are below this.
MOST_GPUS = 256
#: The number of bytes at the start of the header that stand for slots.
ALL_SLOTS = SLOTS + GPU_SLOTS * MOST_GPUS
#: A client that can carry out orders with `axes` sets this byte of the header to 1.
TAKES_GRIDS_OFFSET = 2048


def slot_offset(slot: int) -> int:
    return _HEADER + slot * SLOT_BYTES


def first_gpu_slot(gpu: int) -> int:
    return SLOTS + GPU_SLOTS * gpu


def locate_gpu_slot(slot: int) -> tuple[int, int]:
    """A slot's GPU, and its position among the slots there."""
    return divmod(slot - SLOTS, GPU_SLOTS)
