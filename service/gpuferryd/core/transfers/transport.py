"""What the core needs from the code that moves bytes."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Generic, NamedTuple, Protocol, TypeVar

from gpuferry._shared.array_spec import ArraySpec
from gpuferryd.core.clients.client import Client
from gpuferryd.core.memory.device import EarlyLaunch, Replay
from gpuferryd.core.planning.expected import Expected
from gpuferryd.core.planning.plan import RemotePlan, Runs
from gpuferryd.core.planning.selection import Step
from gpuferryd.core.transfers.transfer import Transfer
from gpuferryd.runtime.checks import CheckBudget


class AnyPlan(Protocol):
    """The little that the core reads from a plan, whichever transport it is for."""

    @property
    def footprint(self) -> int:
        """About how much of the daemon's memory the plan itself takes."""


P = TypeVar("P", bound=AnyPlan)


class Transport(ABC, Generic[P]):
    """Runs plans, in one of two ways, and records the route on the transfer.

    `start` is the fast path, for work that fits one step and needs no waiting. It uses callbacks,
    since a task costs more than a small copy does. Everything else goes through `prepare` and
    `run`, which are coroutines and move the bytes in windows.
    """

    def start(self, transfer: Transfer, plan: P) -> bool:
        """True if it has taken the transfer, and will call `end`. If not, no byte has moved."""
        return False

    async def keep(self, plan: P) -> P:
        """For a plan that will run many times: the same, with whatever makes it start sooner."""
        return plan

    async def record(self, client: Client, plan: P, flag: int, value: int) -> Replay | None:
        """For a plan from `keep` that is started often. Close the result before `drop`."""
        return None

    def drop(self, plan: P) -> None:
        """Undo `keep`. No transfer is running the plan."""

    @abstractmethod
    async def prepare(self, transfer: Transfer, plan: P) -> None:
        """Wait for whatever must come first. `start` is then tried once more.

        A transport may leave the transfer's preconditions for `run` to await.
        """

    async def run(self, transfer: Transfer, plan: P) -> None:
        """Move the plan in windows. The caller then ends the transfer.

        On return the bytes are visible, and however it ends the memory is quiet. A transport whose
        `start` never returns False need not implement this.
        """
        raise NotImplementedError


class InlinePut(EarlyLaunch):
    """Any of one client's small puts to another node that differ only in offsets or indices."""

    @abstractmethod
    def check(self, size: int, runs: Runs, where: int | bytes) -> bool:
        """The put is to read these runs, of which there are `INLINE_PAYLOAD_PIECES` at most.

        `where` is the other side's offset, or its indices.
        """

    def start(self, transfer: Transfer, runs: Runs, where: int | bytes) -> bool:
        """As `Transport.start`."""
        if begun := self.check(transfer.nbytes, runs, where) and self.launch():
            self.follow(transfer)
        return begun


class RemotePart(NamedTuple):
    """One array of a region on another node, as its owner describes it."""

    name: str
    spec: ArraySpec
    #: The position of the region's first part at the same address, which shows tied weights.
    alias: int
    #: "file" if it lies in one. Planning then keeps its pieces long.
    label: str = ""


class Network(Transport[RemotePlan]):
    """The way to other nodes, as the node that starts a transfer sees it."""

    #: The values of `transport=` that it accepts.
    names: Sequence[str]

    @abstractmethod
    def inline_put(self, like: RemotePlan, client: Client) -> InlinePut:
        """For small puts with no keywords, which need no plans of their own."""

    @abstractmethod
    async def parts_of(self, transfer: Transfer, address: str, token: str) -> list[RemotePart]:
        """Ask a token's owner what the token covers."""

    @abstractmethod
    async def allows(self, transfer: Transfer, address: str, token: str, writing: bool) -> bool:
        """Ask a token's owner whether it may be written to, or else read from."""

    @abstractmethod
    def takes_indexed(self, address: str) -> bool:
        """Whether the other node is known to understand `RemotePlan.indexed`."""

    @abstractmethod
    def takes_expected(self, address: str) -> bool:
        """Whether the other node is known to understand what `encode_expected` gives."""

    @abstractmethod
    async def link(self, transfer: Transfer, address: str, token: str) -> None:
        """Open a link, if there is none, and so learn what the other node takes."""

    @abstractmethod
    def encode_expected(self, expected: Expected) -> bytes:
        """In place of the steps. May run on any thread."""

    @abstractmethod
    def encode_steps(self, steps: Sequence[Step], budget: CheckBudget) -> bytes:
        """The other node's share of a plan, for `RemotePlan.steps`. May run on any thread."""
