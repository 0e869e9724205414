"""Check and plan a prepared transfer, and start it."""

import itertools
import logging
import math
from contextlib import ExitStack
from functools import partial
from time import perf_counter
from typing import Any

from gpuferry._shared.defaults import DEFAULT_TIMEOUT
from gpuferry.errors import Error, again
from gpuferryd.core.clients.client import Client
from gpuferryd.core.memory.tokens import Tokens
from gpuferryd.core.planning.indexed import FEW_INDICES, IndexedSide
from gpuferryd.core.planning.plan import Plan, RemotePlan
from gpuferryd.core.prepared.prepared import Decode, Prepared, PreparedTable, Unplanned
from gpuferryd.core.transfers.about import About
from gpuferryd.core.transfers.not_yet import once_known
from gpuferryd.core.transfers.request import Options
from gpuferryd.core.transfers.shortcuts import Template
from gpuferryd.core.transfers.submission import Checked, Ran, Transfers, note_size
from gpuferryd.core.transfers.transfer import Transfer
from gpuferryd.core.transfers.transport import Transport
from gpuferryd.runtime.poller import Poller

log = logging.getLogger(__name__)

# What one costs its client's budget beside its plan, so that small ones count too.
_OVERHEAD = 4 << 10


class PreparedTransfers:
    """Makes and starts prepared transfers. Each belongs to its client."""

    def __init__(self, poller: Poller, tokens: Tokens, transfers: Transfers) -> None:
        self._poller, self._tokens, self._transfers = poller, tokens, transfers
        self._numbers = itertools.count(1)

    async def prepare(self, client: Client, putting: bool, options: Options, decode: Decode) -> int:
        """Raises what a put or a get of the same sides would be refused with."""
        with client.stoppable_call() as planning:
            planning.began = perf_counter()
            try:
                prepared = await self._make(planning, putting, options, decode)
            except Error as error:
                if not error.not_started:
                    client.add_to_history(0, 0, planning.about, planning.outcome(error))
                raise
        number = client.naming.new_number(self._numbers)
        client.state(PreparedTable).planned[number] = prepared
        return number

    def restore(
        self,
        client: Client,
        number: int,
        putting: bool,
        options: Options,
        decode: Decode,
        size: int,
    ) -> None:
        """It can be started at once. Its request has `size` bytes."""
        client.check_alive()
        table = client.state(PreparedTable)
        client.naming.check_old_number(number, "prepared", table.planned, table.unplanned)
        budget, cost = client.budgets.queued_bytes, size + _OVERHEAD
        budget.take(cost)
        table.unplanned[number] = Unplanned(putting, options, decode, partial(budget.give, cost))
        self._poller.spawn(self._plan_again(client, number, table.unplanned[number]))

    async def _plan_again(self, client: Client, number: int, it: Unplanned) -> None:
        try:
            with client.stoppable_call() as planning:
                planning.patience = math.inf  # Nobody is waiting for an answer.
                prepared = await self._make(planning, it.putting, it.options, it.decode)
        except Error as error:
            log.debug("client %d cannot prepare a transfer again: %s", client.number, str(error))
            return
        if (table := client.state(PreparedTable)).unplanned.get(number) is it:
            table.unplanned.pop(number).release()
            table.planned[number] = prepared
        else:
            prepared.release()

    async def _make(
        self, planning: Transfer, putting: bool, options: Options, decode: Decode
    ) -> Prepared:
        transfers, client = self._transfers, planning.client
        planning.about = About(putting, options.label)
        # The timeout is for each start. Preparing may well take longer than one of those.
        transfers.apply(planning, options._replace(timeout=DEFAULT_TIMEOUT))
        sides = await transfers.run_check(planning, decode)
        check = partial(transfers.check_rights, planning, putting, *sides)
        checked = await once_known(planning, check)
        transport: Transport[Any] = transfers.network if checked.address else transfers.local
        note_size(planning, plan := await self._plan(planning, checked))
        with ExitStack() as held:
            held.enter_context(client.budgets.queued_bytes.held(plan.footprint + _OVERHEAD))
            plan = await transport.keep(plan)
            held.callback(transport.drop, plan)
            client.check_alive()
            planning.raise_if_stopped()
            guarded = {it.token for it in checked.theirs if self._tokens.guard.covers(it.token)}
            return Prepared(planning, checked, options, transport, plan, held.pop_all(), guarded)

    async def _plan(self, planning: Transfer, checked: Checked) -> Plan | RemotePlan:
        transfers, address = self._transfers, checked.address
        planning.start_timer()
        if not address:
            plan = transfers.quick_local_plan(checked) or await transfers.run_check(
                planning, partial(transfers.plan_local, checked)
            )
            plan.destination.check_writable()
            return plan
        for token in {selection.token for selection in checked.theirs}:
            if not await transfers.network.allows(planning, address, token, checked.putting):
                raise self._tokens.lacks_right(checked.putting, token)
        # A few indices travel in each offer, since the other node then needs no table for them.
        remote = transfers.quick_remote_plan(planning, checked)
        if not (remote and isinstance(it := remote.ours, IndexedSide) and it.count <= FEW_INDICES):
            remote = await transfers.plan_remote(planning, checked)
        if not checked.putting:
            remote.ours.check_writable()
        return remote

    def template(self, client: Client, number: int) -> Template:
        """What starts the prepared transfer that has this number, with the options that it has."""
        planned = (table := client.state(PreparedTable)).planned

        def start(transfer: Transfer, _: object) -> bool:
            prepared = planned.get(number) or table.find(number)
            transfer.about = prepared.about
            if prepared.has_options:
                self._transfers.apply(transfer, prepared.options)
            self.start(transfer, prepared)
            return True

        return start

    def start(self, transfer: Transfer, prepared: Prepared | Unplanned) -> None:
        """Like the `start_` methods of `Transfers`. The caller has applied the options."""
        if isinstance(prepared, Unplanned):
            transfer.flag = 0  # Its client cannot be told in advance which route it will take.
            self._transfers.spawn(transfer, self._start_plainly(transfer, prepared))
            return
        if prepared.guarded:
            self._tokens.guard.used(transfer, prepared.guarded)
            for token in () if prepared.address else prepared.guarded:
                self._tokens.allowing(token, prepared.putting, transfer)
        for access in prepared.accesses:
            if access.ended:
                raise again(access.ended)
        for token in prepared.expiring:
            self._tokens.find(token)
        prepared.run_by(transfer)
        transfer.skipped = prepared.skipped
        if prepared.address:
            self._transfers.check_remote(transfer, prepared.accesses, prepared.address)
        elif transfer.notification is not None:
            transfer.reserve_notification(prepared.others)
        if transfer.preconditions or not (prepared.shortcut and prepared.shortcut(transfer)):
            self._transfers.run(transfer, prepared.transport, prepared.plan)

    async def _start_plainly(self, transfer: Transfer, it: Unplanned) -> Ran:
        sides = await self._transfers.run_check(transfer, it.decode)
        transfer.raise_if_stopped()
        self._transfers.start_unawaited(transfer, it.putting, *sides)
        return Ran.HANDED_OVER
