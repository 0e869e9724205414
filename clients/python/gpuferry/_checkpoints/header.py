"""Read and write the header of a safetensors file.

A file is the header's length as 8 bytes, the header as JSON, and then the tensors end to end.
"""

import json
import math
import re
from collections.abc import Callable, Mapping, Sequence
from itertools import islice
from typing import Any, NamedTuple

from gpuferry._shared import dtypes
from gpuferry._shared.array_spec import ArraySpec, checked_spec
from gpuferry.errors import Error, InvalidRequest, LimitExceeded, Unsupported

#: The `safetensors` library has the same limit.
MAX_HEADER_BYTES = 100_000_000
# A tensor takes about 13 items. Parsing as many as fit those bytes would take gigabytes.
_MOST_ITEMS = 1 << 21
_ITEM = re.compile(rb'"[^"]*"?|[,\[{]')

_METADATA = "__metadata__"
_PACKED_FLOAT4 = "float4_e2m1fn_x2"
_DTYPES = {
    "BOOL": "bool",
    **{f"I{bits}": f"int{bits}" for bits in (8, 16, 32, 64)},
    **{f"U{bits}": f"uint{bits}" for bits in (8, 16, 32, 64)},
    **{f"F{bits}": f"float{bits}" for bits in (16, 32, 64)},
    "BF16": "bfloat16",
    "C64": "complex64",
    "F8_E4M3": "float8_e4m3fn",
    "F8_E4M3FNUZ": "float8_e4m3fnuz",
    "F8_E5M2": "float8_e5m2",
    "F8_E5M2FNUZ": "float8_e5m2fnuz",
    "F8_E8M0": "float8_e8m0fnu",
}
_CODES = {dtype: code for code, dtype in _DTYPES.items()}
# The bits in an element of each dtype that is smaller than a byte.
_BITS = {"F4": 4, "F6_E2M3": 6, "F6_E3M2": 6}
# What people open by mistake, by how it begins.
_OTHER_FORMATS = {
    rb"version https://git-lfs": "a Git LFS pointer; fetch the file with `git lfs pull`",
    rb"PK\x03\x04": "a zip archive, such as the pickle that torch.save writes",
    rb"\x80[\x02-\x05]": "a pickle, which can run code and so is never read",
    rb"GGUF": "a GGUF file",
    rb"\s*<": "a web page",
}
_SURROGATE = re.compile("[\ud800-\udfff]")


class Tensor(NamedTuple):
    """One tensor of a file."""

    name: str
    spec: ArraySpec
    #: From the start of the file.
    offset: int


class Header(NamedTuple):
    """What a file says of itself."""

    #: In the order of their offsets.
    tensors: list[Tensor]
    metadata: dict[str, str]


def read_header(read: Callable[[int, int], bytes], size: int) -> Header:
    """Check the header of a file of `size` bytes, whose bytes `read(count, offset)` gives."""
    first = read(64, 0)
    length = int.from_bytes(first[:8], "little")
    # A length can begin with any of those formats' first bytes, so they only explain a failure.
    if length > min(size - 8, MAX_HEADER_BYTES):
        for pattern, what in _OTHER_FORMATS.items():
            if re.match(pattern, first) and first[8:9] != b"{":
                raise InvalidRequest(f"is not safetensors, but {what}")
    if size < 8:
        raise InvalidRequest(f"has only {size} bytes, which is too few for a header")
    if length > MAX_HEADER_BYTES:
        if not first[8:].lstrip().startswith(b"{"):
            raise InvalidRequest("is not a safetensors file")
        raise LimitExceeded(f"claims a header of {length} bytes; the limit is {MAX_HEADER_BYTES}")
    if length > size - 8:
        raise InvalidRequest(
            f"is cut short: its header needs {8 + length} bytes, but it has {size}"
        )
    entries = parse_object(read(length, 8), "its header")
    metadata = entries.pop(_METADATA, None)
    metadata = checked_metadata({} if metadata is None else metadata)
    tensors = [_tensor(name, entry, 8 + length) for name, entry in entries.items()]
    tensors.sort(key=lambda it: (it.offset, it.spec.nbytes))
    _check_tiling(tensors, 8 + length, size)
    return Header(tensors, metadata)


def parse_object(data: bytes, what: str) -> dict[str, Any]:
    """Parse a JSON object. A key that comes twice is refused, since readers would disagree."""

    def without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        found: dict[str, Any] = {}
        for key, value in pairs:
            if key in found:
                raise InvalidRequest(f"{what} names {key[:200]!r} twice")
            found[key] = value
        return found

    if len(data) > _MOST_ITEMS:
        unescaped = data.replace(b"\\\\", b"").replace(b'\\"', b"")
        if any(islice(_ITEM.finditer(unescaped), _MOST_ITEMS, None)):
            raise LimitExceeded(f"{what} has more than {_MOST_ITEMS} strings, commas and brackets")
    try:
        parsed = json.loads(data, object_pairs_hook=without_repeats)
    except (ValueError, RecursionError) as error:
        raise InvalidRequest(f"{what} is not valid JSON: {error}") from None
    if not isinstance(parsed, dict):
        raise InvalidRequest(f"{what} is not a JSON object")
    return parsed


def checked_metadata(metadata: Any) -> dict[str, str]:
    if not isinstance(metadata, Mapping):
        raise InvalidRequest(f"metadata: must map text to text, but is a {type(metadata).__name__}")
    for key, value in metadata.items():
        if not all(isinstance(it, str) and not _SURROGATE.search(it) for it in (key, value)):
            raise InvalidRequest(f"metadata: {str(key)[:200]!r} and its value must both be text")
    return dict(metadata)


def _tensor(name: str, entry: Any, data_start: int) -> Tensor:
    try:
        if not name or _SURROGATE.search(name):
            raise InvalidRequest("its name is empty, or is not text")
        match entry:
            case {"dtype": str(code), "shape": [*shape], "data_offsets": [begin, end]}:
                if not all(type(it) is int and 0 <= it < 1 << 64 for it in (*shape, begin, end)):
                    raise InvalidRequest("its shape and data_offsets must be whole numbers")
            case _:
                raise InvalidRequest("needs a dtype, a shape and two data_offsets")
        spec = _spec(code, shape)
        if end - begin != spec.nbytes:
            raise InvalidRequest(
                f"{code} of shape {shape} takes {spec.nbytes} bytes, "
                f"but its data_offsets are {begin} and {end}"
            )
    except Error as error:
        raise type(error)(f"tensor {name[:200]!r}: {error}") from None
    return Tensor(name, spec, data_start + begin)


def _spec(code: str, shape: list[int]) -> ArraySpec:
    if code in _DTYPES:
        return checked_spec(_DTYPES[code], shape)
    if code not in _BITS:
        raise Unsupported(f"its dtype, {code[:40]!r}, is not known")
    bits = checked_spec("uint8", shape).nbytes * _BITS[code]
    if bits % 8:
        raise InvalidRequest(f"{code} of shape {shape} does not fill whole bytes")
    if code == "F4" and shape[-1] % 2 == 0:
        return checked_spec(_PACKED_FLOAT4, [*shape[:-1], shape[-1] // 2])
    return checked_spec("uint8", [bits // 8])  # No framework has a dtype for it.


def _check_tiling(tensors: Sequence[Tensor], start: int, size: int) -> None:
    """The format allows no overlap, and no byte that belongs to nothing."""
    end, last = start, ""
    for name, spec, offset in tensors:
        if offset < end:
            raise InvalidRequest(f"tensors {last[:200]!r} and {name[:200]!r} overlap")
        if offset > end:
            raise InvalidRequest(f"{offset - end} bytes before {name[:200]!r} belong to no tensor")
        end, last = offset + spec.nbytes, name
    if end > size:
        raise InvalidRequest(f"is cut short: its tensors need {end} bytes, but it has {size}")
    if end < size:
        raise InvalidRequest(f"its last {size - end} bytes belong to no tensor")


def write_header(
    specs: Mapping[str, ArraySpec], metadata: Mapping[str, str]
) -> tuple[bytes, list[Tensor]]:
    """The first bytes of a file for these tensors, and where each of them goes."""
    entries: dict[str, Any] = {_METADATA: metadata} if metadata else {}
    offsets, end = {}, 0
    # With the widest dtypes first, each tensor is aligned, as readers that map the file need.
    for name, spec in sorted(specs.items(), key=lambda it: -dtypes.itemsize(it[1].dtype)):
        if name == _METADATA:
            raise InvalidRequest(f"part {name!r}: safetensors reserves that name")
        code, shape = _code_and_shape(name, spec)
        offsets[name], end = end, end + spec.nbytes
        entries[name] = {"dtype": code, "shape": shape, "data_offsets": [offsets[name], end]}
    text = json.dumps(entries, ensure_ascii=False, separators=(",", ":")).encode()
    text = text.ljust(8 * math.ceil(len(text) / 8))
    if len(text) > MAX_HEADER_BYTES:
        raise LimitExceeded(f"the header needs {len(text)} bytes; the limit is {MAX_HEADER_BYTES}")
    tensors = [Tensor(name, specs[name], 8 + len(text) + at) for name, at in offsets.items()]
    return len(text).to_bytes(8, "little") + text, tensors


def _code_and_shape(name: str, spec: ArraySpec) -> tuple[str, list[int]]:
    if spec.dtype in _CODES:
        return _CODES[spec.dtype], list(spec.shape)
    if spec.dtype == _PACKED_FLOAT4 and spec.shape:
        return "F4", [*spec.shape[:-1], 2 * spec.shape[-1]]
    raise Unsupported(f"part {name!r}: safetensors has no {spec.dtype} of shape {spec.shape}")
