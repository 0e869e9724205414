"""Plan a transfer within this node, or this node's side of one between nodes."""

from collections.abc import Sequence
from weakref import WeakKeyDictionary

from gpuferry.v1 import memory_pb2 as pb
from gpuferry.v1 import peer_pb2
from gpuferryd.config.settings import Settings
from gpuferryd.core.memory.regions import RegionShape
from gpuferryd.core.planning.half import TransferSide
from gpuferryd.core.planning.pairing import Pairing, Selected
from gpuferryd.core.planning.plan import Plan
from gpuferryd.runtime.checks import CheckBudget

#: For each source, its last whole destination's number and the plan.
_WHOLE_PLANS: WeakKeyDictionary[RegionShape, tuple[int, Plan]] = WeakKeyDictionary()


def make_plan(
    sources: Sequence[Selected],
    destinations: Sequence[Selected],
    limits: Settings,
    budget: CheckBudget,
) -> Plan | None:
    """None if no byte is selected. Reads only what never changes, so it may run on a thread."""
    # Weights go whole, again and again, and their plan costs a tenth of their copy.
    if len(sources) == 1 and _whole(sources[0][1]) and _whole(destinations[0][1]):
        source, number = sources[0][0], destinations[0][0].number
        known = _WHOLE_PLANS.get(source)
        if known and known[0] == number:
            return known[1]
        plan = _make_plan(sources, destinations, limits, budget)
        if plan and plan.footprint < 1024 * len(source.parts):
            _WHOLE_PLANS[source] = number, plan
        return plan
    return _make_plan(sources, destinations, limits, budget)


def _whole(selection: pb.Selection) -> bool:
    return not (selection.index or selection.HasField("part") or selection.HasField("spans"))


def _make_plan(
    sources: Sequence[Selected],
    destinations: Sequence[Selected],
    limits: Settings,
    budget: CheckBudget,
) -> Plan | None:
    pairing = Pairing(limits, budget, len(sources))
    for number, (source, destination) in enumerate(zip(sources, destinations, strict=True)):
        pairing.add(number, source, destination)
    return pairing.finish()


def plan_offer(
    ours: Sequence[Selected],
    theirs: Sequence[Selected],
    offer: peer_pb2.Offer,
    limits: Settings,
    budget: CheckBudget,
) -> TransferSide:
    """Pair our side with one on another node, and write into `offer` how that one is laid out."""
    pairing = Pairing(limits, budget, len(ours))
    near, far = pairing.sides if offer.put else pairing.sides[::-1]
    del offer.steps[:]
    for number, pair in enumerate(zip(ours, theirs, strict=True)):
        far.journal, before = [], far.nbytes
        pairing.add(number, *(pair if offer.put else pair[::-1]))
        step = offer.steps.add()
        if far.nbytes == before:  # Empty, or a repeat: only its token is left to be checked.
            step.selection.token = pair[1][1].token
            continue
        step.selection.CopyFrom(pair[1][1])
        step.parts.extend([part.position for part, _ in far.journal])
        step.orders.extend([pattern.order for _, pattern in far.journal])
    return pairing.side(near)


def plan_answer(
    regions: Sequence[RegionShape], offer: peer_pb2.Offer, limits: Settings, budget: CheckBudget
) -> TransferSide:
    """Check and lay out our side of another node's offer."""
    pairing = Pairing(limits, budget, len(regions))
    side = pairing.sides[offer.put]
    for region, step in zip(regions, offer.steps, strict=True):
        pairing.add_step(side, region, step)
    return pairing.side(side)
