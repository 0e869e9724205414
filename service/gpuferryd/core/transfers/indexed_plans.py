"""Plan a transfer that has an index array on each side, from forms that are already known."""

from gpuferryd.core.memory.device import Gpu
from gpuferryd.core.memory.regions import RegionShape
from gpuferryd.core.planning.indexed import Forms, Indexed, IndexedSide
from gpuferryd.core.planning.plan import Plan

# Past this size it pays to let the planner merge neighbouring pieces for a copy engine or a NIC.
# Within a GPU one kernel moves any pieces at full speed, so there the size does not matter.
_LARGEST = 4 << 20


class IndexedPlans:
    """Owns the forms of all regions. Each method gives None if the planner has to decide."""

    def __init__(self, max_pieces: int) -> None:
        self._find, self._max_pieces = Forms().find, max_pieces

    def _side(self, shape: RegionShape, selection: Indexed) -> IndexedSide | None:
        """Its indices have not been checked."""
        _, _, key, indices, width = selection
        if not (indices and (form := shape.forms.get(key) or self._find(shape, key))):
            return None
        side = IndexedSide(form, indices, width)
        return side if side.pieces <= self._max_pieces else None

    def unchecked(
        self, read: RegionShape, source: Indexed, written: RegionShape, destination: Indexed
    ) -> tuple[IndexedSide, IndexedSide] | None:
        """Both sides on this node, which match and do not overlap if their indices are good."""
        reads, writes = self._side(read, source), self._side(written, destination)
        if not (reads and writes and reads.count == writes.count):
            return None
        if reads.device is not writes.device:
            if reads.nbytes > _LARGEST or reads.may_be_a_slice() or writes.may_be_a_slice():
                return None
        elif reads.nbytes > _LARGEST and not isinstance(reads.device, Gpu):
            return None
        return (reads, writes) if reads.form.can_copy_to(writes.form) else None

    @staticmethod
    def checked(reads: IndexedSide, writes: IndexedSide) -> Plan | None:
        """Takes what `unchecked` has given."""
        return Plan(reads, writes) if reads.is_valid(False) and writes.is_valid(True) else None

    def unchecked_remote(
        self, own: RegionShape, ours: Indexed, other: RegionShape, theirs: Indexed
    ) -> tuple[IndexedSide, IndexedSide] | None:
        """Our side and that on another node, which match if their indices are good."""
        near, far = self._side(own, ours), self._side(other, theirs)
        if not (near and far and near.count == far.count and near.nbytes <= _LARGEST):
            return None
        # Tied parts move only once, which the planner sees to.
        return (near, far) if near.form.disjoint and near.form.pairs_with(far.form) else None

    def for_target(self, shape: RegionShape, ours: Indexed, putting: bool) -> IndexedSide | None:
        """`putting` is as the other node sees it."""
        side = self._side(shape, ours)
        return side if side and side.form.disjoint and side.is_valid(putting) else None
