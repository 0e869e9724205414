"""Find a compact frame for a transfer that is not simply two pieces or two index arrays."""

from dataclasses import replace
from typing import Any, TypeAlias, cast

from gpuferry._memory.held import held_arrays_for
from gpuferry._session.session import Session
from gpuferry._shared import compact
from gpuferry._shared.compact import Bytes
from gpuferry._shared.tokens import is_lease
from gpuferry._sides import Held, Template, new_template, remember_template
from gpuferry._streams import ordering
from gpuferry.selection import Selection

#: A template, the values of the caller's side, and those that follow them.
Frame: TypeAlias = tuple[Template, Bytes, Bytes]


def other_frame(
    session: Session, putting: bool, ours: Any, theirs: Any, options: Any
) -> Frame | None:
    """For a hand-off by lease or with a notification, or a strided transfer that repeats."""
    if not (isinstance(ours, Selection) and options.get("stream", False) is False):
        return None
    keywords = len(options) - ("stream" in options)
    if ours.compact and type(ours.compact[1]) is int:  # It has an index array.
        if type(theirs) is str and not keywords:
            template = _lease_template(session, putting, ours, theirs)
            return (template, ours.compact[2], theirs.encode()) if template else None
        if keywords == 1 and type(note := options.get("notify")) is bytes:
            return _notifying_frame(session, putting, ours, theirs, note)
        return None
    source, destination = (ours, theirs) if putting else (theirs, ours)
    template = session.repeats.template(session, putting, source, destination, options)
    return (template, b"", b"") if template else None


def _notifying_frame(
    session: Session, putting: bool, ours: Any, theirs: Any, note: bytes
) -> Frame | None:
    # This kind of frame came with leases, and so has no flag of its own in the welcome.
    if not (isinstance(theirs, Selection) and theirs.compact and session.welcome.leases):
        return None
    (common, count, values), (other_common, other_count, others) = ours.compact, theirs.compact
    if count != other_count or len(note) > compact.LONGEST_NOTE:
        return None
    if not (template := session.templates.get(key := (common, other_common, putting, "notify"))):
        if not (plain := new_template(session, putting, ours, theirs)):
            return None
        size, fields = plain.description[:2], plain.description[3:]
        description = size + bytes([compact.NOTIFYING + putting]) + fields
        template = remember_template(session, key, replace(plain, description=description))
    return template, values, b"".join((others, note, compact.NOTE_SIZE.pack(len(note))))


def _lease_template(session: Session, putting: bool, ours: Any, token: str) -> Template | None:
    """For an index array and a lease's token that has not been opened, if a frame can pair them."""
    if not (is_lease(token) and token.isascii() and token == token.strip()):
        return None
    if held_arrays_for(token):  # They are this process's own, and so must be checked too.
        return None
    if known := session.templates.get(key := (ours.compact[0], len(token), putting)):
        return cast(Template, known)
    region, (_, form, width) = ours.region, ours.compact[0]
    is_own = region.session is session and not region.token
    if not (session.sends_lease_frames and is_own):
        return None
    if len(token) > compact.LONGEST_DESCRIPTION:
        return None
    kind = compact.UNOPENED + putting
    fields = compact.UNOPENED_FIELDS.pack(kind, region.number, len(form), width, len(token))
    description, origins = compact.description(fields + form), region.origins
    held = [*filter(None, [Held.of(ours, "source" if putting else "destination")])]
    return remember_template(
        session, key, Template(description, origins, ordering.idle_tests(origins), held)
    )
