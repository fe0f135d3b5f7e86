"""Weighs a protobuf message before it is parsed: two of its bytes can become a hundred.

Protobuf's own parser takes no limit on memory, and cannot count fields without making them.
"""

from functools import cache

from google.protobuf.descriptor import Descriptor

from shardline_router.errors import RequestError

MAX_FIELDS = 500_000  # A bias for each token of any vocabulary is under this.

_FIELD_BYTES = 128
_PACKED_BYTES = 8  # for each byte of a list of numbers, whose array grows by doubling
_VARINT, _DELIMITED = 0, 2
_FIXED_SIZES = {1: 8, 5: 4}  # by wire type


def weigh(data: bytes, kind: Descriptor) -> int:
    """About how much more than its bytes the message needs once it is parsed."""
    fields = packed = 0
    unread = [(0, len(data), kind)]
    while unread:
        at, end, kind = unread.pop()
        nested, numbers = _layout(kind)
        while at < end:
            if (fields := fields + 1) > MAX_FIELDS:
                raise RequestError(f"the request has more than the limit of {MAX_FIELDS:,} fields")
            tag, at = _varint(data, at, end)
            number, wire_type = tag >> 3, tag & 7
            if wire_type == _VARINT:
                size, at = 0, _varint(data, at, end)[1]
            elif wire_type == _DELIMITED:
                size, at = _varint(data, at, end)
                if number in nested:
                    unread.append((at, at + size, nested[number]))
                elif number in numbers:
                    packed += size
            elif not (size := _FIXED_SIZES.get(wire_type, 0)):
                raise _malformed()
            if (at := at + size) > end:
                raise _malformed()
    return fields * _FIELD_BYTES + packed * _PACKED_BYTES


@cache
def _layout(kind: Descriptor) -> tuple[dict[int, Descriptor], set[int]]:
    """By number, its fields that have fields of their own, and its lists of numbers."""
    nested = {
        field.number: inner
        for field in kind.fields
        if (inner := field.message_type) and not _is_plain_map_entry(inner)
    }
    return nested, {field.number for field in kind.fields if field.is_packed}


def _is_plain_map_entry(kind: Descriptor) -> bool:
    return kind.GetOptions().map_entry and not kind.fields_by_name["value"].message_type


def _varint(data: bytes, at: int, end: int) -> tuple[int, int]:
    """Its value, and where the next thing starts."""
    if at < end and data[at] < 0x80:
        return data[at], at + 1
    value = 0
    for place, byte in enumerate(data[at : min(at + 10, end)]):
        value |= (byte & 0x7F) << 7 * place
        if byte < 0x80:
            return value, at + place + 1
    raise _malformed()


def _malformed() -> RequestError:
    return RequestError("the request is not valid: it is not in protobuf's wire format")
