"""Let a feature keep our side of transfers that another node says it will start again."""

from collections.abc import Sequence
from typing import NamedTuple

from gpuferryd.core.planning.plan import TransferSide


class KeptPlan(NamedTuple):
    """It is good for as long as its tokens."""

    side: TransferSide
    putting: bool
    tokens: Sequence[str]


class PlanStore:
    """For one link. This base keeps nothing, so each offer must bring its selections."""

    def __init__(self) -> None:
        #: By the number that the peer has given each.
        self.plans: dict[int, KeptPlan] = {}

    def keep(self, number: int, plan: KeptPlan) -> bool:
        """Whether it is now among `plans`."""
        return False

    def forget(self, number: int) -> None: ...

    def close(self) -> None:
        """The link has ended."""
