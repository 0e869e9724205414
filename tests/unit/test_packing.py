"""An index array travels in the narrowest packing that keeps each of its values."""

import numpy as np
import pytest

from gpuferry.selection import Part, Selectable
from gpuferry.v1 import memory_pb2 as pb

DTYPES = {"packed16": "<u2", "packed32": "<i4", "packed64": "<i8"}
#: The values on both sides of each packing's limits.
EDGES = {
    "packed16": [0, (1 << 16) - 1],
    "packed32": [-(1 << 31), -1, 1 << 16, (1 << 31) - 1],
    "packed64": [-(1 << 63), -(1 << 32), -(1 << 31) - 1, 1 << 31, 1 << 32, (1 << 63) - 1],
}


@pytest.mark.parametrize("step", [1, -2])
@pytest.mark.parametrize("dtype", ["i1", "i2", "i4", "i8", "u2", "u4", "u8", ">i4", ">i8"])
def test_one_extreme_value_decides_the_packing(dtype, step):
    region = Selectable((Part(None, "uint8", (8, 8), (8, 1), "cpu"),))
    limits = np.iinfo(dtype)
    for field, values in EDGES.items():
        for value in (it for it in values if limits.min <= it <= limits.max):
            index = np.ones(10_000, dtype)[::step]
            index[1234] = value
            region[index].encode(message := pb.Selection())
            sent = np.frombuffer(getattr(message.index[0].array, field), DTYPES[field])
            assert sent.tolist() == index.tolist(), value
