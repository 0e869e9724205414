"""Give a region's memory a name, and take memory by its name. It blocks, as `registration` does."""

import math
import os
import socket
from contextlib import suppress

from gpuferry import errors
from gpuferry._memory.allocations import MAX_SMALL_CHUNKS, SMALL_BYTES, ShareableBuffer, gpu_named
from gpuferry._memory.export import Export
from gpuferry._memory.held import HeldArrays
from gpuferry._memory.views import PartView
from gpuferry._session import registration
from gpuferry._session.allocation import held_by_daemon
from gpuferry._session.registration import RegionState
from gpuferry._session.session import Session, seconds
from gpuferry._shared.array_spec import spec_of
from gpuferry._shared.framing import MAX_DESCRIPTORS, close_all, framed
from gpuferry._shared.gpu import driver as drivers
from gpuferry.errors import Error, InvalidRequest, LimitExceeded, Unavailable, Unsupported
from gpuferry.v1 import ferry_pb2 as pb
from gpuferry.v1.local_pb2 import FetchRequest, Request, Response


def checked_name(name: str) -> str:
    """The daemon checks the rest. These names could not even be sent."""
    if not isinstance(name, str):
        raise InvalidRequest(f"name: must be a str, not {type(name).__name__}")
    if not name.isprintable():
        raise InvalidRequest(f"name: {name[:256]!r} has an unprintable character")
    return name


def check_keepable(views: tuple[PartView, ...]) -> None:
    for buffer in {view.buffer for view in views}:
        if buffer.gpu is not None and not buffer.outlives_process:
            cause = drivers.load().why_no_chunks(buffer.gpu)
            remedy = (
                f"GPU memory from allocate ends with this process over gRPC, and after "
                f"{MAX_SMALL_CHUNKS} live regions of under {SMALL_BYTES} bytes; use allocate_like"
            )
            raise Unsupported(f"it cannot be kept: {cause or remedy}")


def keep(
    session: Session, region: int, export: Export | None, name: str, ttl: float | None
) -> None:
    request = pb.KeepRequest(region=region, name=checked_name(name), ttl=seconds(ttl, "ttl"))
    session.check_keeps()
    session.across_restarts(lambda _: send_name(session, request, export))


def send_name(session: Session, request: pb.KeepRequest, export: Export | None) -> int:
    """Make a Keep call with the memory's descriptors, and return the name's serial."""
    call = Request(keep=request)
    if export:
        call.keep.bundle = registration.deposit_descriptors(session, export)
        call.keep.memories.extend(export.request.memories)
    return pb.KeepResponse.FromString(session.wait_for_answer(session.call(call))).serial


def take(session: Session, name: str) -> RegionState:
    """A region over the memory with a name, which is mapped here too if it can be."""
    request = pb.KeptRequest(name=checked_name(name))
    session.check_keeps()

    def ask(generation: int) -> RegionState:
        answer = pb.KeptResponse.FromString(
            registration.request_region(session, Request(kept=request))
        )
        parts = [placement.part for placement in answer.placements]
        # A region that is empty has no memories either, and can still be viewed.
        is_shared = answer.memories or not any(math.prod(part.shape) for part in parts)
        if not (is_shared and session.connection.carrier.passes_descriptors):
            return held_by_daemon(session, answer.region, generation, parts)
        try:
            return _map(session, answer, generation)
        except BaseException:
            with suppress(Error):
                session.call(Request(close=pb.CloseRequest(region=answer.region)))
            raise

    return session.across_restarts(ask)


def _map(session: Session, answer: pb.KeptResponse, generation: int) -> RegionState:
    gpus = [gpu_named(memory.gpu or "cpu") for memory in answer.memories]
    descriptors = _fetch(session, answer.region, len(gpus))
    try:
        buffers = [
            ShareableBuffer.mapped(descriptors.pop(0), memory.size, gpu, memory.identity)
            for memory, gpu in zip(answer.memories, gpus, strict=True)
        ]
    finally:
        close_all(descriptors)
    views = []
    for placement in answer.placements:
        part = placement.part
        spec = spec_of(part.dtype, tuple(part.shape), tuple(part.strides))
        if placement.HasField("memory"):
            views.append(PartView(buffers[placement.memory], placement.offset, spec))
        else:  # It is empty. It goes where its neighbours are, as a framework would want.
            gpu = (
                None if part.device == "cpu" else next((it for it in gpus if it is not None), None)
            )
            views.append(PartView(ShareableBuffer(0, gpu), 0, spec))
    names, arrays = [it.part.name for it in answer.placements], [it.described() for it in views]
    export = Export(names, arrays)
    held = HeldArrays(names, arrays, export.probes)
    registration.pin_signal_page(registration.origins_of(arrays))
    inbox = session.open_region(answer.region, generation, held, export)
    return registration.state_of(inbox, arrays, held, export)._replace(views=tuple(views))


def _fetch(session: Session, region: int, count: int) -> list[int]:
    """A kept region's descriptors, for the caller to close.

    They come on a connection of their own, so that the usual one need not look for descriptors.
    """
    request = Request(id=1, fetch=FetchRequest(client=session.secret, region=region))
    try:
        with session.connection.carrier.dial(0) as sock:
            sock.settimeout(min(session.timeout, 1e6))
            sock.sendall(framed(request.SerializeToString()), socket.MSG_NOSIGNAL)
            data, descriptors, *_ = socket.recv_fds(sock, 4096, MAX_DESCRIPTORS)
    except OSError as error:
        raise Unavailable(f"lost the daemon: {error}") from None
    if len(descriptors) == count:
        for descriptor in descriptors:
            os.set_inheritable(descriptor, False)
        return descriptors
    close_all(descriptors)
    if not data:
        raise Unavailable("lost the daemon: it hung up")
    if (answer := Response.FromString(data[4:])).HasField("news"):
        raise errors.decode(answer.news.farewell)
    raise LimitExceeded("this process has too many open files to take this memory")
