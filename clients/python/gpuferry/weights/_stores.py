"""What a tracker knows of its subscribers, and of the buffers on their nodes."""

from dataclasses import dataclass, field

from gpuferry.weights._swarm import Fetch, Holder, Swarm


@dataclass(eq=False)
class Member:
    """One subscriber."""

    inbox: str
    #: Its node and its device, as it has reported them.
    place: tuple[str, str]
    stores: list["Store"] = field(default_factory=list)
    #: The serial and the time of its latest report.
    heard: int = 0
    heard_at: float = 0.0
    request: int = 0
    #: The version that it wants, and whether that can no longer be had.
    version: int | None = None
    is_refused: bool = False
    pins: dict["Store", "Slot"] = field(default_factory=dict)

    def waits_at(self, store: "Store") -> bool:
        return self.version is not None and not self.is_refused and store not in self.pins


@dataclass(eq=False)
class Slot:
    """One buffer of a store."""

    id: int
    #: The member that is to allocate it, until some member has it mapped.
    maker: Member | None = None
    #: A token from each member that has it mapped. The publisher's own is under None.
    tokens: dict[Member | None, str] = field(default_factory=dict)
    #: The version that it has some or all of, and its place in that version's swarm.
    version: int | None = None
    holder: Holder | None = None
    pins: set[Member] = field(default_factory=set)
    #: A member that had it pinned has fallen silent. That member may still be reading it, so it
    #: is replaced instead of being overwritten.
    is_frozen: bool = False

    @property
    def is_whole(self) -> bool:
        return self.holder is not None and not (self.holder.lacks or self.holder.downloads)

    @property
    def token(self) -> str:
        return next(iter(self.tokens.values()))


@dataclass(eq=False)
class Fill:
    """A member's work of fetching one version into a store."""

    member: Member
    version: int
    swarm: Swarm
    holder: Holder
    target: Slot
    #: The slots with the version that deltas apply to, and for the deltas.
    base: Slot | None
    deltas: Slot | None
    #: By id, the fetches that the member has been ordered to make.
    orders: dict[int, Fetch] = field(default_factory=dict)


@dataclass(eq=False)
class Store:
    """Buffers for some boxes, which the subscribers on one node share: two versions, and deltas."""

    place: tuple[str, str]
    boxes: int
    slots: list[Slot] = field(default_factory=list)
    deltas: Slot | None = None
    #: A dict serves as an ordered set.
    members: dict[Member, None] = field(default_factory=dict)
    fill: Fill | None = None

    @property
    def all_slots(self) -> list[Slot]:
        return [*self.slots, self.deltas] if self.deltas else self.slots.copy()

    @property
    def is_full(self) -> bool:
        return all(it.pins for it in self.slots)

    def whole(self, version: int | None) -> Slot | None:
        return next((it for it in self.slots if it.version == version and it.is_whole), None)

    @property
    def versions(self) -> set[int]:
        return {it.version for it in self.slots if it.version is not None and it.is_whole}
