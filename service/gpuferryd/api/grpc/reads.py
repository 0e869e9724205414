"""Bound the memory and the time that gRPC spends on requests that have not yet arrived whole."""

import asyncio
import ctypes
import inspect
from collections.abc import AsyncIterator, Awaitable, Callable
from functools import partial
from typing import Any

import grpc

from gpuferry._shared.framing import LARGE_FRAME
from gpuferryd.config.settings import Settings

_TICK_SECONDS = 0.02
# A small request is read in fewer turns of the loop than this, so it is never refused.
_SLOW_TICKS = 3


def server_options(settings: Settings) -> list[tuple[str, int]]:
    pending = 2 * max(settings.client_calls, settings.max_in_flight)
    return [
        # Until a call is read, its sender may send only this much. Probing would raise it.
        ("grpc.http2.lookahead_bytes", 16 << 10),
        ("grpc.http2.bdp_probe", 0),
        # By default gRPC cancels calls once 1,000 are waiting for the loop.
        ("grpc.server.max_pending_requests", pending),
        ("grpc.server.max_pending_requests_hard_limit", pending),
    ]


class _HeapInfo(ctypes.Structure):
    """glibc's `struct mallinfo`. Its counts wrap at 4 GiB, so only their changes mean anything."""

    _fields_ = tuple(
        (name, ctypes.c_uint32)
        for name in ("a", "b", "c", "d", "mapped", "f", "g", "allocated", "i", "j")
    )


_mallinfo = ctypes.CDLL(None).mallinfo
_mallinfo.restype = _HeapInfo


class GuardedReads(grpc.aio.ServerInterceptor):
    """Reads the requests of every method, those of health and reflection included.

    gRPC collects a message before it shows any of it, and offers Python no quota. So while reads
    are pending this watches the heap, and once that has grown by half of `inbound_bytes` it
    refuses all slow reads but the oldest.
    """

    def __init__(self, settings: Settings) -> None:
        self._limit, self._seconds = settings.inbound_bytes // 2, settings.message_timeout
        #: Each pending read's deadline, with the tick at which it began, oldest first.
        self._pending: dict[asyncio.Timeout, int] = {}
        self._ticks = self._growth = 0
        self._heap: int | None = None
        self._watching = False

    async def intercept_service(
        self, continuation: Callable[[Any], Awaitable[Any]], handler_call_details: Any
    ) -> Any:
        # On the wire all four kinds of method are alike, and this kind leaves reading to us.
        handler = await continuation(handler_call_details)
        return handler and grpc.stream_stream_rpc_method_handler(
            partial(self._serve, handler), None, handler.response_serializer
        )

    async def _serve(self, handler: Any, _: object, context: Any) -> None:
        method = (
            handler.unary_unary
            or handler.unary_stream
            or handler.stream_unary
            or handler.stream_stream
        )
        if handler.request_streaming:
            answer = method(self._requests(handler, context), context)
        elif (request := await self._read(handler, context)) is not grpc.aio.EOF:
            answer = method(request, context)
            del request
        else:
            return
        if inspect.isasyncgen(answer):
            try:
                async for response in answer:
                    await context.write(response)
            finally:
                await answer.aclose()
        elif (response := await answer) is not None:
            await context.write(response)

    async def _requests(self, handler: Any, context: Any) -> AsyncIterator[Any]:
        while (request := await self._read(handler, context)) is not grpc.aio.EOF:
            yield request

    async def _read(self, handler: Any, context: Any) -> Any:
        try:
            async with asyncio.timeout(self._seconds) as deadline:
                self._pending[deadline] = self._ticks
                self._watch()
                data = await context.read()
        except TimeoutError:
            if deadline in self._pending:
                late = f"a request took more than message_timeout ({self._seconds:g} s) to send"
                await context.abort(grpc.StatusCode.DEADLINE_EXCEEDED, late)
            full = "inbound_bytes is used up by the large requests that are arriving"
            await context.abort(grpc.StatusCode.RESOURCE_EXHAUSTED, full)
        finally:
            self._pending.pop(deadline, None)
        # Only health and reflection have a deserializer. Our methods decode under a budget.
        if not handler.request_deserializer or data is grpc.aio.EOF:
            return data
        if (size := len(data)) > LARGE_FRAME:
            del data  # gRPC keeps an abort's frames until a garbage collection.
            large = f"this request has {size} bytes, and its method takes at most {LARGE_FRAME}"
            await context.abort(grpc.StatusCode.RESOURCE_EXHAUSTED, large)
        return handler.request_deserializer(data)

    def _watch(self) -> None:
        if not self._watching:
            self._watching = True
            asyncio.get_running_loop().call_later(_TICK_SECONDS, self._tick)

    def _tick(self) -> None:
        self._watching, self._ticks = False, self._ticks + 1
        if not self._pending:
            self._heap, self._growth = None, 0
            return
        info, before = _mallinfo(), self._heap
        self._heap = heap = info.mapped + info.allocated
        if before is not None:
            self._growth = max(0, self._growth + ctypes.c_int32(heap - before).value)
        slow = [it for it, began in self._pending.items() if began <= self._ticks - _SLOW_TICKS]
        if self._growth > self._limit and slow:
            self._growth = 0
            for deadline in slow[1:]:
                del self._pending[deadline]
                if not deadline.expired():
                    deadline.reschedule(0)
        self._watch()
