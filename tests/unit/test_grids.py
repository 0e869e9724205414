"""Strided plans in this process, where windows of any size and many cases are cheap."""

import math
from unittest import mock

import numpy as np
import pytest

from gpuferry._shared import host_grids
from gpuferry._shared.array_spec import checked_spec
from gpuferry.errors import InvalidRequest
from gpuferryd.config.settings import Settings
from gpuferryd.core.memory.device import Mapping
from gpuferryd.core.memory.regions import Part, RegionShape
from gpuferryd.core.planning.plan import ScatterList, Windows
from gpuferryd.core.planning.planner import plan_local
from gpuferryd.core.planning.selection import Selection
from gpuferryd.core.planning.views import Positions
from gpuferryd.devices.host import copy_scatter_lists
from gpuferryd.runtime.checks import CheckBudget
from tests.support.hardware import noise
from tests.support.layouts import random_indices, random_parts, random_shape, random_view

LIMITS = Settings(transports="tcp")
HOST = mock.NonCallableMock(["addressable", "takes_grids"], addressable=True, takes_grids=True)


def selected(data, views, index):
    mapping = Mapping(HOST, data.ctypes.data, data.nbytes)
    specs = [checked_spec(it.dtype, it.shape, it.strides) for it in views]
    parts = [
        Part(at, "", spec, mapping, view.offset, mapping.address)
        for at, (view, spec) in enumerate(zip(views, specs, strict=True))
    ]
    terms = [Positions(it) if isinstance(it, np.ndarray) else it for it in index]
    return [(RegionShape(parts), Selection(1, "", None, terms))]


def plan_of(source, destination):
    return plan_local(source, destination, LIMITS, CheckBudget(limit=math.inf))


@pytest.mark.parametrize("packed", [False, True], ids=["side to side", "through a buffer"])
def test_windows_that_end_anywhere_move_every_byte_once(packed, monkeypatch):
    monkeypatch.setattr(host_grids, "_TILE_BYTES", 3000)
    monkeypatch.setattr(host_grids, "_LARGE_ENTRY", 500)
    random = np.random.default_rng(packed)
    for _ in range(200):
        (sources, destinations), indices = random_parts(random, 2000), [(), ()]
        if len({it.shape for it in sources}) == 1 and random.random() < 0.5:
            indices = random_indices(random, sources[0].shape)
        data, out = noise(sources[-1].end, 1), np.zeros(destinations[-1].end, np.uint8)
        expected = out.copy()
        for read, written in zip(sources, destinations, strict=True):
            written.over(expected)[indices[1]] = read.over(data)[indices[0]]
        plan = plan_of(selected(data, sources, indices[0]), selected(out, destinations, indices[1]))
        size = plan.source.nbytes
        if packed:
            buffer = np.zeros(size, np.uint8)
            for side in plan.source, plan.destination:
                at, cut = buffer.ctypes.data, int(random.integers(size))
                for window in (0, cut), (cut, size):
                    for _, pieces in side.scatter_lists(*window, packing=random.random() < 0.8):
                        ends = pieces, ScatterList(at, pieces.size)
                        copy_scatter_lists(*(ends if side is plan.source else ends[::-1]))
                        at += pieces.size
        else:
            windows = Windows(plan, plan.segments[0])
            while windows.left:
                copy_scatter_lists(*windows.take(int(random.integers(1, size + 2))))
        assert np.array_equal(out, expected), (sources, destinations, indices)


def test_overlap_is_refused_exactly_when_a_byte_is_shared():
    random, refusals = np.random.default_rng(0), 0
    for _ in range(600):
        shape, count = random_shape(random, 600), random.integers(1, 3)
        # Every byte is spread out by a factor, so that views at other offsets fit between them.
        spread = int(random.choice([1, 4, 16]))
        views = [
            random_view(random, shape, "uint8", random.integers(900)) for _ in range(2 * count)
        ]
        views = [
            it._replace(
                offset=it.offset * spread + int(random.integers(spread)),
                strides=tuple(stride * spread for stride in it.strides),
            )
            for it in views
        ]
        indices = random_indices(random, shape) if random.random() < 0.4 else [(), ()]
        data = np.zeros((max(it.end for it in views) + 1) * spread, np.uint8)
        for view in views[:count]:
            view.over(data).view(np.uint8)[indices[0]] = 1
        for view in views[count:]:
            view.over(data).view(np.uint8)[indices[1]] += 1
        sides = selected(data, views[:count], indices[0]), selected(data, views[count:], indices[1])
        if data.max() > 1:
            refusals += 1
            with pytest.raises(InvalidRequest, match="overlaps"):
                plan_of(*sides)
        else:
            plan_of(*sides)
    assert 100 < refusals < 500
