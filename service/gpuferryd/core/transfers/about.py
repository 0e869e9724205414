"""What listings, logs and timeouts say about a transfer, apart from its outcome."""

from dataclasses import dataclass
from typing import Literal, NamedTuple, TypeAlias, get_args

from gpuferry.errors import InvalidRequest

LONGEST_LABEL = 256

#: They label a metric, so the list is fixed. If a transfer waits for several, the first is named.
WaitKind: TypeAlias = Literal[
    "earlier", "start", "stream", "restart", "check", "owner", "disk", "peer", "turn", "copy"
]
WAIT_KINDS: tuple[WaitKind, ...] = get_args(WaitKind)


class Wait(NamedTuple):
    """Something that a transfer is waiting for."""

    kind: WaitKind
    #: It completes the words "waiting for".
    text: str


@dataclass(slots=True, eq=False)
class ClientRecord:
    """The little that is kept of a client while its transfers are listed."""

    number: int
    name: str
    tenant: str
    #: Of the transfers that other nodes have started on its regions.
    served_bytes: int = 0
    served_errors: int = 0

    def __str__(self) -> str:
        return f"client {self.number} ({self.name!r})"


@dataclass(slots=True, eq=False)
class About:
    """Filled in as a transfer is checked. All transfers of one template share one."""

    #: None if its request could not be read.
    putting: bool | None = None
    label: str = ""
    pieces: int = 0
    #: The address of the other node, if it has one.
    peer: str = ""
    #: That node has started it.
    served: bool = False
    #: If so: the client whose region it uses, once its token is known to be good.
    owner: ClientRecord | None = None

    @property
    def direction(self) -> str:
        return {True: "put", False: "get", None: ""}[self.putting]


def checked_label(label: str) -> str:
    if len(label) > LONGEST_LABEL:
        raise InvalidRequest(f"label: has {len(label)} characters; at most {LONGEST_LABEL} work")
    return label
