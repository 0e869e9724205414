"""What the core needs from a transport."""

from typing import Protocol

from gpuferryd.core.device import Done, Mapping
from gpuferryd.core.plan import Plan
from gpuferryd.core.transfer import Transfer


class Transport(Protocol):
    """All calls record their routes on the transfer."""

    name: str

    def start_piece(
        self,
        transfer: Transfer,
        source: Mapping,
        read_at: int,
        destination: Mapping,
        write_at: int,
        done: Done,
    ) -> bool:
        """Move `transfer.nbytes` contiguous bytes if that takes no waiting, or return False."""

    def start_plan(self, transfer: Transfer, plan: Plan, done: Done) -> bool:
        """The same for a plan."""

    async def run(self, transfer: Transfer, plan: Plan) -> None:
        """Move a plan. On return the bytes are visible; however it ends, the memory is quiet."""
