"""Find the address, array spec and stream of any framework's array, importing none of them."""

import re
import sys
from collections.abc import Callable, Hashable, Mapping
from typing import Any, NamedTuple, TypeVar

import numpy as np

from gpuferry._shared import dlpack, dtypes
from gpuferry._shared.array_spec import ArraySpec, checked_spec
from gpuferry._shared.gpu import driver
from gpuferry.errors import Error, InvalidRequest, Unsupported

T = TypeVar("T")

_SUPPORTED_DEVICES = "a copy on the CPU, or on a CUDA or ROCm GPU"


class Probe(NamedTuple):
    """Detects that memory has been freed or moved: `ask()` then no longer returns `answer`."""

    ask: Callable[[], object]
    answer: object


class Array(NamedTuple):
    """One of the caller's arrays, described in terms that do not depend on its framework."""

    address: int
    spec: ArraySpec
    #: Its GPU as this process counts, or None for host memory.
    gpu: int | None
    #: The package whose current stream orders work on it, a stream's handle, or "" if unknown.
    framework: str | int
    #: Whatever keeps the memory alive.
    owner: object
    read_only: bool = False
    #: For pinned host memory: the GPU whose stream may still be copying to it.
    pinned_for: int | None = None
    #: Checks that the framework has not freed or moved the memory.
    probes: tuple[Probe, ...] = ()
    #: Whether exporting it by DLPack made the default stream wait for the work queued on it.
    ordered_default_stream: bool = False

    @property
    def identity(self) -> Hashable:
        """Equal for arrays that are the very same. None for an empty one."""
        return (self.address, self.spec) if self.spec.nbytes else None

    @property
    def origin(self) -> tuple[int, str | int] | None:
        """Its `ordering.Origin`, or None for plain host memory, on which no stream works."""
        gpu = self.pinned_for if self.gpu is None else self.gpu
        return None if gpu is None else (gpu, self.framework)


class Likeness(NamedTuple):
    """What `allocate_like` copies from an array."""

    dtype: str
    shape: tuple[int, ...]
    #: "cpu" or "cuda:N".
    device: str
    #: Equal for arrays that are the very same. None for an empty one.
    identity: Hashable


def describe_all(arrays: Any) -> tuple[list[str], list[Array]]:
    """Names ("" for none) and descriptions of an array, a list of them or a dict of them."""
    return _for_each(_describe, arrays)


def likeness_of_all(arrays: Any) -> tuple[list[str], list[Likeness]]:
    """`describe_all` for arrays that need have no memory."""
    return _for_each(_likeness, arrays)


def _for_each(describe: Callable[[Any], T], arrays: Any) -> tuple[list[str], list[T]]:
    if isinstance(arrays, Mapping):
        names, values = list(arrays), list(arrays.values())
        for name in names:
            if not isinstance(name, str) or not name or re.search("[\ud800-\udfff]", name):
                raise InvalidRequest(f"arrays: keys must be non-empty strings, not {name!r}")
    else:
        values = list(arrays) if isinstance(arrays, list | tuple) else [arrays]
        names = [""] * len(values)
    described = []
    for position, (name, value) in enumerate(zip(names, values, strict=True)):
        try:
            described.append(describe(value))
        except Error as error:
            raise type(error)(f"part {name or position!r}: {error}") from None
    return names, described


def _is_tensor(value: Any, torch: Any) -> bool:
    """PyTorch has no `Tensor` yet if another thread is importing it."""
    return isinstance(value, getattr(torch, "Tensor", ()))


def _likeness(value: Any) -> Likeness:
    torch = sys.modules.get("torch")
    if _is_tensor(value, torch) and value.is_meta:
        _check_plain(value, torch)
        # With no address to go by, tied tensors are those that view one storage in the same way.
        storage, dtype = value.untyped_storage()._cdata, dtypes.name_of(value.dtype)
        view = storage, value.storage_offset(), value.stride(), value.shape, dtype
        return Likeness(dtype, tuple(value.shape), "cpu", view)
    if type(value).__name__ == "ShapeDtypeStruct":  # JAX's array with no memory.
        return Likeness(dtypes.name_of(value.dtype), tuple(value.shape), "cpu", id(value))
    array = _describe(value)
    device = "cpu" if array.gpu is None else f"cuda:{array.gpu}"
    return Likeness(array.spec.dtype, array.spec.shape, device, array.identity)


def _describe(value: Any) -> Array:
    torch = sys.modules.get("torch")
    if _is_tensor(value, torch):
        return _from_torch(value, torch)
    if isinstance(value, np.ndarray):
        if value.dtype.hasobject:
            raise Unsupported("it holds pointers to Python objects; pass astype() of a number type")
        if str(value.dtype) not in dtypes.DTYPES:
            raise InvalidRequest(f"dtype: {value.dtype} cannot be served; pass view('uint8')")
        spec = checked_spec(dtypes.name_of(value.dtype), value.shape, value.strides)
        array = Array(value.ctypes.data, spec, None, "", value, not value.flags.writeable)
        base: Any = value
        while isinstance(base, np.ndarray):
            base = base.base
        # A view from `Tensor.numpy()` dangles if that tensor's memory moves, so watch the tensor.
        from_torch = _is_tensor(base, torch)
        return array._replace(probes=_torch_probes(base)) if from_torch else array
    if type(value).__module__ == "gpuferry._memory.views":  # That module imports this one.
        described: Array = value.described()
        return described
    if hasattr(value, "toarray"):
        raise Unsupported("it is sparse; pass toarray(), or its data and index arrays")
    if hasattr(value, "__dlpack__"):
        return _from_dlpack(value)
    if hasattr(value, "__cuda_array_interface__"):
        return _from_interface(value)
    try:
        return _describe(np.asarray(memoryview(value)))
    except (TypeError, ValueError, BufferError) as error:
        cause = "" if isinstance(error, TypeError) else f" ({error})"
        raise InvalidRequest(
            f"a {type(value).__name__} is not an array{cause}; pass one that has DLPack, "
            "__cuda_array_interface__ or the buffer protocol"
        ) from None


def _check_plain(tensor: Any, torch: Any) -> None:
    plain = type(tensor).__torch_dispatch__ is torch.Tensor.__torch_dispatch__
    for unfit, kind, instead in (
        (hasattr(tensor, "to_local"), "a DTensor", "to_local(), which is this rank's shard"),
        (not plain, f"a {type(tensor).__name__}", "the plain tensors inside it"),
        (tensor.is_nested, "nested", "unbind()"),
        (tensor.layout != torch.strided, "not dense", "to_dense(), or its values and indices"),
        (tensor.is_quantized, "quantized", "int_repr()"),
    ):
        if unfit:
            raise Unsupported(f"it is {kind}; pass {instead}")


def _from_torch(tensor: Any, torch: Any) -> Array:
    # The tensor's own attributes are used, not DLPack, which refuses parameters, and tensors on any
    # GPU but the current one.
    _check_plain(tensor, torch)
    if tensor.device.type not in ("cpu", "cuda"):
        raise Unsupported(f"it is on {tensor.device}; pass {_SUPPORTED_DEVICES}")
    if tensor.is_conj() or tensor.is_neg():
        raise Unsupported("its bytes are not its values; pass resolve_conj().resolve_neg()")
    strides = [stride * tensor.element_size() for stride in tensor.stride()]
    spec = checked_spec(dtypes.name_of(tensor.dtype), tensor.shape, strides)
    gpu = tensor.device.index if tensor.is_cuda else None
    storage = tensor.untyped_storage()
    if spec.nbytes and storage.nbytes() < tensor.storage_offset() * spec.itemsize + spec.high:
        raise InvalidRequest("its storage has been freed or shrunk, as resize_(0) does")
    # Hold the storage as well as the tensor, since assigning to `tensor.data` would drop it.
    array = Array(tensor.data_ptr(), spec, gpu, "torch", (tensor, storage))
    array = array._replace(probes=_torch_probes(tensor) if spec.nbytes else ())
    pinned = gpu is None and torch.cuda.is_initialized() and tensor.is_pinned()
    return array._replace(pinned_for=torch.cuda.current_device()) if pinned else array


def _torch_probes(tensor: Any) -> tuple[Probe, ...]:
    return tuple(Probe(ask, ask()) for ask in (tensor.data_ptr, tensor.untyped_storage().nbytes))


def _from_dlpack(value: Any) -> Array:
    framework = "jax" if hasattr(value, "block_until_ready") else _package(value)
    if framework == "jax":
        # JAX's arrays never change once computed, so no transfer needs to wait for a stream.
        value.block_until_ready()
    try:
        flags = dlpack.flags_of(capsule := dlpack.export(value))
    except (BufferError, RuntimeError, TypeError, ValueError) as error:
        raise Unsupported(f"it cannot be exported: {error}") from None
    if flags & dlpack.IS_COPIED:
        raise Unsupported("it can only be exported as a copy, and a put would land in that copy")
    tensor = dlpack.tensor_in(capsule)
    kind = dtypes.Dtype(tensor.code, tensor.bits * tensor.lanes // 8)
    names = [name for name, dtype in dtypes.DTYPES.items() if dtype == kind]
    if not names or flags & dlpack.PADDED:
        raise Unsupported(f"DLPack type {tensor.code} of {tensor.bits} bits: pass a view as uint8")
    on_gpu = tensor.device_type in dlpack.ON_GPU
    if not on_gpu and tensor.device_type not in dlpack.ON_HOST:
        raise Unsupported(
            f"it is on DLPack device type {tensor.device_type}; pass {_SUPPORTED_DEVICES}"
        )
    steps = tensor.strides[: tensor.ndim] if tensor.strides else []
    spec = checked_spec(names[0], tensor.shape[: tensor.ndim], [s * kind.itemsize for s in steps])
    address = (tensor.data or 0) + tensor.byte_offset
    array = Array(address, spec, None, framework, (value, capsule), bool(flags & dlpack.READ_ONLY))
    if tensor.device_type == dlpack.CPU or not spec.nbytes:
        return array._replace(gpu=tensor.device_id) if on_gpu else array
    # For managed and pinned memory, DLPack's device id is always 0.
    if tensor.device_type == dlpack.CUDA_MANAGED:
        array = array._replace(gpu=driver.load().gpu_of(address) or 0)
    elif on_gpu:
        array = array._replace(gpu=tensor.device_id)
    else:
        array = array._replace(pinned_for=driver.load().pinned_by(address))
    return array._replace(ordered_default_stream=framework != "jax")


def _from_interface(value: Any) -> Array:
    interface = value.__cuda_array_interface__
    dtype = dtypes.name_of(interface["typestr"])
    spec = checked_spec(dtype, interface["shape"], interface.get("strides") or ())
    address = interface["data"][0]
    gpu = driver.load().gpu_of(address) if spec.nbytes else None
    framework = interface.get("stream") or _package(value)
    pinned_for = driver.load().pinned_by(address) if spec.nbytes and gpu is None else None
    return Array(address, spec, gpu, framework, value, bool(interface["data"][1]), pinned_for)


def _package(value: object) -> str:
    return type(value).__module__.partition(".")[0]
