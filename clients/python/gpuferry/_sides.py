"""Encode the two sides of a transfer, and find what they make it wait for in this process."""

from collections.abc import Sequence
from typing import Any, TypeAlias

from gpuferry._memory.serving import ServingThread
from gpuferry._session.session import Session
from gpuferry._shared import compact
from gpuferry._shared.array_spec import MOST_INDICES
from gpuferry._streams import ordering, signals
from gpuferry.errors import InvalidRequest
from gpuferry.regions import RegionBase
from gpuferry.selection import Selection

Side: TypeAlias = Selection | Sequence[Selection]

_pack_indexed = compact.INDEXED_FIELDS.pack
# Up to this many indices, one more copy takes less time than writing a frame in parts.
_JOINED_INDICES = 512
_NO_FIELDS = b"", ()


class Sides:
    """The base of a transfer, and of a prepared one. It owns nothing."""

    _session: Session
    #: How to find the GPU streams on which the caller may have queued work on its arrays.
    _origins: tuple[ordering.Origin, ...] = ()
    #: The serving threads of this process that must copy memory before the transfer can end.
    _serving_threads: frozenset[ServingThread] = frozenset()
    #: Signals for work that was already queued on its arrays when they were registered.
    _export_signals: tuple[signals.Signal, ...] = ()

    def _note_held(self, selection: Selection, what: str) -> None:
        """Check that a side's arrays have not moved, and note what the transfer must wait for."""
        region: RegionBase = selection.region  # type: ignore[assignment]
        if held := region.held:
            try:
                held.check(selection.only_part())
            except InvalidRequest as error:
                raise InvalidRequest(f"{what} {error}") from None
            if held.serving_thread:
                self._serving_threads |= {held.serving_thread}
            if held.export_signals and not region.token:
                held.export_signals = [
                    it for it in held.export_signals if not signals.page().given(it)
                ]
                self._export_signals += tuple(held.export_signals)

    def _ready(self, stream: Any) -> Sequence[signals.Signal]:
        """The signals that must be given before the transfer may begin.

        The caller's streams give them once the work that is queued on them now is done.
        """
        if self._session.connection.closed:
            return ()
        if stream is not None and stream is not False:
            busy = ordering.signals_after([ordering.resolve_stream(stream, self._origins)])
        elif self._origins:
            busy = ordering.signals_after(ordering.current_streams(self._origins), stream is None)
        else:
            return ()
        return (
            [*busy, *set(self._export_signals)]
            if self._export_signals and stream is not False
            else busy
        )

    def _as_indexed(
        self, ours: Selection, theirs: Selection
    ) -> tuple[bytes, Sequence[compact.Bytes]]:
        """The fields of a compact frame, if each side has an index array and the two match.

        Long arrays are returned apart, with what follows them, since joining would copy them.
        """
        if not (ours.indexed and theirs.indexed and self._session.all_compact_frames):
            return _NO_FIELDS
        (form, indices, width), (other_form, others, other_width) = ours.indexed, theirs.indexed
        count, other = len(indices) // width, theirs.region
        if count * other_width != len(others) or count > MOST_INDICES:
            return _NO_FIELDS
        if len(indices) + len(others) > self._session.most_compact_bytes:
            return _NO_FIELDS
        sizes = count, len(form), width, len(other_form), other_width
        head = _pack_indexed(ours.region.number, other.number, *sizes)
        if count > _JOINED_INDICES:
            return head + form + other_form, (indices, others, other.token_bytes)
        return b"".join((head, form, other_form, indices, others, other.token_bytes)), ()

    def _write(self, side: Side, messages: Any, what: str, noted: bool = False) -> int:
        """Encode one side into `messages`, and return an upper bound on its serialized size."""
        size = 0
        for selection in side if isinstance(side, list | tuple) else [side]:
            if not isinstance(selection, Selection):
                raise InvalidRequest(
                    f"{what}: must be a region, a selection or a list of them, not a "
                    f"{type(selection).__name__}; register an array first"
                )
            region: RegionBase = selection.region  # type: ignore[assignment]
            if region.session is not self._session and not region.token:
                raise InvalidRequest(f"{what}: it is another client's region; open a token for it")
            size += selection.encode(messages.add())
            if region.held and not noted:
                self._note_held(selection, what)
            if region.origins:
                self._origins = (*{*self._origins, *region.origins},)
        return size
