"""Prepare a strided transfer on the GPU that a caller keeps repeating.

No compact frame can describe such a transfer, and the general path takes ten times as long as a
small one's copy. A prepared transfer is started by a compact frame.
"""

from collections.abc import Hashable
from dataclasses import dataclass, replace
from typing import Any

from gpuferry._session.protocol import Pending
from gpuferry._session.session import Session
from gpuferry._shared.tokens import is_lease
from gpuferry._sides import Template, is_plain
from gpuferry.prepared import KEPT_KEYWORDS, PreparedBase
from gpuferry.selection import Selection

# Those with keywords are counted apart, since labels may be new at each step.
_MOST_PREPARED, _MOST_SEEN = 256, 4096


@dataclass(slots=True)
class _Hidden:
    """A prepared transfer that its caller knows nothing of."""

    prepared: PreparedBase
    #: The number of the caller's own region.
    region: int
    #: The Prepare call.
    call: Pending
    #: Set once that has succeeded.
    template: Template | None = None

    def accept(self) -> None:
        if not self.call.error:
            (prepared := self.prepared)._accept(self.call.value)
            if shared := prepared._template:
                self.template = replace(shared, description=prepared._description)


class Repeats:
    """Owns a client's hidden prepared transfers. Each lasts at least as long as its region."""

    def __init__(self, session: Session) -> None:
        self._seen: set[Hashable] = set()
        #: Those with no keywords, and those with some.
        self._tables: tuple[dict[Hashable, _Hidden], ...] = {}, {}
        for table in self._tables:  # They refer to the session, which refers to us.
            session.connection.run(session.connection.protocol.farewell.on_end, table.clear)

    def template(
        self, session: Session, putting: bool, source: Any, destination: Any, options: Any
    ) -> Template | None:
        """For the compact frame that starts this transfer, if it has been prepared."""
        if not (isinstance(source, Selection) and isinstance(destination, Selection)):
            return None
        forms = source.strided_form(), destination.strided_form()
        if None in forms or (keywords := _keywords_to_keep(options) if options else ()) is None:
            return None
        if known := self._tables[bool(keywords)].get(key := (forms, putting, keywords)):
            return known.template
        self._note(session, key, putting, (source, destination), dict(keywords))
        return None

    def _note(
        self, session: Session, key: Hashable, putting: bool, sides: tuple[Any, Any], options: Any
    ) -> None:
        ours, theirs = sides[:: 1 if putting else -1]
        mine, other, table = ours.region, theirs.region, self._tables[bool(options)]
        if not (mine.origins and session.welcome.prepares and session.sends_compact_frames):
            return
        if mine.is_files or other.is_files or is_lease(other.token):
            return
        if key not in self._seen:
            if len(self._seen) >= _MOST_SEEN:
                self._seen.clear()
            self._seen.add(key)
        elif is_plain(session, ours, theirs) and _has_room(session, table):
            prepared = PreparedBase(session, putting, *sides, options)
            prepared._sides = []  # They would keep a region's memory alive after its client ends.
            if call := prepared._send_call():
                hidden = table[key] = _Hidden(prepared, mine.number, call)
                session.connection.run(call.on_end, hidden.accept)


def _has_room(session: Session, table: dict[Hashable, _Hidden]) -> bool:
    """Only those of closed regions are given up, so no thread can be starting one."""
    for key, it in list(table.items()):
        if (it.template or it.call.error) and it.region not in session.connection.protocol.inboxes:
            table.pop(key, None)
            it.prepared._close()
    return len(table) < _MOST_PREPARED


def _keywords_to_keep(options: dict[str, Any]) -> tuple[tuple[str, Any], ...] | None:
    """All but `stream=False`, which is for each start. None if they cannot all be kept."""
    kept = []
    for name, value in options.items():
        if name in KEPT_KEYWORDS and isinstance(value, str | int | float | None):
            kept.append((name, value))
        elif name != "stream" or value is not False:
            return None
    return tuple(kept)
