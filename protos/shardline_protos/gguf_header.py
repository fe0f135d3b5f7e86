"""The header of a GGUF file, from which the router takes the metadata and shards the tensors."""

import struct
from pathlib import Path
from typing import Any, NamedTuple

import gguf

FLOAT_TYPES = "F32", "F16", "BF16"
BLOCK_TYPES = "Q4_0", "Q4_1", "Q5_0", "Q5_1", "Q8_0", "Q4_K", "Q5_K", "Q6_K", "MXFP4"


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
    if reader.endianess != gguf.GGUFEndian.LITTLE:
        raise GgufError(f"{title} is big-endian, which is not supported")
    tensors = {}
    for each in reader.tensors:
        kind, shape = each.tensor_type.name, tuple(each.shape.tolist()[::-1])
        tensors[each.name] = TensorInfo(each.name, kind, shape, each.data_offset, each.n_bytes)
    return Header(metadata, tensors, int(reader.data_offset))


def unsupported(what: str, kind: str) -> GgufError:
    supported = ", ".join([*BLOCK_TYPES, *FLOAT_TYPES])
    return GgufError(f"{what} is {kind}, which is not supported; these are: {supported}")


class _Reader(gguf.GGUFReader):
    """The library makes an object of each element of an array: seconds, for a vocabulary."""

    def __init__(self, path: Path, title: str, arrays: bool) -> None:
        self._title, self._keeps_arrays = title, arrays
        super().__init__(path)

    def value_of(self, field: gguf.ReaderField) -> Any:
        if field.types[0] != gguf.GGUFValueType.ARRAY:
            return field.contents()
        return field.parts[-1].values

    def _build_tensors(self, start_offs: int, fields: list[gguf.ReaderField]) -> None:
        """The library would take a type that it does not know for damage."""
        names = {kind.value: kind.name for kind in gguf.GGMLQuantizationType}
        for field in fields:
            number = int(field.parts[4][0])
            if (kind := names.get(number, f"of type {number}")) not in (*BLOCK_TYPES, *FLOAT_TYPES):
                raise unsupported(f"{field.name} in {self._title}", kind)
        super()._build_tensors(start_offs, fields)

    def _get_field_parts(self, orig_offs: int, raw_type: int) -> Any:
        if raw_type != gguf.GGUFValueType.ARRAY:
            return super()._get_field_parts(orig_offs, raw_type)
        data, start = memoryview(self.data), int(orig_offs)
        (kind, count), end, values = struct.unpack_from("<IQ", data, start), start + 12, []
        if count > len(data):
            raise ValueError(f"an array of {count} elements")
        if kind == gguf.GGUFValueType.STRING:
            for _ in range(count):
                first, end = end + 8, end + 8 + _LENGTH(data, end)[0]
                if self._keeps_arrays:
                    values.append(str(data[first:end], "utf-8", "replace"))
        else:
            numbers = self._get(end, self.gguf_scalar_to_np[gguf.GGUFValueType(kind)], count)
            end, values = end + numbers.nbytes, numbers.tolist() if self._keeps_arrays else []
        return end - start, [_Array(values)], [0], [gguf.GGUFValueType.ARRAY]


class _Array(NamedTuple):
    values: list[Any]


_LENGTH = struct.Struct("<Q").unpack_from
