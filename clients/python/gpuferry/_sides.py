"""Encode the two sides of a transfer, and find what they make it wait for in this process."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

from gpuferry._memory.held import HeldArrays
from gpuferry._memory.serving import ServingThread
from gpuferry._session.session import Session
from gpuferry._shared import compact
from gpuferry._streams import ordering, signals
from gpuferry.errors import InvalidRequest
from gpuferry.regions import BareToken, RegionBase
from gpuferry.selection import Selection

#: A token stands for all that it reaches.
Side: TypeAlias = Selection | str | Sequence[Selection | str]

_MOST_TEMPLATES = 4096


@dataclass(slots=True, frozen=True)
class Held:
    """Arrays of this process that a side lies in. Each transfer must check them."""

    arrays: HeldArrays
    #: The one part that the side touches, if there is just one.
    part: int | None
    #: What an error calls the side.
    what: str
    #: The side is the caller's own region, and not one opened by a token.
    own: bool

    @classmethod
    def of(cls, selection: Selection, what: str) -> "Held | None":
        region: RegionBase = selection.region  # type: ignore[assignment]
        arrays = region.held
        return cls(arrays, selection.only_part(), what, not region.token) if arrays else None


@dataclass(slots=True, weakref_slot=True)
class Template:
    """What all compact frames between two like selections share. It keeps no region alive."""

    #: As `compact.description` gives it.
    description: bytes
    origins: tuple[ordering.Origin, ...]
    idle_tests: Sequence[ordering.IdleTest]
    held: Sequence[Held]


def new_template(session: Session, putting: bool, ours: Any, theirs: Any) -> Template | None:
    """For two selections that both have `compact`, unless no compact frame can pair them."""
    region, other = ours.region, theirs.region
    (_, *near), (_, *far) = ours.compact[0], theirs.compact[0]
    if not (session.sends_compact_frames and is_plain(session, ours, theirs)):
        return None
    if len(near) == 1:
        sides = region.number, *near, other.number, *far
        fields = compact.PIECE_FIELDS.pack(compact.PIECE + putting, *sides)
    else:
        (form, width), (other_form, other_width) = near, far
        sides = region.number, other.number, len(form), width, len(other_form), other_width
        fields = compact.INDEXED_FIELDS.pack(compact.INDEXED + putting, *sides) + form + other_form
    if len(fields) + len(other.token_bytes) + 8 > compact.LONGEST_DESCRIPTION:
        return None
    source, destination = (ours, theirs) if putting else (theirs, ours)
    held = Held.of(source, "source"), Held.of(destination, "destination")
    origins = tuple({*region.origins, *other.origins})
    description = compact.description(fields, other.token_bytes)
    template = Template(description, origins, ordering.idle_tests(origins), [*filter(None, held)])
    return remember_template(session, (ours.compact[0], theirs.compact[0], putting), template)


def remember_template(session: Session, key: object, template: Template) -> Template:
    """The same template, which the session now has under this key."""
    if len(session.templates) >= _MOST_TEMPLATES:
        session.templates.clear()
    session.templates[key] = template
    return template


def prepared_template(
    session: Session, origins: tuple[ordering.Origin, ...], held: Sequence[Held]
) -> Template:
    """Prepared transfers that check the same things share one, which then stays in the CPU's cache.

    It has no description, since each of them has its own.
    """
    made = Template(b"", origins, ordering.idle_tests(origins), held)
    shared: Template = session.prepared_templates.setdefault((origins, *held), made)
    return shared


def is_plain(session: Session, ours: Any, theirs: Any) -> bool:
    """Whether one side is this client's own region, and the other one that it can name."""
    region, other = ours.region, theirs.region
    mine = region.session is session and not region.token
    return mine and bool(other.token or other.session is session)


def pieces_match(extent: Any, other: Any) -> bool:
    """Whether two `Compact` selections are pieces that can be paired. A span takes any dtype."""
    if not (isinstance(extent, tuple) and isinstance(other, tuple)):
        return False
    return extent == other or (extent[0] == other[0] and not (extent[1] and other[1]))


def selections_in(session: Session, side: Side, what: str) -> list[Selection]:
    found: list[Selection] = []
    for it in side if isinstance(side, list | tuple) else [side]:
        if isinstance(it, Selection):
            found.append(it)
        elif isinstance(it, str):
            found.append(BareToken(session, it))
        else:
            advice = "pass its token" if hasattr(it, "token") else "register an array first"
            raise InvalidRequest(
                f"{what}: must be a region, a selection, a token or a list of them, not a "
                f"{type(it).__name__}; {advice}"
            )
    return found


class Sides:
    """The base of a transfer, and of a prepared one. It owns nothing."""

    _session: Session
    #: How to find the GPU streams on which the caller may have queued work on its arrays.
    _origins: tuple[ordering.Origin, ...] = ()
    #: The serving threads of this process that must copy memory before the transfer can end.
    _serving_threads: frozenset[ServingThread] = frozenset()
    #: Signals for work that was already queued on its arrays when they were registered.
    _export_signals: tuple[signals.Signal, ...] = ()
    #: A side is a checkpoint, so a terminal shows its progress.
    _uses_files = False

    def _note_held(self, held: Held) -> None:
        """Check that a side's arrays have not moved, and note what the transfer must wait for."""
        arrays = held.arrays
        try:
            arrays.check(held.part)
        except InvalidRequest as error:
            raise InvalidRequest(f"{held.what} {error}") from None
        if arrays.serving_thread:
            self._serving_threads |= {arrays.serving_thread}
        if arrays.export_signals:
            given = signals.page().given
            arrays.export_signals = [it for it in arrays.export_signals if not given(it)]
            if held.own:
                self._export_signals += tuple(arrays.export_signals)

    def _note(self, selection: Selection, what: str) -> None:
        """`_note_held` for a selection, whose streams are noted too."""
        if held := Held.of(selection, what):
            self._note_held(held)
        if origins := selection.region.origins:  # type: ignore[attr-defined]
            self._origins = (*{*self._origins, *origins},)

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

    def _write(self, side: Side, messages: Any, what: str, noted: bool = False) -> int:
        """Encode one side into `messages`, and return an upper bound on its serialized size."""
        size = 0
        for selection in selections_in(self._session, side, what):
            region: RegionBase = selection.region  # type: ignore[assignment]
            if region.session is not self._session and not region.token:
                raise InvalidRequest(f"{what}: it is another client's region; open a token for it")
            size += selection.encode(messages.add())
            if region.is_files:
                self._uses_files = True
            if not noted:
                self._note(selection, what)
        return size
