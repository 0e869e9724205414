"""Decode what a client says about its memory, and encode what others are told of a region."""

from collections.abc import Sequence
from weakref import WeakKeyDictionary

from gpuferry._shared.array_spec import MAX_BYTES, ArraySpec, checked_spec
from gpuferry._shared.packing import Wanted
from gpuferry.errors import InvalidRequest, LimitExceeded
from gpuferry.v1 import ferry_pb2 as pb
from gpuferry.v1 import memory_pb2
from gpuferryd.config.settings import Settings
from gpuferryd.core.memory.device import DmaBuf, FileFacts, Gpu, Handle
from gpuferryd.core.memory.regions import Access, Part, RegionShape
from gpuferryd.core.memory.registry import Placement, Unmapped, part_title
from gpuferryd.runtime.checks import CheckBudget

_MAX_NAME = 1024

# A region is opened once for each token, and a model has thousands of parts to encode.
_ENCODED: WeakKeyDictionary[RegionShape, bytes] = WeakKeyDictionary()


def decode_registration(
    request: pb.RegisterRequest, descriptors: Sequence[int], limits: Settings, budget: CheckBudget
) -> tuple[list[Handle], list[Placement]]:
    if (count := len(request.placements)) > limits.max_parts:
        raise LimitExceeded(f"arrays: {count} exceed max_parts ({limits.max_parts})")
    budget.spend(8000 * (count + len(request.memories)))
    handles = [decode_handle(memory, descriptors, budget) for memory in request.memories]
    return handles, [_placement(at, it) for at, it in enumerate(request.placements)]


def decode_handle(
    memory: memory_pb2.Memory, descriptors: Sequence[int], budget: CheckBudget
) -> Handle:
    def deposited(position: int) -> int:
        if position >= len(descriptors):
            raise InvalidRequest("memory: names a descriptor that was not deposited")
        return descriptors[position]

    kind, chunks, exported = memory.WhichOneof("handle"), memory.cuda_vmm.chunks, memory.dma_buf
    if kind == "file":
        file = memory.file
        facts = FileFacts(file.name[-_MAX_NAME:], file.size, file.modified, file.writable)
        return Handle("file", "cpu", [deposited(file.descriptor)], file=facts)
    if kind is None or (kind == "memfd") != (memory.gpu in ("", "cpu")):
        raise InvalidRequest("memory: needs a memfd, or a GPU's UUID and a CUDA handle")
    budget.spend(1000 * len(chunks))
    positions = [memory.memfd] if kind == "memfd" else [chunk.descriptor for chunk in chunks]
    dma_buf: DmaBuf | str = exported.failure[:200]
    if exported.HasField("descriptor"):
        dma_buf = DmaBuf(deposited(exported.descriptor), exported.offset)
    if memory.cuda_vmm.address >= MAX_BYTES // 2:
        raise InvalidRequest("memory: the chunks' address is outside any address space")
    identity = memory.cuda_vmm.identity
    if identity and (len(identity), len(chunks)) != (16, 1):
        raise InvalidRequest("memory: an identity has 16 bytes, and is for one chunk")
    return Handle(
        kind,
        memory.gpu,
        [deposited(position) for position in positions],
        memory.cuda_ipc,
        tuple((chunk.id, chunk.size) for chunk in chunks),
        memory.cuda_vmm.address,
        dma_buf,
        identity,
    )


def decode_allocation(
    request: pb.AllocateRequest, limits: Settings, budget: CheckBudget
) -> list[Wanted[str]]:
    if not request.parts:
        return [Wanted("", checked_spec(request.dtype or "uint8", request.shape), request.device)]
    if request.shape or request.dtype or request.device:
        raise InvalidRequest("parts: cannot be combined with a shape, a dtype or a device")
    if (count := len(request.parts)) > limits.max_parts:
        raise LimitExceeded(f"parts: {count} exceed max_parts ({limits.max_parts})")
    budget.spend(8000 * count)
    return [
        Wanted(
            it.name, _spec(at, it, ()), it.device, it.tied_to if it.HasField("tied_to") else None
        )
        for at, it in enumerate(request.parts)
    ]


def _spec(position: int, part: memory_pb2.Part, strides: Sequence[int]) -> ArraySpec:
    title = part_title(position, part.name)
    try:
        spec = checked_spec(part.dtype, part.shape, strides)
    except InvalidRequest as error:
        raise InvalidRequest(f"{title}, {error}") from None
    if max(len(part.name), len(part.device)) > _MAX_NAME:
        raise LimitExceeded(f"{title}: a name has at most {_MAX_NAME} characters")
    return spec


def _placement(position: int, message: memory_pb2.Placement) -> Placement:
    part = message.part
    spec = _spec(position, part, part.strides)
    memory: int | Unmapped | None = message.memory if message.HasField("memory") else None
    if message.HasField("unmapped"):
        it = message.unmapped
        gpu = it.gpu if it.HasField("gpu") else None
        pinned_for = it.pinned_for if it.HasField("pinned_for") else None
        memory = Unmapped(it.address, gpu, it.read_only, pinned_for)
    return Placement(part.name, part.device, spec, memory, message.offset)


def encode_access(access: Access) -> pb.OpenResponse:
    if (shape := access.shown) not in _ENCODED:
        _ENCODED[shape] = pb.OpenResponse(parts=encode_parts(shape)).SerializeToString()
    answer = pb.OpenResponse(read=access.read, write=access.write)
    answer.MergeFromString(_ENCODED[shape])
    return answer


def encode_parts(shape: RegionShape) -> list[memory_pb2.Part]:
    return list(map(encode_part, shape.parts, shape.ties()))


def encode_part(part: Part, tied_to: int | None = None) -> memory_pb2.Part:
    spec, device = part.spec, part.mapping and part.mapping.device
    gpu = device.name if isinstance(device, Gpu) else ""
    return memory_pb2.Part(
        name=part.name,
        dtype=spec.dtype,
        shape=spec.shape,
        strides=spec.strides,
        device=part.label or ("cuda" if gpu else "cpu"),
        gpu=gpu,
        tied_to=tied_to,
    )
