"""Take a client's transfer through its steps: accept it, check its rights, plan it and run it."""

import asyncio
import enum
from collections.abc import Awaitable, Callable, Coroutine, Sequence
from functools import partial
from typing import Any, NamedTuple, TypeVar

from gpuferry.errors import Error, InvalidRequest, LimitExceeded, Unsupported, again
from gpuferryd.config.settings import Settings
from gpuferryd.core.clients.client import Client
from gpuferryd.core.memory.regions import Access, RegionShape
from gpuferryd.core.memory.tokens import Tokens
from gpuferryd.core.planning.indexed import Indexed, IndexedPlans, IndexedSide
from gpuferryd.core.planning.pairing import Selected
from gpuferryd.core.planning.plan import Plan, RemotePlan, checked_piece
from gpuferryd.core.planning.planner import (
    footprint,
    plan_initiator,
    plan_local,
)
from gpuferryd.core.planning.selection import Selection, one_span
from gpuferryd.core.planning.whole_views import plan_whole_views
from gpuferryd.core.transfers.about import About, Wait
from gpuferryd.core.transfers.not_yet import Delay, NotYet
from gpuferryd.core.transfers.plan_store import PlanStore
from gpuferryd.core.transfers.preconditions import Preconditions
from gpuferryd.core.transfers.remote_regions import RemoteRegions
from gpuferryd.core.transfers.request import Options, PieceRequest
from gpuferryd.core.transfers.transfer import Transfer
from gpuferryd.core.transfers.transport import Network, P, Transport
from gpuferryd.core.transfers.unopened import UnopenedPlans
from gpuferryd.runtime.budgets import WAIT_BYTES
from gpuferryd.runtime.checks import CheckBudget, LongChecks, TooLong
from gpuferryd.runtime.failures import as_error
from gpuferryd.runtime.poller import Poller

T = TypeVar("T")

_CHECK = Wait("check", "this node to check and plan it")


class Ran(enum.Enum):
    """How far a transfer's task has taken it."""

    #: The bytes have moved, and the task ends the transfer.
    MOVED = enum.auto()
    #: The transport's fast path has it, and will end it.
    HANDED_OVER = enum.auto()


class Checked(NamedTuple):
    """A request's selections, with the rights by which its caller reaches each."""

    putting: bool
    ours: Sequence[Selection]
    theirs: Sequence[Selection]
    own: Sequence[Access]
    #: Empty if the other side is on the node at `address`, which checks those rights itself.
    others: Sequence[Access]
    address: str
    #: For each of `others`: the shape to which its selection in `theirs` applies.
    shapes: Sequence[RegionShape] = ()

    def indexed(self) -> tuple[Indexed, Indexed] | None:
        """Our side and theirs, if each is one selection that ends in an index array."""
        if len(self.ours) != 1 or not (ours := Indexed.of(self.ours[0])):
            return None
        return (ours, theirs) if (theirs := Indexed.of(self.theirs[0])) else None


class Transfers:
    """The way in for every transfer. It keeps none of them: each belongs to its client.

    A caller uses `accept`, `apply` and then one of the `start_` methods. If a step after `accept`
    raises, the caller ends the transfer with that error. Otherwise the transfer will end by itself.
    """

    def __init__(
        self,
        settings: Settings,
        poller: Poller,
        checks: LongChecks,
        tokens: Tokens,
        local: Transport[Plan],
        network: Network,
        remote_regions: RemoteRegions,
    ) -> None:
        self._settings, self._poller, self._checks, self._tokens = settings, poller, checks, tokens
        self.local, self.network, self.remote_regions = local, network, remote_regions
        self.indexed = IndexedPlans(settings.max_pieces)
        self.unopened = UnopenedPlans(settings, tokens, network, self.indexed)
        #: Makes one for each link that another node opens.
        self.new_plan_store: Callable[[], PlanStore] = PlanStore
        #: Whether a transfer may have both sides on this node.
        self.local_allowed = "local" in settings.transports
        #: Why no new transfer is accepted. Set while the daemon drains.
        self.refusal: Error | None = None
        #: Why all transfers have been stopped. Set once it has drained.
        self.stopped: Error | None = None

    # Accept.

    def check_open(self) -> None:
        """Raise if the daemon is draining, and so takes no new work."""
        if self.refusal:
            raise again(self.refusal)

    def accept(self, client: Client, number: int, about: About) -> Transfer:
        """A new transfer, under a number that the client has not used."""
        transfer = Transfer(client.flows, client, number)
        transfer.about = about
        if refusal := client.farewell or self.refusal:
            transfer.end(refusal)
            raise again(refusal)
        return transfer

    @staticmethod
    def apply(transfer: Transfer, options: Options) -> None:
        transfer.timeout, transfer.priority = options.timeout, options.priority
        transfer.direct, transfer.transport = options.direct, options.transport
        transfer.notification = options.notification
        if options.after or options.ready or options.held:
            transfer.preconditions = Preconditions(transfer, options)

    # Check and plan.

    def remote_address(self, client: Client, token: str) -> str:
        """The address of the daemon that made a token, or "" for ours and for no token."""
        if not token or token in self._tokens.live:
            return ""
        return self._tokens.remote_address(token, client)

    def _start_later(
        self, transfer: Transfer, delay: Delay, size: int, start: Callable[[], None]
    ) -> None:
        """Call `start` again after that delay. It holds `size` bytes."""

        async def wait_and_start() -> Ran:
            await delay(transfer)
            transfer.raise_if_stopped()
            start()
            return Ran.HANDED_OVER

        transfer.flag = 0  # Its client cannot be told in advance which route it will take.
        transfer.charge(WAIT_BYTES + size)
        self.spawn(transfer, wait_and_start())

    def start_piece(
        self, transfer: Transfer, putting: bool, request: PieceRequest, token: str
    ) -> None:
        """One contiguous piece, which needs no NumPy. A `token` replaces the other region."""
        size, region, part, offset, other_region, other_part, other_offset = request
        may_be_remote = token and token not in self._tokens.live
        if may_be_remote and self._tokens.guard.covers(token):
            near = one_span(region, "", part, offset, size)
            far = one_span(0, token, other_part, other_offset, size)
            self.start_unawaited(transfer, putting, [near], [far])
            return
        client, transfer.about.pieces = transfer.client, 1
        own = (client.regions.get(region) or client.region(region)).own
        ours = checked_piece(own.shape, part, offset, size)
        transfer.nbytes = size
        if may_be_remote and (address := self._tokens.remote_address(token, client)):
            self.check_remote(transfer, (own,), address)
            plan = RemotePlan(address, putting, ours, token, other_part, other_offset)
            self.run(transfer, self.network, plan)
            return
        try:
            other = self._other(transfer, putting, other_region, token)
        except NotYet as not_yet:
            start = partial(self.start_piece, transfer, putting, request, token)
            self._start_later(transfer, not_yet.delay, 0, start)
            return
        theirs = checked_piece(other.shape, other_part, other_offset, size)
        if abs(ours.alias - theirs.alias) < size:
            pair = own.shape.parts[part], other.shape.parts[other_part]
            source, destination = pair if putting else pair[::-1]
            raise InvalidRequest(f"destination: {destination} overlaps the source's {source}")
        transfer.use((own, other))
        if transfer.transport or transfer.notification is not None or not self.local_allowed:
            self._check_local(transfer, (other,))
        self.run(transfer, self.local, Plan(ours, theirs) if putting else Plan(theirs, ours))

    def _other(self, transfer: Transfer, putting: bool, region: int, token: str) -> Access:
        if token:
            return self._tokens.allowing(token, putting, transfer)
        return transfer.client.region(region).own

    def start_indexed(
        self, transfer: Transfer, putting: bool, ours: Indexed, theirs: Indexed
    ) -> None:
        """An index array on each side, for a caller that only awaits the outcome. Never raises."""
        client, token = transfer.client, theirs.token
        transfer.route = None
        try:
            transfer.raise_if_stopped()
            address = self.remote_address(client, token)
            if address and not self._tokens.guard.covers(token):
                own = client.region(ours.region).own
                if plan := self._plan_indexed_remote(client, address, putting, own, ours, theirs):
                    self.check_remote(transfer, (own,), address)
                    note_size(transfer, plan)
                    self.run(transfer, self.network, plan)
                    return
            elif self._start_indexed_within(transfer, putting, ours, theirs):
                return
            self.start_unawaited(transfer, putting, [ours.selection()], [theirs.selection()])
        except Exception as error:
            transfer.end(as_error(error))

    def _start_indexed_within(
        self, transfer: Transfer, putting: bool, ours: Indexed, theirs: Indexed
    ) -> bool:
        """Needs no NumPy for a few indices. If anything is unusual or wrong it does nothing."""
        region = transfer.client.regions.get(ours.region)
        other = self._tokens.live.get(theirs.token)
        if not (region and other and (other.write if putting else other.read)) or other.expires:
            return False
        if not (plan := self.indexed.plan(putting, region.own.shape, ours, other.shape, theirs)):
            return False
        transfer.use((region.own, other))
        self._check_local(transfer, (other,))
        note_size(transfer, plan)
        self.run(transfer, self.local, plan)
        return True

    def start_unawaited(
        self,
        transfer: Transfer,
        putting: bool,
        ours: Sequence[Selection],
        theirs: Sequence[Selection],
    ) -> None:
        """`start_selections`, for a caller to whom a later refusal comes as the outcome."""
        if planned := self.start_selections(transfer, putting, ours, theirs):
            planned.cancel()

    def start_selections(
        self,
        transfer: Transfer,
        putting: bool,
        ours: Sequence[Selection],
        theirs: Sequence[Selection],
    ) -> "asyncio.Future[None] | None":
        """Pairs of selections. `ours` are the sources of a put, or the destinations of a get.

        If planning goes on in a thread, the result raises the refusal that it may yet end in.
        """
        try:
            checked = self.check_rights(transfer, putting, ours, theirs)
        except NotYet as not_yet:
            start = partial(self.start_unawaited, transfer, putting, ours, theirs)
            self._start_later(transfer, not_yet.delay, footprint([*ours, *theirs]), start)
            return None
        if checked.address:
            remote = self._quick_unopened_plan(transfer.client, checked)
            if remote := remote or self.quick_remote_plan(transfer, checked):
                note_size(transfer, remote)
                self.run(transfer, self.network, remote)
            else:
                transfer.charge(footprint([*ours, *theirs]))
                self.spawn(transfer, self._plan_and_run_remote(transfer, checked))
            return None
        planning = partial(self.plan_local, checked)
        try:
            plan = self.quick_local_plan(checked) or planning(CheckBudget())
        except TooLong:
            planned: asyncio.Future[None] = self._poller.loop.create_future()
            size = footprint([*ours, *theirs])
            self.spawn(transfer, self._plan_in_thread(transfer, planning, size, planned))
            return planned
        note_size(transfer, plan)
        self.run(transfer, self.local, plan)
        return None

    def check_rights(
        self,
        transfer: Transfer,
        putting: bool,
        ours: Sequence[Selection],
        theirs: Sequence[Selection],
    ) -> Checked:
        """From here on, revoking or closing what it names on this node stops the transfer."""
        client, guard = transfer.client, self._tokens.guard
        guarded: set[str] = set()
        for it in theirs:
            if guard.covers(it.token):
                guarded.add(it.token)
        if guarded:
            guard.used(transfer, guarded)
        if any(selection.token for selection in ours):
            side = "source of a put" if putting else "destination of a get"
            raise InvalidRequest(f"the {side} must be the caller's own region, not a token")
        own = [client.region(selection.region).own for selection in ours]
        addresses = {self.remote_address(client, it.token) for it in theirs}
        if len(addresses) > 1:
            raise Unsupported("one transfer cannot reach several nodes; start one for each")
        if addresses and (address := addresses.pop()):
            self.check_remote(transfer, own, address)
            return Checked(putting, ours, theirs, own, [], address)
        others = [self._other(transfer, putting, it.region, it.token) for it in theirs]
        transfer.use(own + others)
        self._check_local(transfer, others)
        selected = [access.select(it) for access, it in zip(others, theirs, strict=True)]
        if guarded:
            for access, it, mine in zip(others, theirs, _shaped(own, ours), strict=True):
                access.check_pairing(mine, it, putting)
        shapes, theirs = [shape for shape, _ in selected], [it for _, it in selected]
        return Checked(putting, ours, theirs, own, others, "", shapes)

    def plan_local(self, checked: Checked, budget: CheckBudget) -> Plan:
        sides = [
            _shaped(checked.own, checked.ours),
            [*zip(checked.shapes, checked.theirs, strict=True)],
        ]
        sources, destinations = sides if checked.putting else sides[::-1]
        return plan_local(sources, destinations, self._settings, budget)

    def quick_local_plan(self, checked: Checked) -> Plan | None:
        """Without the planner, if each side has one index array, or is all of a strided part."""
        if len(checked.ours) != 1:
            return None
        own, other = checked.own[0].shape, checked.shapes[0]
        if pair := checked.indexed():
            return self.indexed.plan(checked.putting, own, pair[0], other, pair[1])
        near, far = (own, checked.ours[0]), (other, checked.theirs[0])
        return plan_whole_views(near, far) if checked.putting else plan_whole_views(far, near)

    def quick_remote_plan(self, transfer: Transfer, checked: Checked) -> RemotePlan | None:
        """The same between nodes."""
        if not (pair := checked.indexed()):
            return None
        where = transfer.client, checked.address, checked.putting, checked.own[0]
        return self._plan_indexed_remote(*where, *pair)

    def _quick_unopened_plan(self, client: Client, checked: Checked) -> RemotePlan | None:
        if not (self.unopened.suits(client, checked) and (ours := Indexed.of(checked.ours[0]))):
            return None
        shape, theirs = checked.own[0].shape, checked.theirs[0]
        return self.unopened.indexed_plan(checked.address, checked.putting, shape, ours, theirs)

    def _plan_indexed_remote(
        self,
        client: Client,
        address: str,
        putting: bool,
        own: Access,
        ours: Indexed,
        theirs: Indexed,
    ) -> RemotePlan | None:
        """The other side is checked here too, so that the planner words any refusal."""
        sides = self.remote_sides(client, address, own, ours, theirs)
        if not (sides and sides[0].is_valid(not putting) and sides[1].is_valid(putting)):
            return None
        return RemotePlan(address, putting, sides[0], theirs.token, indexed=theirs)

    def remote_sides(
        self, client: Client, address: str, own: Access, ours: Indexed, theirs: Indexed
    ) -> tuple[IndexedSide, IndexedSide] | None:
        """Our side and theirs with their indices unchecked, if the other node takes an index."""
        shape = self.remote_regions.known(client, theirs.token)
        if not (shape and self.network.takes_indexed(address)):
            return None
        return self.indexed.unchecked_remote(own.shape, ours, shape, theirs)

    def _check_local(self, transfer: Transfer, others: Sequence[Access]) -> None:
        if not self.local_allowed:
            raise Unsupported("both sides are on this node, and local is not in --transports")
        if transfer.transport:
            _check_transport(transfer.transport, ("local",))
        transfer.reserve_notification(others)

    def check_remote(self, transfer: Transfer, own: Sequence[Access], address: str) -> None:
        """The other side's rights and bounds are for its owner's daemon to check."""
        transfer.about.peer = address
        transfer.use(own)
        if transfer.transport:
            _check_transport(transfer.transport, self.network.names)
        if len(transfer.notification or b"") > self._settings.max_notification_bytes:
            raise LimitExceeded("notify: it is longer than max_notification_bytes")

    async def _plan_in_thread(
        self,
        transfer: Transfer,
        planning: Callable[[CheckBudget], Plan],
        size: int,
        planned: "asyncio.Future[None]",
    ) -> Ran:
        try:
            plan = await self.check_in_thread(transfer, planning, size)
        except Exception as error:
            refusal = as_error(error)
            if not planned.done():  # It is cancelled if its caller hangs up.
                planned.set_exception(again(refusal))
            raise again(refusal) from None
        if not planned.done():
            planned.set_result(None)
        note_size(transfer, plan)
        return await self.run_when_ready(transfer, self.local, plan)

    async def plan_remote(self, transfer: Transfer, checked: Checked) -> RemotePlan:
        address, putting, token = checked.address, checked.putting, checked.theirs[0].token
        ours = _shaped(checked.own, checked.ours)
        others = tuple({selection.token for selection in checked.theirs} - {token})
        theirs = await self.remote_regions.selected(transfer, address, checked.theirs)

        def planning(budget: CheckBudget) -> RemotePlan:
            side, steps, skipped = plan_initiator(ours, theirs, putting, self._settings, budget)
            encoded = self.network.encode_steps(steps, budget)
            plan = RemotePlan(address, putting, side, token, steps=encoded)
            return plan._replace(other_tokens=others, skipped=skipped)

        return await self.run_check(transfer, planning)

    async def _plan_and_run_remote(self, transfer: Transfer, checked: Checked) -> Ran:
        if unopened := self.unopened.suits(transfer.client, checked):
            await self.network.link(transfer, checked.address, checked.theirs[0].token)
        if unopened and self.network.takes_expected(checked.address):
            plan = await self.run_check(transfer, partial(self.unopened.plan, checked))
        else:
            plan = await self.plan_remote(transfer, checked)
        note_size(transfer, plan)
        return await self.run_when_ready(transfer, self.network, plan)

    async def run_check(self, transfer: Transfer, check: Callable[[CheckBudget], T]) -> T:
        """On the loop, or with `check_in_thread` if it turns out to be long."""
        try:
            return check(CheckBudget())
        except TooLong:
            pass
        return await self.check_in_thread(transfer, check, 0)

    async def check_in_thread(
        self, transfer: Transfer, check: Callable[[CheckBudget], T], size: int
    ) -> T:
        """A client's long checks take turns, and each is charged its request's `size` meanwhile."""
        transfer.start_timer()
        with transfer.client.budgets.queued_bytes.held(size), transfer.waiting(_CHECK):
            async with transfer.client.check_turn.lend(transfer, 1):
                result = await self._checks.run_on_thread(check, transfer.raise_if_stopped)
        # Queue time runs until the first byte moves, so this turn must not stop that clock.
        transfer.queued = 0.0
        return result

    # Run.

    def run(self, transfer: Transfer, transport: Transport[P], plan: P) -> None:
        """Take the transport's fast path if nothing has to be waited for, and else start a task."""
        if transfer.preconditions or not transport.start(transfer, plan):
            self.spawn(transfer, self.run_when_ready(transfer, transport, plan))

    @staticmethod
    async def run_when_ready(transfer: Transfer, transport: Transport[P], plan: P) -> Ran:
        if not transfer.plan_owner:
            transfer.charge(plan.footprint)
        await transport.prepare(transfer, plan)
        if not transfer.preconditions:
            transfer.note_turn()
            if transport.start(transfer, plan):
                return Ran.HANDED_OVER
            transfer.queued = 0.0  # Its first window may have to queue still.
        await transport.run(transfer, plan)
        return Ran.MOVED

    def spawn(self, transfer: Transfer, work: Coroutine[Any, Any, Ran]) -> None:
        """Give a transfer its task. `work` finishes with `run_when_ready`, or raises."""
        transfer.start_timer()
        self._poller.spawn(_see_to_the_end(transfer, work))


async def _see_to_the_end(transfer: Transfer, work: Awaitable[Ran]) -> None:
    ran, failure = None, None
    try:
        ran = await work
    except Exception as error:
        failure = as_error(error)
    if ran is not Ran.HANDED_OVER:
        transfer.end(failure)
    transfer.client.outbox.flush()


def note_size(transfer: Transfer, plan: Plan | RemotePlan) -> None:
    if plan.skipped:
        transfer.skipped = plan.skipped
    if isinstance(plan, Plan):
        transfer.nbytes = plan.source.nbytes
        transfer.about.pieces = max(plan.source.pieces, plan.destination.pieces)
    else:
        transfer.nbytes, transfer.about.pieces = plan.ours.nbytes, plan.ours.pieces


def _shaped(accesses: Sequence[Access], selections: Sequence[Selection]) -> list[Selected]:
    return [(access.shape, it) for access, it in zip(accesses, selections, strict=True)]


def _check_transport(wanted: str, usable: Sequence[str]) -> None:
    if wanted not in usable:
        names = " or ".join(usable)
        raise Unsupported(f"transport: {wanted} cannot be used here; only {names} can")
