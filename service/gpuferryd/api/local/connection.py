"""The local socket: the same messages as gRPC, with descriptors and a far shorter round trip."""

import asyncio
import logging
import os
import socket
import stat
import struct
from collections.abc import Awaitable, Sequence
from contextlib import ExitStack, suppress
from functools import partial
from pathlib import Path
from time import perf_counter

from google.protobuf.message import DecodeError, Message

from gpuferry import errors
from gpuferry._shared import compact
from gpuferry._shared.framing import MAX_DESCRIPTORS, FrameSocket, close_all, framed
from gpuferry.errors import Error, InvalidRequest, LimitExceeded, Unavailable, Unsupported
from gpuferry.v1 import ferry_pb2
from gpuferry.v1 import local_pb2 as pb
from gpuferryd.api.dispatch import Dispatch, Result
from gpuferryd.core.clients.client import Client
from gpuferryd.core.clients.tenants import Tenant
from gpuferryd.devices.owner import Owner
from gpuferryd.runtime.failures import as_error
from gpuferryd.runtime.large_messages import LargeMessage
from gpuferryd.runtime.scanning import leading_number

log = logging.getLogger(__name__)

_TURN_SECONDS = 0.002
_ATTACH_SECONDS = 10
_ATTACH_BYTES = 4096
# A client with this much unread is not listened to until it reads.
_UNSENT_BYTES = 8 << 20
_GARBAGE = "a frame is not a gpuferry.v1.Request"
# The field numbers that lead to a request's id, and to a put's or a get's.
_ID_PATHS = (1,), (2, 1, 1), (3, 1, 1)
_unpack, _COMPACT = compact.REQUEST_BODY.unpack_from, compact.REQUEST_BODY.size


class LocalServer:
    def __init__(self, dispatch: Dispatch, path: Path, tenant: Tenant) -> None:
        self._dispatch, self._tenant, self._loop = dispatch, tenant, asyncio.get_running_loop()
        self._connections: set[_Connection] = set()
        self._listener = socket.socket(socket.AF_UNIX)
        self._listener.setblocking(False)
        self._listener.bind(str(path))

    def start(self) -> None:
        self._listener.listen(1024)
        self._loop.add_reader(self._listener.fileno(), self._accept)

    def _accept(self) -> None:
        try:
            sock, _ = self._listener.accept()
        except BlockingIOError:
            return
        except OSError as error:
            # Out of descriptors, the listener would stay readable and we would spin.
            log.warning("cannot accept a client: %s", error)
            self._loop.remove_reader(self._listener.fileno())
            self._loop.call_later(0.5, self.start)
            return
        if len(self._connections) >= 3 * self._dispatch.node.settings.max_clients:
            sock.close()
        else:
            _Connection(sock, self._dispatch, self._tenant, self._connections)

    def close(self) -> None:
        self._loop.remove_reader(self._listener.fileno())
        self._listener.close()
        for connection in list(self._connections):
            connection.close()


class _Connection:
    def __init__(
        self, sock: socket.socket, dispatch: Dispatch, tenant: Tenant, everyone: "set[_Connection]"
    ) -> None:
        self._tenant = tenant
        self._dispatch, self._methods, self._node = dispatch, dispatch.methods, dispatch.node
        self._loop, self._poller = asyncio.get_running_loop(), dispatch.node.poller
        self._transfers = dispatch.node.transfers
        self._submit_short = self._transfers.submit_compact
        self._frames = FrameSocket(sock, _ATTACH_BYTES, self._collect)
        #: Large requests, until they have been checked.
        self._messages: set[LargeMessage] = set()
        self._fd = sock.fileno()
        self._client: Client | None = None
        #: Set instead on a connection for orders.
        self._owner: Owner | None = None
        self._calls: set[asyncio.Future[Result]] = set()
        #: Frames that have been read and not served, last first.
        self._backlog: list[bytes | LargeMessage] = []
        self._ended = self._closed = False
        #: While there is any, such as a request being counted, the socket is not read.
        self._pauses: set[str] = set()
        self._unread_timer: asyncio.TimerHandle | None = None
        self._everyone = everyone
        everyone.add(self)
        self._deadline = self._loop.call_later(_ATTACH_SECONDS, self.close)
        self._loop.add_reader(self._fd, self._readable)

    def _readable(self) -> None:
        frames, client = self._frames, self._client
        try:
            if not self._backlog:
                self._backlog = frames.read()
                self._backlog.reverse()
                if frames.descriptors:
                    self._check_descriptors()
            backlog, until = self._backlog, perf_counter() + _TURN_SECONDS
            while backlog:
                frame = backlog.pop()
                if isinstance(frame, LargeMessage):
                    self._pause("decoding")  # Later requests must not overtake it.
                    self._poller.spawn(self._serve_large(frame))
                elif frame[:1] != b"\0":
                    self._serve(pb.Request.FromString(frame), len(frame))
                else:
                    putting, number, *piece = _unpack(frame)
                    putting, token = putting == 1, frame[_COMPACT:].decode()
                    if not (client and self._submit_short(client, putting, number, piece, token)):
                        self._serve(_long_form(putting, number, piece, token), 0)
                if backlog and (self._pauses or perf_counter() > until):
                    self._loop.call_soon(self._resume)
                    break
        except OSError:
            self._end(Unavailable("the client has disconnected"))
        except (DecodeError, struct.error, UnicodeError):
            self._end(InvalidRequest(_GARBAGE))
        except Exception as error:
            self._end(as_error(error))
        if client:
            self._poller.hurry()
            client.flush()

    def _resume(self) -> None:
        if self._backlog and not (self._pauses or self._ended or self._closed):
            self._readable()

    def _pause(self, reason: str) -> None:
        if not self._closed:
            self._pauses.add(reason)
            self._loop.remove_reader(self._fd)

    def _unpause(self, reason: str) -> None:
        self._pauses.discard(reason)
        if not (self._pauses or self._ended or self._closed):
            self._loop.add_reader(self._fd, self._readable)
            self._resume()

    def _collect(self, size: int) -> LargeMessage:
        assert self._client is not None  # Before attach, no frame may be large.
        message = LargeMessage(
            self._dispatch.large_messages, self._client.budgets.queued_bytes, size
        )
        self._messages.add(message)
        return message

    async def _serve_large(self, message: LargeMessage) -> None:
        try:
            call = self._serve(await message.decoded(pb.Request), 0)
        except Exception as error:
            self._refuse(message, error)
        else:
            if call:
                call.add_done_callback(lambda _: self._release(message))
            else:
                self._release(message)
        self._unpause("decoding")
        self._poller.stay_awake()

    def _release(self, message: LargeMessage) -> None:
        message.close()
        self._messages.discard(message)

    def _refuse(self, message: LargeMessage, problem: Exception) -> None:
        """Fail the call or the transfer that a request stands for. The client goes on."""
        self._release(message)
        garbage = isinstance(problem, DecodeError)
        error = InvalidRequest(_GARBAGE) if garbage else as_error(problem)
        call, *transfers = (leading_number(message.head, path) for path in _ID_PATHS)
        if garbage or not (self._client and (call or any(transfers))):
            self._end(error)
            return
        self._transfers.refuse(self._client, max(transfers), error)
        self._answer(call, error)

    def _check_descriptors(self) -> None:
        descriptors = self._frames.descriptors
        if len(descriptors) > 2 * MAX_DESCRIPTORS:
            raise LimitExceeded("descriptors were sent without a deposit")
        # Holding a client's own socket, we would never see the client die.
        if any(stat.S_ISSOCK(os.fstat(descriptor).st_mode) for descriptor in descriptors):
            raise InvalidRequest("deposit: a socket is not memory")

    def _serve(self, request: pb.Request, size: int) -> "asyncio.Future[Result] | None":
        """Returns the call if it has yet to end. `size` bytes are charged to it until then."""
        name, client = request.WhichOneof("call"), self._client
        if client is None:
            if self._owner and name == "served":
                self._owner.hear(request.served)
            elif not self._owner and name in ("attach", "serve"):
                (self._attach if name == "attach" else self._take_orders)(request)
            else:
                raise InvalidRequest("the first call must be attach")
            return None
        result: Result | Awaitable[Result]
        try:
            if name in ("put", "get") and not request.id:
                # With no answer to lose there is no retry, so it needs no fingerprint.
                transfer = getattr(request, name).transfer
                result = self._transfers.submit(client, transfer, name == "put")
            elif name in self._methods:
                result = self._methods[name](client, getattr(request, name))
            elif name == "deposit":
                result = self._deposit(client, request.deposit)
            else:
                raise Unsupported("this daemon has no such call")
            if result is not None and not isinstance(result, Message):
                return self._answer_later(client, request.id, result, size)
        except Exception as error:
            self._answer(request.id, as_error(error))
        else:
            if number := request.id:
                self._answer(number, result)
        return None

    def _attach(self, request: pb.Request) -> None:
        self._client = self._node.attach(request.attach, self._tenant, self._tell)
        self._client.send_compact = self._send_framed
        self._deadline.cancel()
        self._frames.max_frame = self._node.settings.max_message_bytes
        welcome = self._dispatch.welcome(self._client).SerializeToString()
        with ExitStack() as stack:
            # A dying daemon's socket may close before its GPU work stops; its pidfd fires after.
            descriptors = []
            with suppress(OSError):
                descriptors.append(os.pidfd_open(os.getpid()))
                stack.callback(os.close, descriptors[0])
            self._send(pb.Response(id=request.id, result=welcome), descriptors)

    def _take_orders(self, request: pb.Request) -> None:
        client = self._node.clients.get(request.serve.client)
        if client is None or client.farewell:
            raise Unavailable("serve: that client has ended, or never attached")
        if client.owner is None:
            raise InvalidRequest("serve: needs a client that has shared its window")
        client.owner.connect(self._send, self.close)
        self._owner = client.owner
        self._deadline.cancel()
        self._answer(request.id, pb.Done())

    def _deposit(self, client: Client, request: pb.DepositRequest) -> Result:
        arrived = self._frames.descriptors
        if self._frames.dropped_descriptors:
            self._frames.dropped_descriptors = False
            close_all(arrived)
            raise LimitExceeded("the daemon has too many open files to take this memory")
        if request.count > len(arrived):
            raise InvalidRequest(f"deposit: {request.count} descriptors named, {len(arrived)} sent")
        descriptors, arrived[:] = arrived[: request.count], arrived[request.count :]
        client.deposit(request.bundle, descriptors)
        if request.discard:
            with ExitStack() as stack:
                client.withdraw(request.bundle, stack)
        return pb.Done()

    def _answer_later(
        self, client: Client, number: int, result: Awaitable[Result], size: int
    ) -> "asyncio.Future[Result] | None":
        call = asyncio.ensure_future(result)
        try:
            with ExitStack() as held:
                held.enter_context(client.budgets.calls.held())
                held.enter_context(client.budgets.queued_bytes.held(size))
                call.add_done_callback(partial(self._answered, held.pop_all(), number))
        except LimitExceeded as error:
            # The call has begun and its answer cannot be kept, so this client cannot go on.
            call.cancel()
            self._end(as_error(error))
            return None
        self._calls.add(call)
        return call

    def _answered(self, held: ExitStack, number: int, call: "asyncio.Future[Result]") -> None:
        self._calls.discard(call)
        held.close()
        if not call.cancelled():
            error = call.exception()
            self._answer(number, as_error(error) if error else call.result())

    def _answer(self, number: int, result: Result | Error) -> None:
        if not number:
            return
        if self._client:
            self._client.flush()  # Outcomes that the call waited for come before its answer.
        if isinstance(result, Error):
            self._send(pb.Response(id=number, error=errors.encode(result)))
        else:
            self._send(pb.Response(id=number, result=result.SerializeToString() if result else b""))

    def _tell(self, news: pb.Response) -> None:
        self._send(news)
        if self._client and self._client.released:
            self._ended = True
            self._loop.remove_reader(self._fd)
            # Later, so that the answer to a detach and whatever is unsent can still leave.
            self._deadline = self._loop.call_later(1 if self._frames.unsent else 0.01, self.close)

    def _send(self, response: pb.Response, descriptors: Sequence[int] = ()) -> None:
        self._send_framed(framed(response.SerializeToString()), descriptors)

    def _send_framed(self, data: bytes, descriptors: Sequence[int] = ()) -> None:
        if self._closed:
            return
        frames = self._frames
        try:
            frames.write(data, descriptors)
        except OSError:
            self._broken()
            return
        if frames.unsent:
            self._loop.add_writer(self._fd, self._writable)
            # Notifications are others' doing, and have a budget of their own.
            notes = self._client.budgets.unread_bytes.used if self._client else 0
            if frames.unsent > _UNSENT_BYTES + notes and not self._unread_timer:
                self._pause("unread answers")
                seconds = self._node.settings.message_timeout
                reason = LimitExceeded(f"the client has not read its answers in {seconds:g} s")
                self._unread_timer = self._loop.call_later(seconds, self._end, reason)

    def _writable(self) -> None:
        try:
            self._frames.flush()
        except OSError:
            self._broken()
            return
        if not self._frames.unsent:
            self._loop.remove_writer(self._fd)
            if self._unread_timer:
                self._unread_timer.cancel()
                self._unread_timer = None
                self._unpause("unread answers")

    def _broken(self) -> None:
        self.close()
        # Not now: our caller may be in the middle of ending one of this client's transfers.
        self._loop.call_soon(self._end, Unavailable("the client has disconnected"))

    def _end(self, reason: Error) -> None:
        """Stop listening. The socket stays open until the client's memory is quiet."""
        self._ended = True
        if not self._closed:
            self._loop.remove_reader(self._fd)
        if self._client:
            self._node.detach(self._client, reason)
        else:
            self._send(pb.Response(news=ferry_pb2.AttachResponse(farewell=errors.encode(reason))))
            self.close()

    def close(self) -> None:
        if not self._closed:
            self._closed = True
            self._deadline.cancel()
            self._loop.remove_reader(self._fd)
            self._loop.remove_writer(self._fd)
            self._frames.close()
            if self._unread_timer:
                self._unread_timer.cancel()
            self._backlog.clear()
            while self._messages:
                self._messages.pop().close()
            self._everyone.discard(self)
            if self._owner:
                self._owner.disconnect()


def _long_form(putting: bool, number: int, piece: Sequence[int], token: str) -> pb.Request:
    request = pb.Request()
    transfer = request.put.transfer if putting else request.get.transfer
    transfer.id = number
    compact.write_piece(transfer.piece, piece, token)
    return request
