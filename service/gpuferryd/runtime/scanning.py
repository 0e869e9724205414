"""Walk a protobuf message's wire format, to learn what decoding it would take.

Two bytes on the wire can be a whole message in memory, so a size in bytes bounds nothing.
"""

from collections.abc import Sequence
from functools import cache
from typing import Any, TypeAlias

import numpy as np
from google.protobuf.descriptor import FieldDescriptor
from google.protobuf.message import DecodeError

from gpuferry.errors import LimitExceeded
from gpuferryd.config.settings import MIB, Settings
from gpuferryd.runtime.checks import CheckBudget

Data: TypeAlias = bytes | bytearray

_VARINT, _FIXED64, _DELIMITED, _FIXED32 = 0, 1, 2, 5
# What upb holds for each of these, with room for its arrays' doubling. A plain field takes far
# less, but counting it as this much also bounds the time that a scan can take.
_MESSAGE_BYTES, _FIELD_BYTES, _NUMBER_BYTES = 128, 64, 16
# No name, token or path comes near this, and errors quote them.
_LONGEST_TEXT = 64 << 10
_TEXT, _BYTES, _NUMBERS = "text", "bytes", "numbers"


@cache
def _contents(descriptor: Any) -> dict[int, Any]:
    """For each field's number: what a length-delimited value holds. For a message, its contents."""
    kinds = {FieldDescriptor.TYPE_STRING: _TEXT, FieldDescriptor.TYPE_BYTES: _BYTES}
    return {
        field.number: _contents(field.message_type)
        if field.message_type
        else kinds.get(field.type, _NUMBERS)
        for field in descriptor.fields
    }


def _varint(data: Data, at: int) -> tuple[int, int]:
    """A number, and where the next item begins."""
    value = 0
    for shift in range(0, 70, 7):
        value |= ((byte := data[at]) & 127) << shift
        at += 1
        if byte < 128:
            return value, at
    raise DecodeError


class _Scan:
    """One walk over one message, which adds up what decoding it would take."""

    def __init__(self, data: Data, limits: Settings, budget: CheckBudget) -> None:
        self._data, self._budget, self._limits = data, budget, limits
        self._most_bytes = 2 * max(limits.max_message_bytes, 128 * MIB)
        # The longest lists: a transfer's two sides, or a region's parts and their memory.
        self._most_items = 2 * limits.max_parts + limits.client_mappings + limits.client_descriptors
        self.size = self._fields = 0

    def walk(self, contents: dict[int, Any], at: int, end: int) -> None:
        data, items = self._data, 0
        while at < end:
            self.size += _FIELD_BYTES
            self._fields += 1
            if not self._fields & 1023:
                self._budget.spend(1024 * 700)
                self.check_size()
            tag, at = (data[at], at + 1) if data[at] < 128 else _varint(data, at)
            if (wire := tag & 7) not in (_VARINT, _DELIMITED):
                at += 8 if wire == _FIXED64 else 4 if wire == _FIXED32 else 0
                continue
            length, at = (data[at], at + 1) if data[at] < 128 else _varint(data, at)
            if wire == _VARINT:
                continue
            if at + length > end:
                raise DecodeError
            if type(kind := contents.get(tag >> 3, _BYTES)) is dict:
                self.size += _MESSAGE_BYTES - _FIELD_BYTES
                if (items := items + 1) > self._most_items:
                    raise LimitExceeded(
                        "a request has more selections or parts than "
                        f"max_parts ({self._limits.max_parts}) allows"
                    )
                self.walk(kind, at, at + length)
            else:
                self._count_value(kind, at, length)
            at += length

    def _count_value(self, kind: str, at: int, length: int) -> None:
        if kind == _TEXT and length > _LONGEST_TEXT:
            raise LimitExceeded(f"a request has a text of more than {_LONGEST_TEXT} bytes")
        if kind != _NUMBERS:
            self.size += length
        elif length < 256:
            self.size += _NUMBER_BYTES * length
        else:
            self._budget.spend(length)
            for begin in range(at, at + length, MIB):  # A number's last byte is below 128.
                piece = np.frombuffer(self._data, np.uint8, min(MIB, at + length - begin), begin)
                self.size += _NUMBER_BYTES * int(np.count_nonzero(piece < 128))

    def check_size(self) -> None:
        if self.size > self._most_bytes:
            raise LimitExceeded(
                f"a request has so many items that it would take more than {self._most_bytes} "
                "bytes to decode; split it, or pack its integers"
            )


def decoded_size(descriptor: Any, data: Data, limits: Settings, budget: CheckBudget) -> int:
    """About how much memory a message takes once decoded. Raises if that is too much."""
    scan = _Scan(data, limits, budget)
    try:
        scan.walk(_contents(descriptor), 0, len(data))
    except IndexError:
        raise DecodeError from None
    scan.check_size()
    return scan.size


def leading_number(head: Data, path: Sequence[int]) -> int:
    """The integer at a path of field numbers, if it comes first in a message's head, or else 0.

    Encoders write fields in the order of their numbers, and ids are field 1.
    """
    at = 0
    try:
        for depth, wanted in enumerate(path, start=1):
            while True:
                tag, at = _varint(head, at)
                value, at = _varint(head, at)
                if tag == wanted << 3 | (_VARINT if depth == len(path) else _DELIMITED):
                    break
                if tag & 7 != _VARINT:
                    return 0
    except (IndexError, DecodeError):
        return 0
    return value % (1 << 64)
