"""The header of a GGUF file, from which the router takes the metadata and shards the tensors."""

import math
import struct
from pathlib import Path
from typing import Any, NamedTuple

import gguf
import numpy as np

FLOAT_TYPES = "F32", "F16", "BF16"
BLOCK_TYPES = "Q4_0", "Q4_1", "Q5_0", "Q5_1", "Q8_0", "Q4_K", "Q5_K", "Q6_K", "MXFP4"

# Several times what the largest models have.
_MOST_BYTES, _MOST_ENTRIES, _MOST_ELEMENTS = 128 << 20, 1 << 16, 1 << 22
_MOST_DIMENSIONS = 4  # as in ggml
_KINDS = {kind.value: kind.name for kind in gguf.GGMLQuantizationType}
_LENGTH = struct.Struct("<Q").unpack_from


class GgufError(Exception):
    """Its message names the file."""


class TensorInfo(NamedTuple):
    name: str
    type: str
    shape: tuple[int, ...]  # as torch has it
    offset: int
    bytes: int


class Header(NamedTuple):
    metadata: dict[str, Any]
    tensors: dict[str, TensorInfo]
    bytes: int


def read_header(path: Path, title: str, arrays: bool = True) -> Header:
    """Without `arrays`, those in the metadata are left empty."""
    try:
        reader = _Reader(path, title, arrays)
        metadata = {name: reader.value_of(field) for name, field in reader.fields.items()}
    except OSError as error:
        raise GgufError(f"cannot read {title}: {error}") from None
    except (ValueError, LookupError, ArithmeticError, struct.error) as error:
        raise GgufError(
            f"{title} is truncated or damaged, or is not a GGUF file ({error!s:.200}); "
            "fetch it again"
        ) from None
    return Header(metadata, reader.infos, int(reader.data_offset))


def unsupported(what: str, kind: str) -> GgufError:
    supported = ", ".join([*BLOCK_TYPES, *FLOAT_TYPES])
    return GgufError(f"{what} is {kind}, which is not supported; these are: {supported}")


class _Reader(gguf.GGUFReader):
    """The library makes an object of each element of an array: seconds, for a vocabulary.

    It also believes every count, so one wrong bit could have it read gigabytes as a header.
    """

    def __init__(self, path: Path, title: str, arrays: bool) -> None:
        self.infos: dict[str, TensorInfo] = {}
        self._title, self._keeps_arrays = title, arrays
        super().__init__(path)

    def value_of(self, field: gguf.ReaderField) -> Any:
        if field.types[0] != gguf.GGUFValueType.ARRAY:
            return field.contents()
        return field.parts[-1].values

    def _get(self, offset: int, dtype: Any, count: int = 1, override_order: Any = None) -> Any:
        end = int(offset) + np.dtype(dtype).itemsize * int(count)
        _at_most(end, min(len(self.data), _MOST_BYTES), "bytes of header")
        return super()._get(offset, dtype, count, override_order)

    def _build_fields(self, offs: int, count: int) -> int:
        if self.endianess != gguf.GGUFEndian.LITTLE:
            raise GgufError(f"{self._title} is big-endian, which is not supported")
        return super()._build_fields(offs, _at_most(count, _MOST_ENTRIES, "keys"))

    def _build_tensor_info(self, offs: int, count: int) -> Any:
        return super()._build_tensor_info(offs, _at_most(count, _MOST_ENTRIES, "tensors"))

    def _build_tensors(self, start_offs: int, fields: list[gguf.ReaderField]) -> None:
        """The library's sizes and offsets wrap around at 64 bits."""
        for field in fields:
            dimensions, [number], [offset] = field.parts[3:]
            _at_most(len(dimensions), _MOST_DIMENSIONS, f"dimensions in {field.name}")
            shape, start = tuple(dimensions.tolist()[::-1]), int(start_offs) + int(offset)
            if (kind := _KINDS.get(number, f"of type {number}")) not in BLOCK_TYPES + FLOAT_TYPES:
                raise unsupported(f"{field.name:.200} in {self._title}", kind)
            block, block_bytes = gguf.GGML_QUANT_SIZES[gguf.GGMLQuantizationType[kind]]
            if not (shape and all(shape)) or shape[-1] % block:
                raise ValueError(f"{field.name} is {kind} of shape {list(shape)}")
            if field.name in self.infos:
                raise ValueError(f"{field.name} is there twice")
            size = math.prod(shape) // block * block_bytes
            if start + size > len(self.data):
                raise ValueError(f"it ends before {field.name} does")
            self.infos[field.name] = TensorInfo(field.name, kind, shape, start, size)

    def _get_field_parts(self, orig_offs: int, raw_type: int) -> Any:
        if raw_type != gguf.GGUFValueType.ARRAY:
            return super()._get_field_parts(orig_offs, raw_type)
        data, start = memoryview(self.data)[:_MOST_BYTES], int(orig_offs)
        (kind, count), end, values = struct.unpack_from("<IQ", data, start), start + 12, []
        _at_most(count, _MOST_ELEMENTS, "elements in an array")
        if kind == gguf.GGUFValueType.STRING:
            for _ in range(count):
                first, end = end + 8, end + 8 + _LENGTH(data, end)[0]
                if self._keeps_arrays and end <= len(data):
                    values.append(str(data[first:end], "utf-8", "replace"))
            _at_most(end, len(data), "bytes of header")
        else:
            numbers = self._get(end, self.gguf_scalar_to_np[gguf.GGUFValueType(kind)], count)
            end, values = end + numbers.nbytes, numbers.tolist() if self._keeps_arrays else []
        return end - start, [_Array(values)], [0], [gguf.GGUFValueType.ARRAY]


class _Array(NamedTuple):
    values: list[Any]


def _at_most(count: int, most: int, what: str) -> int:
    if count > most:
        raise ValueError(f"it claims {count:,} {what}; the limit is {most:,}")
    return count
