"""Launch a transfer straight from the ring, and do its bookkeeping while it runs.

This is for a transfer with no keywords, from a client that has no other copy running: one piece or
a few indices, within a GPU or put to another node, or a prepared transfer that has a replay.
Nothing else can happen on the loop between the checks, the launch and the rest.
"""

from collections.abc import Callable, Sequence
from functools import partial
from time import perf_counter
from typing import Any

from gpuferry._shared.compact import DESCRIBED
from gpuferry._shared.ring import FINISHED
from gpuferryd.api.local.news import LocalNews
from gpuferryd.api.local.ring.starters import RingStarters, Starter
from gpuferryd.core.clients.client import Client
from gpuferryd.core.memory.device import EarlyLaunch
from gpuferryd.core.memory.regions import Access
from gpuferryd.core.transfers.about import About
from gpuferryd.core.transfers.shortcuts import EarlyTemplate
from gpuferryd.core.transfers.submission import Transfers
from gpuferryd.core.transfers.transfer import Transfer


class EarlyLaunches:
    """What the starters of one client's ring share. It owns nothing."""

    def __init__(self, transfers: Transfers, client: Client, news: LocalNews) -> None:
        self._transfers, self._client, self._news = transfers, client, news
        #: The id of the last copy that became a transfer, and the value that its flag gets.
        self._followed = self._value = 0

    def may_start(self, ring: RingStarters, number: int, accesses: Sequence[Access]) -> bool:
        """Whether the id is new, the rights hold, and the client has no copy running.

        Its last transfer need not have been retired, since that can be done while this one runs.
        """
        client = self._client
        if client.farewell or self._transfers.refusal or not number or number in client.outcomes:
            return False
        for access in accesses:
            if access.ended or (access.expires and access.has_expired()):
                return False
        if not (running := client.transfers):
            return True
        has_copied = self._followed in running and ring.words[FINISHED] == self._value
        return has_copied and len(running) == 1 and number != self._followed

    def settle(
        self,
        ring: RingStarters,
        work: EarlyLaunch,
        number: int,
        value: int,
        nbytes: int,
        began: float,
        about: About,
    ) -> Transfer | None:
        """After a launch: report its success if that comes at once, or else make its transfer."""
        client, route = self._client, work.route
        ring.explain_flag(value, number, nbytes, route)
        ring.report_last()
        self._news.compact[number] = DESCRIBED
        if work.finish(ring.only_waits):
            if not work.sets_flag:
                ring.words[FINISHED] = value
            seconds = perf_counter() - began
            report = partial(
                client.succeeded, number, nbytes, seconds, route, 0.0, about, work.offer
            )
            ring.prefer_next_request(number, report)
            return None
        if work.sets_flag:
            self._followed, self._value = number, value
            ring.prefer_next_request(number, None)
        transfer = Transfer(client.flows, client, number)
        transfer.began, transfer.route, transfer.nbytes = began, route, nbytes
        transfer.about = about
        return transfer


class TemplateStarter(Starter):
    """For a template that has early work. It owns nothing."""

    def __init__(
        self,
        early: EarlyLaunches,
        template: EarlyTemplate,
        work: EarlyLaunch,
        unpack: Callable[[bytes, int], Sequence[Any]],
        about: About,
    ) -> None:
        """`unpack` gives the template's values."""
        self._early, self._template, self.work, self._unpack = early, template, work, unpack
        self._nbytes, self._about = 0, about

    def check(self, ring: RingStarters, number: int, values: bytes) -> bool:
        if not self._early.may_start(ring, number, self._template.accesses):
            return False
        self._nbytes = self._template.check(self._unpack(values, 0), ring.flag, number)
        return self._nbytes > 0

    def launched(self, ring: RingStarters, number: int, began: float) -> None:
        work, nbytes, about = self.work, self._nbytes, self._about
        if transfer := self._early.settle(ring, work, number, number, nbytes, began, about):
            transfer.use(self._template.accesses)
            follow(ring, work, transfer)


def follow(ring: RingStarters, work: EarlyLaunch, transfer: Transfer) -> None:
    work.follow(transfer)
    if not work.sets_flag:  # Then the transfer does, as it ends.
        transfer.flag = ring.flag
        ring.launched(transfer)
