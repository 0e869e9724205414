"""Prepare a strided transfer on the GPU that a caller keeps repeating.

No compact frame can describe such a transfer, and the general path takes ten times as long as a
small one's copy. A prepared transfer is started by a compact frame.
"""

from collections.abc import Hashable
from typing import Any

from gpuferry._session.session import Session
from gpuferry._shared.tokens import is_lease
from gpuferry._sides import is_plain
from gpuferry.prepared import KEPT_KEYWORDS, PreparedBase
from gpuferry.selection import Selection
from gpuferry.transfers import TransferBase

_MOST_PREPARED, _MOST_SEEN = 256, 4096


class Repeats:
    """Owns a client's hidden prepared transfers. Each lasts at least as long as its region."""

    def __init__(self, session: Session) -> None:
        self._seen: set[Hashable] = set()
        #: Each with the number of the caller's own region.
        self._prepared: dict[Hashable, tuple[PreparedBase, int]] = {}
        # They refer to the session, which refers to us.
        session.connection.run(session.connection.protocol.farewell.on_end, self._prepared.clear)

    def start(
        self, transfer: TransferBase, putting: bool, source: Any, destination: Any, options: Any
    ) -> bool:
        """Returns whether this has started the transfer."""
        if not (isinstance(source, Selection) and isinstance(destination, Selection)):
            return False
        forms = source.strided_form(), destination.strided_form()
        if None in forms or (keywords := _keywords_to_keep(options) if options else ()) is None:
            return False
        if not (known := self._prepared.get(key := (forms, putting, keywords))):
            self._note(transfer._session, key, putting, (source, destination), dict(keywords))
        elif known[0]._template:
            known[0]._start(type(transfer), None, options.get("stream"), transfer)
            return True
        return False

    def _note(
        self, session: Session, key: Hashable, putting: bool, sides: tuple[Any, Any], options: Any
    ) -> None:
        ours, theirs = sides[:: 1 if putting else -1]
        mine, other = ours.region, theirs.region
        if not (mine.origins and session.welcome.prepares and session.sends_compact_frames):
            return
        if mine.is_files or other.is_files or is_lease(other.token):
            return
        if key not in self._seen:
            if len(self._seen) >= _MOST_SEEN:
                self._seen.clear()
            self._seen.add(key)
        elif is_plain(session, ours, theirs) and self._has_room(session):
            prepared = PreparedBase(session, putting, *sides, options)
            prepared._sides = []  # They would keep a region's memory alive after its client ends.
            if call := prepared._send_call():
                self._prepared[key] = prepared, mine.number
                session.connection.run(
                    call.on_end, lambda: None if call.error else prepared._accept(call.value)
                )

    def _has_room(self, session: Session) -> bool:
        """Only those of closed regions are given up, so no thread can be starting one."""
        for key, (prepared, region) in list(self._prepared.items()):
            if prepared._template and region not in session.connection.protocol.inboxes:
                self._prepared.pop(key, None)
                prepared._close()
        return len(self._prepared) < _MOST_PREPARED


def _keywords_to_keep(options: dict[str, Any]) -> tuple[tuple[str, Any], ...] | None:
    """All but `stream`, which each start takes. None if a prepared transfer cannot keep them."""
    kept = tuple(it for it in options.items() if it[0] != "stream")
    fits = all(
        name in KEPT_KEYWORDS and isinstance(it, str | int | float | None) for name, it in kept
    )
    return kept if fits else None
