"""Keep our side of the transfers that another node has prepared."""

from gpuferryd.config.settings import Settings
from gpuferryd.core.transfers.plan_store import KeptPlan, PlanStore

# What a plan costs beside its tables, so that small ones count too.
_OVERHEAD = 4 << 10


class PeerPlans(PlanStore):
    """Owns one link's plans, within a budget, until the peer forgets them or the link ends."""

    def __init__(self, settings: Settings) -> None:
        super().__init__()
        self._room, self._costs = settings.client_queued_bytes // 4, dict[int, int]()

    def keep(self, number: int, plan: KeptPlan) -> bool:
        cost = plan.side.footprint + _OVERHEAD + sum(map(len, plan.tokens))
        if number in self.plans or cost > self._room:
            return False
        self._room -= cost
        self.plans[number], self._costs[number] = plan._replace(side=plan.side.simplified()), cost
        return True

    def forget(self, number: int) -> None:
        if self.plans.pop(number, None):
            self._room += self._costs.pop(number)

    def close(self) -> None:
        self.plans.clear()
        self._room = 0
