"""Plan a copy between two strided parts on one GPU from their array specs alone.

A model has hundreds of tensors but few layouts, and the planner takes longer than most of their
copies. Nothing here raises: whatever is unusual or wrong gives None, and the planner decides.
"""

from functools import cached_property, lru_cache

from gpuferry._shared.array_spec import ArraySpec
from gpuferry._shared.grids import Grid, common_bytes
from gpuferryd.core.memory.device import GPU_WINDOW, Gpu, Mapping
from gpuferryd.core.memory.regions import Part
from gpuferryd.core.planning.pairing import Selected
from gpuferryd.core.planning.plan import NO_ROWS, Layout, Plan, TransferSide
from gpuferryd.core.planning.planner import paired_patterns
from gpuferryd.core.planning.sides import is_faster_as_grid
from gpuferryd.core.planning.strided import Box, StridedLayout
from gpuferryd.core.planning.views import View


class GridSide(TransferSide):
    """A side that is one grid. It is cheap to make, and has a layout only if somebody asks."""

    device: Gpu

    def __init__(self, gpu: Gpu, mapping: Mapping, grid: Grid) -> None:
        self.device, self.devices, self.mappings = gpu, ((0, gpu),), (mapping,)
        self.box = box = Box(grid)
        self.nbytes, self.pieces = box.size, box.pieces

    @cached_property
    def layout(self) -> Layout:  # type: ignore[override]
        return StridedLayout(NO_ROWS, [(0, self.box.grid)])


def plan_whole_views(source: Selected, destination: Selected) -> Plan | None:
    """If each side is all of one part."""
    if not ((read := _only_part(source)) and (written := _only_part(destination))):
        return None
    by_name = source[1].part is None is destination[1].part and read.name and written.name
    if not isinstance(gpu := read.device, Gpu) or written.device is not gpu:
        return None
    if (by_name and read.name != written.name) or not (grids := _grids(read.spec, written.spec)):
        return None
    apart = read.alias - written.alias
    if written.spec.low - read.spec.high < apart < written.spec.high - read.spec.low:
        return None  # They may overlap.
    assert read.mapping
    assert written.mapping
    return Plan(
        GridSide(gpu, read.mapping, Grid(read.address, *grids[0][1:])),
        GridSide(gpu, written.mapping, Grid(written.address, *grids[1][1:])),
    )


def _only_part(selected: Selected) -> Part | None:
    (shape, selection), at = selected, selected[1].part
    parts = shape.parts if at is None else shape.parts[at : at + 1]
    return parts[0] if len(parts) == 1 and not (selection.terms or selection.spans) else None


@lru_cache(maxsize=1024)
def _grids(source: ArraySpec, destination: ArraySpec) -> tuple[Grid, Grid] | None:
    """At address 0, if the two match and one launch of the strided kernel is their best copy."""
    if (source.dtype, source.shape) != (destination.dtype, destination.shape):
        return None
    if destination.may_alias or not 0 < source.nbytes <= GPU_WINDOW:
        return None
    patterns = paired_patterns(View(0, source), View(0, destination), False)
    if not any(map(is_faster_as_grid, patterns)):
        return None
    grids = patterns[0].grid(), patterns[1].grid()
    return grids if common_bytes(*grids) == source.nbytes else None
