"""Plan for a token of another node that has not been opened, with no round trip of its own."""

from typing import TYPE_CHECKING

from gpuferryd.config.settings import MIB, Settings
from gpuferryd.core.clients.client import Client
from gpuferryd.core.memory.tokens import is_lease
from gpuferryd.core.planning.expected import (
    Alike,
    Expected,
    kinds_of,
    kinds_of_indexed,
    names_of,
    step_in_order,
)
from gpuferryd.core.planning.indexed import Indexed, IndexedPlans
from gpuferryd.core.planning.plan import RemotePlan, TransferSide
from gpuferryd.core.planning.planner import plan_target
from gpuferryd.core.transfers.remote_regions import RemoteRegions
from gpuferryd.core.transfers.transport import Network
from gpuferryd.runtime.checks import CheckBudget

if TYPE_CHECKING:
    from gpuferryd.core.transfers.submission import Checked

#: Past this size it pays to let the planner merge neighbouring pieces.
LARGEST_INDEXED = 4 * MIB


class UnopenedPlans:
    """The initiator's half of `planning/expected.py`. It owns nothing."""

    def __init__(self, settings: Settings, network: Network, indexed: IndexedPlans) -> None:
        self._settings, self._network, self._indexed = settings, network, indexed

    @staticmethod
    def suits(client: Client, checked: "Checked") -> bool:
        """It takes both shapes to move tied parts once, and to skip those that one side lacks."""
        if len(checked.theirs) != 1:
            return False
        (ours,), (theirs,) = checked.ours, checked.theirs
        needs_both = ours.part is None and (ours.skips_missing or checked.own[0].shape.has_ties)
        if theirs.terms or theirs.spans or needs_both:
            return False
        return is_lease(theirs.token) or not RemoteRegions.known(client, theirs.token)

    def quick_plan(self, checked: "Checked") -> RemotePlan | None:
        """If our side is small and ends in an index array. It must run on the loop."""
        shape, indexed = checked.own[0].shape, Indexed.of(checked.ours[0])
        side = indexed and self._indexed.for_target(shape, indexed, not checked.putting)
        if not side or side.nbytes > LARGEST_INDEXED:
            return None
        return self._plan_of(checked, side, kinds_of_indexed(side))

    def plan(self, checked: "Checked", budget: CheckBudget) -> RemotePlan:
        shape, selection = selected = checked.own[0].shape, checked.ours[0]
        name = "source" if checked.putting else "destination"
        kinds = None if selection.spans else kinds_of(name, selected, budget, ordered=True)
        step = step_in_order(selected, kinds)
        side = plan_target([shape], [step], not checked.putting, self._settings, budget)
        return self._plan_of(checked, side, kinds)

    def _plan_of(
        self, checked: "Checked", side: TransferSide, kinds: list[Alike] | None
    ) -> RemotePlan:
        names, theirs = names_of((checked.own[0].shape, checked.ours[0])), checked.theirs[0]
        encoded = self._network.encode_expected(Expected(theirs, kinds, names))
        where = checked.address, checked.putting, side, theirs.token
        return RemotePlan(*where, steps=encoded, is_unopened=True)
