"""Attach with an identity, and Restore."""

import asyncio
import math
from collections.abc import Awaitable, Callable
from functools import partial
from typing import TypeVar

from gpuferry._shared.framing import MOST_RESTORED
from gpuferry.errors import Error, InvalidRequest, Unsupported
from gpuferry.v1 import ferry_pb2 as pb
from gpuferryd.api.tokens import rights_in
from gpuferryd.core.clients.client import Client
from gpuferryd.core.clients.node import Node, SetUp
from gpuferryd.core.restarts.identities import Identities, Identity
from gpuferryd.core.restarts.owner_waits import OwnerWaits
from gpuferryd.core.restarts.tokens import LastingTokens
from gpuferryd.runtime.checks import CheckBudget

T = TypeVar("T")

# For so long after a restart, a name's holder may be a little behind whoever asks for that name.
_RETURNING_SECONDS, _RETURNING_PERIOD = 5, 0.02


class RestartCalls:
    """As `Dispatch` wants them. It owns no state."""

    def __init__(
        self, node: Node, identities: Identities, waits: OwnerWaits, tokens: LastingTokens
    ) -> None:
        self._node, self._identities, self._waits, self._tokens = node, identities, waits, tokens
        #: Brings back a token that is a lease's, if the daemon has leases.
        self.restore_lease: Callable[[Client, pb.RestoredToken, CheckBudget], None] | None = None

    def identify(self, request: pb.AttachRequest) -> SetUp | None:
        if not request.HasField("identity"):
            return None
        former = (given := request.identity).former_addresses
        if not request.push or len(former) > 16 or any(len(it) > 260 for it in former):
            raise InvalidRequest("identity: needs push, and has at most 16 former addresses")
        identity = Identity(given.key, given.seconds, given.returning, frozenset(former))
        return partial(self._identities.arrive, identity)

    def restore(self, client: Client, request: pb.RestoreRequest) -> None:
        """A failure ends the client, which would otherwise count on tokens that are dead."""
        client.check_alive()
        try:
            self._restore(client, request)
        except Error as error:
            self._node.detach(client, type(error)(f"its tokens cannot be brought back: {error}"))
            raise

    def _restore(self, client: Client, request: pb.RestoreRequest) -> None:
        if not (isinstance(identity := client.naming, Identity) and identity.restoring):
            raise InvalidRequest("restore: only a client that is returning may call it")
        if len(request.tokens) > MOST_RESTORED:
            raise InvalidRequest(f"tokens: one call takes at most {MOST_RESTORED}")
        checks = CheckBudget(limit=math.inf)  # Later calls count on these, and so must wait.
        for it in request.tokens:
            if it.HasField("lease"):
                if not self.restore_lease:
                    raise Unsupported("this daemon has no leases")
                self.restore_lease(client, it, checks)
            elif region := client.regions.get(it.share.region):  # Unless it has been closed since.
                self._tokens.restore(client, identity, it.token, region, rights_in(it.share))
        if not request.more:
            self._tokens.restored(client, identity)

    def once_named(
        self, client: Client, is_named: Callable[[], bool], use: Callable[[], T]
    ) -> T | Awaitable[T]:
        """A client that has just come back may ask for a name before its holder has."""
        loop = self._node.poller.loop

        def may_yet_come() -> bool:
            return loop.time() < self._node.serving_since + _RETURNING_SECONDS and not is_named()

        async def wait_and_use() -> T:
            with client.stoppable_call() as call:
                # If the caller's time is up, the answer is that there is no such name.
                until, call.patience = loop.time() + call.patience, math.inf
                with self._waits.waiting(call, lambda: "name: it is not back"):
                    while may_yet_come() and loop.time() < until:
                        pause = asyncio.create_task(asyncio.sleep(_RETURNING_PERIOD))
                        await call.unless_stopped(pause)
            return use()

        has_returned = isinstance(client.naming, Identity) and client.naming.has_returned
        return wait_and_use() if has_returned and may_yet_come() else use()
