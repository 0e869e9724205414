"""Large messages from clients and peers: one budget for all, from first byte to the check's end."""

import asyncio
from contextlib import ExitStack
from functools import partial
from typing import TypeVar

from google.protobuf.message import DecodeError, Message

from gpuferry import errors
from gpuferry._shared.framing import LARGE_FRAME, LargeFrame
from gpuferry.errors import DeadlineExceeded, Error, InvalidRequest, LimitExceeded
from gpuferryd.config.settings import Settings
from gpuferryd.runtime.budgets import Budget
from gpuferryd.runtime.checks import LongChecks
from gpuferryd.runtime.scanning import decoded_size

M = TypeVar("M", bound=Message)

_HEAD_BYTES = 64


class LargeMessages:
    """The memory that large messages take in the whole daemon.

    When it is full, the largest message that is still arriving is refused. So a sender that
    stalls or floods loses its own message, and nobody waits for room.
    """

    def __init__(self, settings: Settings, checks: LongChecks) -> None:
        self.settings, self.checks = settings, checks
        # One message of the largest size must fit, beside its decoded form.
        self.limit = max(settings.inbound_bytes, 3 * settings.max_message_bytes)
        self.budget = Budget("inbound_bytes", self.limit)
        self.arriving: set[LargeMessage] = set()

    def make_room(self, size: int) -> None:
        while self.budget.used + size > self.limit and self.arriving:
            largest = max(self.arriving, key=lambda message: len(message.data))
            reason = f"inbound_bytes is {self.limit}, and this was the largest request to arrive"
            largest.refuse(LimitExceeded(reason))

    async def decode(self, kind: type[M], data: bytes, sender: Budget | None, held: ExitStack) -> M:
        """A message that gRPC has collected. Its memory is charged until `held` closes."""
        try:
            if len(data) <= LARGE_FRAME:
                if sender:
                    held.enter_context(sender.held(len(data)))
                return kind.FromString(data)
            held.callback((message := LargeMessage(self, sender, 0)).close)
            self.arriving.discard(message)
            if message.charge(len(data)):
                message.data = data  # type: ignore[assignment]
            return await message.decoded(kind)
        except DecodeError:
            raise InvalidRequest(f"the message is not a {kind.DESCRIPTOR.full_name}") from None


class LargeMessage(LargeFrame):
    """One large message. It is charged to `inbound_bytes` and to its sender until `close`.

    Once it is refused its bytes are skipped, so that its sender's later messages still work.
    """

    def __init__(self, large_messages: LargeMessages, sender: Budget | None, size: int) -> None:
        super().__init__(size)
        self._large_messages, self._sender, self._charged = large_messages, sender, 0
        #: Its first bytes, which say whom to tell of a refusal.
        self.head = b""
        self._refusal: Error | None = None
        large_messages.arriving.add(self)
        seconds = large_messages.settings.message_timeout
        late = DeadlineExceeded(f"a request took more than message_timeout ({seconds:g} s) to send")
        self._timer = asyncio.get_running_loop().call_later(seconds, self._expire, late)

    def add(self, data: memoryview) -> None:
        self.head += data[: _HEAD_BYTES - len(self.head)]
        self.missing -= len(data)
        if self.charge(len(data)):
            try:
                self.data += data
            except MemoryError:
                self.refuse(LimitExceeded("the daemon is out of memory"))
        if not self.missing:
            self._large_messages.arriving.discard(self)

    def whole(self) -> "LargeMessage":
        return self

    def charge(self, size: int) -> bool:
        """False if the message has been refused, now or before."""
        if not self._refusal:
            self._large_messages.make_room(size)
        if self._refusal:
            return False
        try:
            self._large_messages.budget.take(size)
        except LimitExceeded as error:
            self.refuse(errors.again(error))
            return False
        try:
            if self._sender:
                self._sender.take(size)
        except LimitExceeded as error:
            self._large_messages.budget.give(size)
            self.refuse(errors.again(error))
            return False
        self._charged += size
        return True

    def _give(self, size: int) -> None:
        self._charged -= size
        self._large_messages.budget.give(size)
        if self._sender:
            self._sender.give(size)

    def _expire(self, error: Error) -> None:
        if self.missing:
            self.refuse(error)

    def refuse(self, error: Error) -> None:
        self._refusal = error
        self.close()

    async def decoded(self, kind: type[M]) -> M:
        """Counts its items first, and raises if it has too many or has been refused."""
        scan = partial(decoded_size, kind.DESCRIPTOR, self.data, self._large_messages.settings)
        size = await self._large_messages.checks.run_on_loop_or_thread(scan, self._check)
        self.charge(size)
        self._check()
        try:
            message = kind.FromString(self.data)  # type: ignore[arg-type]
        except DecodeError as error:
            # Before release 7.37, protobuf blames the message for that, and only its words tell.
            if "Arena alloc failed" in str(error):
                raise MemoryError from None
            raise
        self._give(len(self.data))
        self.data = bytearray()
        return message

    def _check(self) -> None:
        if self._refusal:
            raise errors.again(self._refusal)

    def close(self) -> None:
        self._refusal = self._refusal or errors.Cancelled("the request's sender has gone")
        self._timer.cancel()
        self._large_messages.arriving.discard(self)
        self._give(self._charged)
        self.data = bytearray()
