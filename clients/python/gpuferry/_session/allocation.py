"""Make a region of new, zeroed memory. It blocks, as `registration` does.

This process allocates the memory if the carrier can share it with the daemon, so that it can be
viewed here and outlives the daemon. Otherwise the daemon allocates it.
"""

import operator
from collections.abc import Callable, Sequence
from typing import Any

from gpuferry._memory.allocations import ShareableBuffer, gpu_named
from gpuferry._memory.arrays import likeness_of_all
from gpuferry._memory.views import PartView
from gpuferry._session.registration import RegionState, register_arrays, request_region
from gpuferry._session.session import Session
from gpuferry._shared import dtypes
from gpuferry._shared.array_spec import checked_spec
from gpuferry._shared.packing import Wanted, pack, ties
from gpuferry._streams import ordering
from gpuferry.errors import InvalidRequest
from gpuferry.selection import Part, Selectable, Selection
from gpuferry.v1 import ferry_pb2 as pb
from gpuferry.v1 import memory_pb2
from gpuferry.v1.local_pb2 import Request


def allocate(session: Session, shape: Any, dtype: Any, device: Any) -> RegionState:
    try:
        sizes = [operator.index(n) for n in (shape if hasattr(shape, "__len__") else [shape])]
    except TypeError:
        raise InvalidRequest(f"shape: {shape!r} is not made of integers") from None
    spec, carrier = checked_spec(dtypes.name_of(dtype), sizes), session.connection.carrier
    wanted = [Wanted("", spec, str(device))]
    if carrier.passes_descriptors and session.welcome.keeps:
        return _allocate_here(session, wanted, ShareableBuffer.lasting_unless_wasteful)
    # Without descriptors, GPU memory can still be shared, as an IPC handle inside the request.
    if carrier.passes_descriptors or (carrier.same_machine and str(device) != "cpu"):
        return _allocate_here(session, wanted, ShareableBuffer)
    request = pb.AllocateRequest(shape=sizes, dtype=spec.dtype, device=str(device))
    return _allocate_in_daemon(session, request)


def allocate_like(session: Session, source: Any, device: Any) -> RegionState:
    """Its memory can always be kept, if the GPU's driver allows."""
    wanted = _parts_like(source)
    if device is not None:
        wanted = [part._replace(device=str(device)) for part in wanted]
    if session.connection.carrier.passes_descriptors:
        return _allocate_here(session, wanted, ShareableBuffer.lasting)
    session.check_keeps()
    if not wanted:
        return register_arrays(session, [], [])
    parts = (
        memory_pb2.Part(name=name, dtype=spec.dtype, shape=spec.shape, device=on, tied_to=tied_to)
        for name, spec, on, tied_to in wanted
    )
    return _allocate_in_daemon(session, pb.AllocateRequest(parts=parts))


def _parts_like(source: Any) -> list[Wanted[str]]:
    if isinstance(source, Selectable):
        return [
            Wanted(it.name or "", checked_spec(it.dtype, it.shape), _in_memory(it.device), tied_to)
            for it, tied_to in zip(source.parts, source.ties, strict=True)
        ]
    if isinstance(source, Selection):
        raise InvalidRequest("source: must be arrays or a whole region, not a selection")
    names, arrays = likeness_of_all(source)
    return [
        Wanted(name, checked_spec(it.dtype, it.shape), it.device, tied_to)
        for name, it, tied_to in zip(
            names, arrays, ties([it.identity for it in arrays]), strict=True
        )
    ]


def _in_memory(device: str) -> str:
    return "cpu" if device == "file" else device


def _allocate_here(
    session: Session,
    wanted: Sequence[Wanted[str]],
    new_buffer: Callable[[int, int | None], ShareableBuffer],
) -> RegionState:
    gpus = {device: gpu_named(device) for device in {part.device for part in wanted}}
    if origins := [(gpu, "") for gpu in gpus.values() if gpu is not None]:
        ordering.refuse_if_capturing(ordering.current_streams(origins))
    offsets, sizes = pack([Wanted(name, spec, gpus[on], tie) for name, spec, on, tie in wanted])
    buffers = {gpu: new_buffer(size, gpu) for gpu, size in sizes.items()}
    views = tuple(
        PartView(buffers[gpus[part.device]], offset, part.spec)
        for part, offset in zip(wanted, offsets, strict=True)
    )
    names, arrays = [part.name for part in wanted], [view.described() for view in views]
    return register_arrays(session, names, arrays)._replace(views=views)


def _allocate_in_daemon(session: Session, request: pb.AllocateRequest) -> RegionState:
    def ask(generation: int) -> RegionState:
        answer = pb.AllocateResponse.FromString(request_region(session, Request(allocate=request)))
        return held_by_daemon(session, answer.region, generation, answer.parts or [answer.part])

    return session.across_restarts(ask)


def held_by_daemon(
    session: Session, number: int, generation: int, parts: Sequence[memory_pb2.Part]
) -> RegionState:
    """A region whose memory this process has not mapped."""
    inbox = session.open_region(number, generation)
    return RegionState(inbox, tuple(map(Part.decode, parts)), ties=ties_in(parts))


def ties_in(parts: Sequence[memory_pb2.Part]) -> tuple[int | None, ...]:
    return tuple(part.tied_to if part.HasField("tied_to") else None for part in parts)
