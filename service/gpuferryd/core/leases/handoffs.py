"""Start the usual hand-off in few steps: some blocks of a cache, to or from all of a lease.

Whatever is unusual or wrong takes the general way, which runs it or words its refusal.
"""

from gpuferry._shared.tokens import is_lease
from gpuferryd.core.leases.lease import Lease
from gpuferryd.core.memory.regions import Access
from gpuferryd.core.memory.tokens import Tokens
from gpuferryd.core.planning.indexed import Indexed
from gpuferryd.core.planning.plan import Plan
from gpuferryd.core.planning.selection import Selection
from gpuferryd.core.transfers.submission import Transfers, note_size
from gpuferryd.core.transfers.transfer import Transfer


class Handoffs:
    """Starts the transfers of compact frames that end in a lease's token. It owns nothing."""

    def __init__(self, tokens: Tokens, transfers: Transfers) -> None:
        self._tokens, self._transfers = tokens, transfers

    def start(self, transfer: Transfer, putting: bool, ours: Indexed, token: str) -> None:
        """For a transfer with no keywords. Like the `start_` methods of `Transfers`."""
        transfer.flag = 0  # A lease's owner must be told of its end before the sender is.
        if not self._start_quickly(transfer, putting, ours, token):
            self._transfers.start_unawaited(
                transfer, putting, [ours.selection()], [Selection(0, token)]
            )

    def _start_quickly(self, transfer: Transfer, putting: bool, ours: Indexed, token: str) -> bool:
        if not (region := transfer.client.regions.get(ours.region)):
            return False
        if isinstance(lease := self._tokens.guarded.get(token), Lease):
            return self._start_within(transfer, putting, region.own, ours, lease)
        return is_lease(token) and self._start_remote(transfer, putting, region.own, ours, token)

    def _start_within(
        self, transfer: Transfer, putting: bool, own: Access, ours: Indexed, lease: Lease
    ) -> bool:
        transfers, leased = self._transfers, lease.terms.side
        # A lease of one part is paired by a name that its side does not carry.
        if not (leased and transfers.local_allowed) or lease.terms.selection.part is not None:
            return False
        if not (side := transfers.indexed.for_target(own.shape, ours, not putting)):
            return False
        source, destination = (side, leased) if putting else (leased, side)
        if not transfers.indexed.match(source, destination):
            return False
        self._tokens.guard.used(transfer, (lease.token,))
        transfer.use((own, self._tokens.allowing(lease.token, putting, transfer)))
        note_size(transfer, plan := Plan(source, destination))
        transfers.run(transfer, transfers.local, plan)
        return True

    def _start_remote(
        self, transfer: Transfer, putting: bool, own: Access, ours: Indexed, token: str
    ) -> bool:
        transfers, theirs = self._transfers, Selection(0, token)
        if not (address := transfers.remote_address(transfer.client, token)):
            return False
        if not (plan := transfers.unopened.indexed_plan(address, putting, own.shape, ours, theirs)):
            return False
        self._tokens.guard.used(transfer, (token,))
        transfers.check_remote(transfer, (own,), address)
        note_size(transfer, plan)
        transfers.run(transfer, transfers.network, plan)
        return True
