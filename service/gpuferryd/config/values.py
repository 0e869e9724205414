"""The types of settings that people write in more than one way: sizes, times, modes and paths."""

import os
import re
from pathlib import Path
from typing import Annotated, ClassVar

from pydantic import BeforeValidator, ByteSize, FilePath, StringConstraints, TypeAdapter

from gpuferry._shared.target import typed_path

_SECONDS_IN = {"us": 1e-6, "ms": 1e-3, "s": 1, "sec": 1, "m": 60, "min": 60, "h": 3600}
# The whole text must match, or "1,5GB" would be read as far as its comma.
_WITH_UNIT = re.compile(r"\s*(\d*\.?\d+)\s*([a-z]+)\s*", re.IGNORECASE)


class _ByteSize(ByteSize):
    """With Kubernetes' spellings too, such as `Mi`."""

    byte_sizes: ClassVar[dict[str, float]] = {  # type: ignore[misc]
        **ByteSize.byte_sizes,
        **{f"{prefix}i": ByteSize.byte_sizes[f"{prefix}ib"] for prefix in "kmgtp"},
    }


_BYTE_SIZE = TypeAdapter(_ByteSize)


def _bytes(value: object) -> object:
    if not isinstance(value, str) or not re.search("[a-z]", value, re.IGNORECASE):
        return value
    match = _WITH_UNIT.fullmatch(value)
    if not match or match[2].lower() not in _ByteSize.byte_sizes:
        raise ValueError("it is no size, such as 4096, 256MiB or 1.5GB")
    return int(_BYTE_SIZE.validate_python(value))


def _seconds(value: object) -> object:
    # pydantic's own durations are ISO 8601's, such as PT10S.
    if not isinstance(value, str) or not re.search(r"[a-z]\s*$", value, re.IGNORECASE):
        return value
    match = _WITH_UNIT.fullmatch(value)
    if not match or match[2].lower() not in _SECONDS_IN:
        raise ValueError(f"it is no time: give a number, and one of {', '.join(_SECONDS_IN)}")
    return float(match[1]) * _SECONDS_IN[match[2].lower()]


def _mode(value: object) -> object:
    if not isinstance(value, int | float):  # Helm writes every number as a float.
        return value
    # TOML's 0o660 and YAML's 0660 arrive as 432, which must not pass for the mode 432.
    if value <= 0o777:
        raise ValueError('write its octal digits with no prefix, as 660, or in quotes, as "0660"')
    return str(value).removesuffix(".0")


def _path(value: object) -> object:
    return typed_path(os.fspath(value)) if isinstance(value, str | Path) else value


def _partition_key(value: object) -> object:
    try:
        key = int(value, 0) if isinstance(value, str) else value
    except ValueError:
        key = None
    if not isinstance(key, int | float) or not 0 < key <= 0xFFFF or key == 0x8000:
        raise ValueError("it is no partition key, such as 0x8001")
    return key


def _gpu_and_nic(value: object) -> object:
    if isinstance(value, str) and not re.fullmatch("[^=]+=[^=]+", value):
        raise ValueError(f"{value!r} is not GPU=DEVICE, such as 0=mlx5_0")
    return value


def _lowered(value: object) -> object:
    return value.strip().lower() if isinstance(value, str) else value


AnyCase = BeforeValidator(_lowered)
Size = Annotated[int, BeforeValidator(_bytes)]
Seconds = Annotated[float, BeforeValidator(_seconds)]
Mode = Annotated[str, StringConstraints(pattern="^0?[0-7]{3}$"), BeforeValidator(_mode)]
PartitionKey = Annotated[int, BeforeValidator(_partition_key)]
GpuAndNic = Annotated[str, BeforeValidator(_gpu_and_nic)]
Directory = Annotated[Path, BeforeValidator(_path)]
File = Annotated[FilePath, BeforeValidator(_path)]
