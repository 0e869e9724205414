"""Plan for a token of another node that has not been opened, with no round trip of its own."""

from typing import TYPE_CHECKING

from gpuferryd.config.settings import Settings
from gpuferryd.core.clients.client import Client
from gpuferryd.core.memory.regions import RegionShape
from gpuferryd.core.memory.tokens import Tokens
from gpuferryd.core.planning.expected import (
    Expected,
    kinds_of,
    kinds_of_indexed,
    names_of,
    step_in_order,
)
from gpuferryd.core.planning.indexed import LARGEST_INDEXED, Indexed, IndexedPlans
from gpuferryd.core.planning.plan import RemotePlan, TransferSide
from gpuferryd.core.planning.planner import plan_target
from gpuferryd.core.planning.selection import Selection
from gpuferryd.core.transfers.remote_regions import RemoteRegions
from gpuferryd.core.transfers.transport import Network
from gpuferryd.runtime.checks import CheckBudget

if TYPE_CHECKING:
    from gpuferryd.core.transfers.submission import Checked


class UnopenedPlans:
    """The initiator's half of `planning/expected.py`. It owns nothing."""

    def __init__(
        self, settings: Settings, tokens: Tokens, network: Network, indexed: IndexedPlans
    ) -> None:
        self._settings, self._network, self._indexed = settings, network, indexed
        self._tokens = tokens

    def suits(self, client: Client, checked: "Checked") -> bool:
        """It takes both shapes to move tied parts once, and to skip those that one side lacks."""
        if len(checked.theirs) != 1:
            return False
        (ours,), (theirs,) = checked.ours, checked.theirs
        needs_both = ours.part is None and (ours.skips_missing or checked.own[0].shape.has_ties)
        if theirs.terms or theirs.spans or needs_both:
            return False
        token = theirs.token
        return not RemoteRegions.known(client, token) or self._tokens.guard.covers(token)

    def indexed_plan(
        self, address: str, putting: bool, shape: RegionShape, ours: Indexed, theirs: Selection
    ) -> RemotePlan | None:
        """Without the planner, if our side is small and has no ties. It must run on the loop."""
        is_whole = ours.form[0] < 0
        if not self._network.takes_expected(address) or (is_whole and shape.has_ties):
            return None
        side = self._indexed.for_target(shape, ours, not putting)
        if not side or side.nbytes > LARGEST_INDEXED:
            return None
        names = list(shape.by_name) if is_whole else ()
        return self._plan_of(
            address, putting, side, Expected(theirs, kinds_of_indexed(side), names)
        )

    def plan(self, checked: "Checked", budget: CheckBudget) -> RemotePlan:
        shape, selection = selected = checked.own[0].shape, checked.ours[0]
        name = "source" if checked.putting else "destination"
        kinds = None if selection.spans else kinds_of(name, selected, budget, ordered=True)
        step = step_in_order(selected, kinds)
        side = plan_target([shape], [step], not checked.putting, self._settings, budget)
        expected = Expected(checked.theirs[0], kinds, names_of(selected))
        return self._plan_of(checked.address, checked.putting, side, expected)

    def _plan_of(
        self, address: str, putting: bool, side: TransferSide, expected: Expected
    ) -> RemotePlan:
        steps, token = self._network.encode_expected(expected), expected.theirs.token
        return RemotePlan(address, putting, side, token, steps=steps, is_unopened=True)
