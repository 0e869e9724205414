"""Tell one publisher's subscribers what to fetch and what to read. It does no I/O.

The tracker alone decides when a buffer is overwritten, which is what keeps versions whole:

- A subscriber reads only buffers that are *pinned* for it, and those are not overwritten.
- A fetched chunk counts only if its source had not been given up by the time of the result.
- A member that falls silent may wake at any time. So no buffer that it may read is written again,
  and no buffer that it may write is read again.
"""

import itertools
import math
from collections import deque
from typing import NamedTuple, cast

from gpuferry.v1 import weights_pb2 as pb
from gpuferry.weights._layout import Layout, packed, unpacked
from gpuferry.weights._stores import Fill, Member, Slot, Store
from gpuferry.weights._swarm import Fetch, Holder, Swarm

#: A member is forgotten after so many silent seconds, if it wants a version and if it does not.
BUSY_SILENCE, IDLE_SILENCE = 10, 60
_VERSIONS_HELD = 2


class Encoding(NamedTuple):
    """Work for the publisher: the deltas between two of its snapshots."""

    base: Slot
    target: Slot
    swarm: Swarm


class Tracker:
    """Call it under one lock. After any change, `replies` gives what is to be sent."""

    def __init__(
        self, publisher: str, layout: Layout, place: tuple[str, str], sends_deltas: bool
    ) -> None:
        self._publisher, self._layout, self._sends_deltas = publisher, layout, sends_deltas
        self.numbers = itertools.count(1)
        #: The publisher's own snapshots.
        self.origin = Store(place, layout.all_boxes)
        self.members: dict[str, Member] = {}
        self._stores: dict[tuple[str, str], list[Store]] = {}
        self._swarms: dict[int, Swarm] = {}
        self._homes: dict[Holder, tuple[Store, Slot]] = {}
        self._orders: dict[Fetch, pb.FetchOrder] = {}
        self.published: deque[int] = deque(maxlen=16)
        self.encoding: Encoding | None = None
        #: The versions between which the origin's buffer of deltas is, or is being, encoded.
        self._delta_versions: tuple[int | None, int | None] = None, None
        # These dicts serve as ordered sets.
        self._to_advance: dict[Store, None] = {}
        self._to_tell: dict[Member, None] = {}

    # The publisher's side.

    def add_snapshot(self, number: int, token: str) -> Slot:
        self.origin.slots.append(slot := Slot(number, tokens={None: token}))
        self._to_tell |= self.origin.members
        return slot

    def take_snapshot(self) -> Slot | None:
        """Give up a snapshot for the next version to overwrite. None if a new one must be made."""
        if len(slots := self.origin.slots) < _VERSIONS_HELD:
            return None
        # Sparing the oldest version that is being fetched lets fetches finish, however fast the
        # trainer is.
        fetched = {it.fill.version for it in self._all_stores() if it.fill}
        spared = min(fetched & self.origin.versions, default=math.nan)
        slot = min(slots, key=lambda it: (bool(it.pins), it.version == spared, _age(it)))
        self._empty(slot)
        if slot.pins or slot.is_frozen:
            slots.remove(slot)
            return None
        return slot

    def publish(self, slot: Slot, version: int) -> None:
        layout = self._layout
        self._swarms[version] = Swarm(layout.chunk_boxes, layout.chunk_bytes, layout.all_boxes)
        self._settle(self.origin, slot, version, self._swarms[version].origin)
        self.published.append(version)
        self._to_advance |= dict.fromkeys([self.origin, *self._all_stores()])
        self._to_tell |= dict.fromkeys(self.members.values())

    def encoded(self, encoding: Encoding, chunk: int, token: str) -> None:
        if encoding is self.encoding:
            self.origin.deltas = self.origin.deltas or Slot(0, tokens={None: token})
            encoding.swarm.add_delta(chunk)

    def end_encoding(self, encoding: Encoding) -> None:
        """The chunks that have not been encoded by now travel whole."""
        if encoding is self.encoding:
            self.encoding = None
            encoding.swarm.promise_deltas(encoding.swarm.origin.deltas)

    # The subscribers' side.

    def hear(self, report: pb.Report, now: float) -> None:
        member, place = self.members.get(report.inbox), (report.node, report.device)
        if member and report.serial <= member.heard:
            return
        if member and (report.leaving or member.place != place):
            self.forget(member, is_quiet=report.leaving)
            member = None
        if report.leaving:
            return
        member = member or self._join(report.inbox, place, unpacked(report.boxes))
        member.heard, member.heard_at = report.serial, now
        if report.request != member.request:
            self._unpin(member)
            member.request, member.is_refused = report.request, False
            member.version = report.version if report.HasField("version") else None
        for store in member.stores:
            for slot in store.all_slots:
                if member not in slot.tokens and (token := report.tokens.get(slot.id)):
                    slot.tokens[member], slot.maker = token, None
                    self._to_tell |= store.members
            if store.fill and store.fill.member is member:
                for number in store.fill.orders.keys() & report.results.keys():
                    self._finish(store.fill, number, report.results[number], now)
            self._to_advance[store] = None
        self._to_tell[member] = None

    def _join(self, inbox: str, place: tuple[str, str], boxes: int) -> Member:
        member = self.members[inbox] = Member(inbox, place)
        (node, device), boxes = place, boxes & self._layout.all_boxes
        if node == self.origin.place[0] and device in ("", self.origin.place[1]):
            member.stores = [self.origin] if boxes else []
        else:
            stores = self._stores.setdefault(place := (node, device or "cpu"), [])
            # No box is in two stores of a node, so the node fetches each once.
            if rest := boxes & ~sum(it.boxes for it in stores):
                stores.append(Store(place, rest))
            member.stores = [it for it in stores if it.boxes & boxes]
        for store in member.stores:
            store.members[member] = None
        return member

    def forget(self, member: Member, is_quiet: bool = False) -> None:
        """Unless it `is_quiet`, it may yet use the buffers that it has been told to."""
        for slot in member.pins.values():
            slot.is_frozen |= not is_quiet
        self._unpin(member)
        del self.members[member.inbox]
        self._to_tell.pop(member, None)
        for store in member.stores:
            del store.members[member]
            if (fill := store.fill) and fill.member is member:
                self._drop_fill(store, fill, is_quiet)
            for slot in store.all_slots:
                slot.tokens.pop(member, None)
                if not slot.tokens and slot.maker in (member, None):
                    self._discard(store, slot)
            if store.members or store is self.origin:
                self._to_advance[store] = None
            else:
                self._stores[store.place].remove(store)
        self._stores = {place: stores for place, stores in self._stores.items() if stores}

    def _drop_fill(self, store: Store, fill: Fill, is_quiet: bool) -> None:
        fill.swarm.set_fetching(fill.holder, False)
        if fill.orders and not is_quiet:
            for slot in filter(None, (fill.target, fill.deltas)):
                self._discard(store, slot)
        for fetch in fill.orders.values():
            del self._orders[fetch]
            fill.swarm.abandon(fetch)
        store.fill = None

    def tell_again(self, member: Member) -> None:
        self._to_tell[member] = None

    def tick(self, now: float) -> None:
        for member in list(self.members.values()):
            has_orders = any(it.fill and it.fill.member is member for it in member.stores)
            is_busy = member.version is not None or has_orders
            if now - member.heard_at > (BUSY_SILENCE if is_busy else IDLE_SILENCE):
                self.forget(member)
        for swarm in self._swarms.values():
            swarm.tick(now)
        self._to_advance |= dict.fromkeys(it for it in self._all_stores() if it.fill)

    @property
    def is_busy(self) -> bool:
        return any(member.version is not None for member in self.members.values())

    # Stores.

    def _all_stores(self) -> list[Store]:
        return [store for stores in self._stores.values() for store in stores]

    def _unpin(self, member: Member) -> None:
        for store, slot in member.pins.items():
            slot.pins.discard(member)
            self._to_advance[store] = None
        member.pins = {}

    def _settle(self, store: Store, slot: Slot, version: int, holder: Holder) -> None:
        slot.version, slot.holder, self._homes[holder] = version, holder, (store, slot)

    def _empty(self, slot: Slot) -> None:
        """From now on, nothing that is read from it counts."""
        if self.encoding and slot in self.encoding[:2]:
            self.end_encoding(self.encoding)
        if slot.holder and slot.version is not None:
            (swarm := self._swarms[slot.version]).remove(slot.holder)
            del self._homes[slot.holder]
            if swarm.origin.is_removed and not swarm.relays:
                del self._swarms[slot.version]
        slot.version = slot.holder = None

    def _discard(self, store: Store, slot: Slot) -> None:
        if slot is store.deltas:
            self._forget_deltas(store)
            store.deltas = None
        elif slot in store.slots:
            self._empty(slot)
            store.slots.remove(slot)
        self._to_advance[store] = None
        self._to_tell |= store.members

    def _forget_deltas(self, store: Store) -> None:
        for slot in store.slots:
            if slot.holder and slot.version is not None:
                self._swarms[slot.version].forget_deltas(slot.holder)

    def _advance(self, store: Store) -> None:
        """Do all that has become possible in a store."""
        if fill := store.fill:
            self._advance_fill(store, fill)
        if store is not self.origin and store.members:
            maker = max(store.members, key=lambda it: it.heard_at)
            while len(store.slots) < _VERSIONS_HELD:
                store.slots.append(Slot(next(self.numbers), maker))
                self._to_tell[maker] = None
            if self._sends_deltas and not store.deltas:
                store.deltas = Slot(next(self.numbers), maker)
                self._to_tell[maker] = None
        for member in store.members:
            if member.version is not None and member.waits_at(store):
                self._serve(store, member, member.version)

    def _advance_fill(self, store: Store, fill: Fill) -> None:
        if fill.swarm.cannot_complete(fill.holder):
            for member in store.members:
                if member.version == fill.version:
                    self._refuse(member)
        is_wanted = fill.member.version == fill.version and fill.member.waits_at(store)
        if fill.holder.is_fetching and not (is_wanted and not fill.target.is_whole):
            fill.swarm.set_fetching(fill.holder, False)
        if not (fill.holder.is_fetching or fill.orders):
            store.fill = None

    def _serve(self, store: Store, member: Member, version: int) -> None:
        if slot := store.whole(version):
            if member in slot.tokens:
                slot.pins.add(member)
                member.pins[store], self._to_tell[member] = slot, None
        elif not self.published or version > self.published[-1]:
            pass
        elif store is self.origin or version not in self._swarms:
            self._refuse(member)
        elif store.is_full and not self.origin.whole(version):
            self._refuse(member)  # It may have pins elsewhere, for which the others are waiting.
        elif not store.fill and all(member in it.tokens for it in store.all_slots):
            self._start_fill(store, member, version)

    def _refuse(self, member: Member) -> None:
        self._unpin(member)
        member.is_refused, self._to_tell[member] = True, None

    def _start_fill(self, store: Store, member: Member, version: int) -> None:
        if not (free := [it for it in store.slots if not it.pins]):
            return
        target = min(free, key=lambda it: (it.version != version, it.is_whole, _age(it)))
        if target.is_frozen:
            self._discard(store, target)
            return
        base, swarm = self._base_for(store, version), self._swarms[version]
        self._forget_deltas(store)
        if target.version != version or not (holder := target.holder):
            self._empty(target)
            self._settle(store, target, version, holder := swarm.add(store.boxes))
        holder.takes_deltas = base is not None
        store.fill = Fill(member, version, swarm, holder, target, base, base and store.deltas)
        swarm.set_fetching(holder, True)

    def _base_for(self, store: Store, version: int) -> Slot | None:
        """The store's copy of a version from which there are, or will be, deltas to this one."""
        if not store.deltas:
            return None
        base_version, encoded_version = self._delta_versions
        if version == encoded_version:
            return store.whole(base_version)
        target, bases = self.origin.whole(version), self.origin.versions - {version}
        is_newer = encoded_version is None or version > encoded_version
        if not (target and is_newer and (shared := bases & store.versions)):
            return None
        self._forget_deltas(self.origin)
        base, swarm = self.origin.whole(base_version := shared.pop()), self._swarms[version]
        assert base
        self.encoding, self._delta_versions = Encoding(base, target, swarm), (base_version, version)
        swarm.promise_deltas(swarm.origin.chunks)
        return store.whole(base_version)

    # Orders and replies.

    def _order(self, fetch: Fetch) -> None:
        (source, slot), fill = self._homes[fetch.source], self._homes[fetch.target][0].fill
        assert fill
        order = self._orders[fetch] = pb.FetchOrder(
            id=next(self.numbers),
            chunk=fetch.chunk,
            target=fill.target.id,
            source=slot.token,
            source_boxes=packed(source.boxes),
            timeout=fetch.timeout,
        )
        if fetch.as_delta:
            order.source_deltas = cast(Slot, source.deltas).token
            order.deltas, order.base = cast(Slot, fill.deltas).id, cast(Slot, fill.base).id
        fill.orders[order.id], self._to_tell[fill.member] = fetch, None

    def _finish(self, fill: Fill, number: int, succeeded: bool, now: float) -> None:
        del self._orders[fetch := fill.orders.pop(number)]
        if not fill.swarm.finish(fetch, succeeded, now) and fill.base is fill.target:
            fill.swarm.forget_deltas(fill.holder)  # A wrong patch may have spoilt the base.

    def replies(self, now: float) -> list[tuple[Member, pb.Reply]]:
        while self._to_advance:
            stores, self._to_advance = self._to_advance, {}
            for store in stores:
                self._advance(store)
        for swarm in self._swarms.values():
            for fetch in swarm.assign(now):
                self._order(fetch)
        members, self._to_tell = self._to_tell, {}
        return [(member, self.reply_to(member)) for member in members]

    def reply_to(self, member: Member) -> pb.Reply:
        reply = pb.Reply(publisher=self._publisher, serial=next(self.numbers), heard=member.heard)
        reply.request, reply.gone = member.request, member.is_refused
        if member.stores:
            held = set.intersection(*(store.versions for store in member.stores))
            reply.versions.extend(held | self.origin.versions)
            reply.ready = len(member.pins) == len(member.stores)
            reply.pinned.extend(slot.id for slot in member.pins.values())
        elif self.published:  # It needs nothing of ours, except to know what we have published.
            reply.versions.extend(self.published)
            reply.ready = member.version in self.published
            reply.gone = (
                not reply.ready
                and member.version is not None
                and member.version < self.published[-1]
            )
        for store in member.stores:
            reply.blocked |= member.waits_at(store) and store.is_full and store is not self.origin
            pinned = [member.pins[store]] if store in member.pins else []
            for slot in {*(store.slots if store is self.origin else store.all_slots), *pinned}:
                if slot.tokens or slot.maker is member:
                    listed = reply.buffers.add(id=slot.id, boxes=packed(store.boxes))
                    listed.holds_deltas, listed.make = slot is store.deltas, slot.maker is member
            if store.fill and store.fill.member is member:
                reply.orders.extend(self._orders[it] for it in store.fill.orders.values())
        return reply


def _age(slot: Slot) -> float:
    """Sorts an empty slot first, and then the oldest version."""
    return -math.inf if slot.version is None else slot.version
