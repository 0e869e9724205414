"""Make a region over arrays of this process.

It blocks, since mapping memory can take seconds. The asyncio client runs it on a thread.
"""

import logging
from collections.abc import Mapping
from contextlib import suppress
from functools import partial
from typing import Any, NamedTuple

from gpuferry._memory.arrays import Array, describe_all
from gpuferry._memory.export import Export
from gpuferry._memory.held import HeldArrays
from gpuferry._memory.serving import ServingThread
from gpuferry._memory.views import PartView
from gpuferry._session.protocol import Inbox, Pending, Protocol
from gpuferry._session.serving import ensure_serving
from gpuferry._session.session import MAPPING_SECONDS, Session
from gpuferry._shared.framing import MAX_DESCRIPTORS, close_all
from gpuferry._shared.packing import ties
from gpuferry._streams import ordering, signals
from gpuferry.errors import Error, Unsupported
from gpuferry.selection import Part
from gpuferry.v1 import ferry_pb2 as pb
from gpuferry.v1.local_pb2 import DepositRequest, Request

log = logging.getLogger("gpuferry.serving")

# Slots on a GPU take some of its memory, which only a region of at least this size repays.
_WORTH_GPU_SLOTS = 64 << 20


class RegionState(NamedTuple):
    """What the client knows of a region that it has just made, and builds a `Region` from."""

    #: Collects its notifications, and holds its number.
    inbox: Inbox
    parts: tuple[Part, ...]
    #: Its arrays. None if the daemon allocated the memory.
    held: HeldArrays | None = None
    #: How to find the GPU streams on which the caller may have queued work on its arrays.
    origins: tuple[ordering.Origin, ...] = ()
    #: Its parts' memory, if that was allocated for it and this process has it mapped.
    views: tuple[PartView, ...] | None = None
    #: For each part, the position of an earlier one that is the very same array.
    ties: tuple[int | None, ...] = ()
    #: How its memory gets to a daemon. None if it is the daemon's own.
    export: Export | None = None
    #: For a checkpoint: the text in its headers.
    metadata: Mapping[str, str] = {}


def register(session: Session, arrays: Any) -> RegionState:
    """Make a region over an array, a list of arrays or a dict of them."""
    return register_arrays(session, *describe_all(arrays))


def register_arrays(session: Session, names: list[str], arrays: list[Array]) -> RegionState:
    if origins := origins_of(arrays):
        ordering.refuse_if_capturing(ordering.current_streams(origins))
    # A DLPack export makes the default stream wait for the work that is queued on the array. That
    # is our only way to learn when the work is done, so transfers will wait for that stream too.
    gpus = {it.origin[0] for it in arrays if it.origin and it.ordered_default_stream}

    def send(generation: int) -> RegionState:
        export = Export(names, arrays)
        serving = _prepare_to_serve(session, export) if export.served_devices else None
        held = HeldArrays(names, arrays, export.probes)
        held.serving_thread = serving
        if gpus:
            held.export_signals = ordering.signals_after([(gpu, ordering.DEFAULT) for gpu in gpus])
        pin_signal_page(origins)
        inbox = session.open_region(send_export(session, export), generation, held, export)
        return state_of(inbox, arrays, held, export)

    return session.across_restarts(send)


def origins_of(arrays: list[Array]) -> tuple[ordering.Origin, ...]:
    return tuple({origin for array in arrays if (origin := array.origin)})


def pin_signal_page(origins: tuple[ordering.Origin, ...]) -> None:
    """That is slow, so it is done for a new region, and not during its first transfer."""
    for gpu, _ in origins:
        signals.page().address_on(gpu)


def state_of(inbox: Inbox, arrays: list[Array], held: HeldArrays, export: Export) -> RegionState:
    parts = tuple(Part.decode(placement.part) for placement in export.request.placements)
    tied = ties([array.identity for array in arrays])
    return RegionState(inbox, parts, held, origins_of(arrays), None, tied, export)


def send_export(session: Session, export: Export, old_number: int = 0) -> int:
    """Have the daemon map an export's memory, and return the region's number."""
    export.request.region, export.request.bundle = old_number, 0
    if session.connection.carrier.passes_descriptors or export.descriptors:
        export.request.bundle = deposit_descriptors(session, export)
    answer = request_region(session, Request(register=export.request))
    return pb.RegisterResponse.FromString(answer).region


def _prepare_to_serve(session: Session, export: Export) -> ServingThread:
    """Ready the serving thread for an export's arrays, with slots on the GPUs where those pay."""

    serving = ensure_serving(session, export.served_devices)
    for gpu, nbytes in export.served_bytes.items():
        if nbytes >= _WORTH_GPU_SLOTS and session.welcome.takes_gpu_slots:
            try:
                ensure_serving(session, {gpu}).share_slots(gpu, session.ask_to_map)
            except Error as error:
                log.warning("no slots on cuda:%d, so serving uses host memory: %s", gpu, str(error))
    export.offer_pinned({gpu for gpu in export.served_bytes if serving.has_slots_on(gpu)})
    return serving


def deposit_descriptors(session: Session, export: Export) -> int:
    """Hand the daemon an export's descriptors, and return the number of the bundle that they form.

    They are opened, sent and closed a batch at a time, since there may be more of them than fit in
    one message, or than this process may have open.
    """
    if not session.connection.carrier.passes_descriptors:
        raise Unsupported(
            "this memory crosses as file descriptors, which gRPC cannot carry; "
            "connect to the daemon's run directory instead"
        )
    bundle = session.new_bundle()
    opened: list[int] = []
    try:
        for descriptor in export.open_descriptors(session.exports_dma_bufs):
            opened.append(descriptor)
            if len(opened) == MAX_DESCRIPTORS // 2:
                session.deposit(bundle, opened)
                close_all(opened)
        if opened:
            session.deposit(bundle, opened)
            close_all(opened)
    except BaseException:
        close_all(opened)
        with suppress(Error):
            session.call(Request(deposit=DepositRequest(bundle=bundle, discard=True)))
        raise
    return bundle


def request_region(session: Session, request: Request) -> bytes:
    """Send a Register, Allocate or Kept request, and wait for its serialized answer.

    If the wait times out or is interrupted, the daemon may still make the region. The caller would
    never learn its number, so it is closed as soon as the answer arrives.
    """
    connection, call = session.connection, session.call(request)
    try:
        return session.wait_for_answer(call, max(session.timeout, MAPPING_SECONDS))
    except BaseException:
        connection.run(call.on_end, partial(_close_unwanted, connection.protocol, call))
        raise


def _close_unwanted(protocol: Protocol, call: Pending) -> None:
    if not (call.error or protocol.lost):
        # This parses the other answers too, since the region's number is field 1 of each.
        region = pb.RegisterResponse.FromString(call.value).region
        protocol.call(Request(close=pb.CloseRequest(region=region)))
