"""Damages valid inputs a little at a time, so that what comes out gets deep into its parser."""

import copy
import math
import random

from google.protobuf.descriptor import FieldDescriptor as Field

EDGES = [0, 1, -1, 2, 255, 256, 2**16, 2**24, 2**31 - 1, -(2**31), 2**32 - 1, 2**63 - 1, 2**64 - 1]
FLOATS = [0.0, -1.0, 0.5, 1e-40, 3e38, math.inf, -math.inf, math.nan]
TEXTS = ["", " ", "\n", "\0", "a", "-1", "1e999", "..", "{", "[", "é", "²", "東京", "9" * 5000]
_RANGES = {
    Field.CPPTYPE_INT32: range(-(2**31), 2**31),
    Field.CPPTYPE_ENUM: range(-(2**31), 2**31),
    Field.CPPTYPE_UINT32: range(2**32),
    Field.CPPTYPE_INT64: range(-(2**63), 2**63),
    Field.CPPTYPE_UINT64: range(2**64),
}


class Mutator(random.Random):
    def few(self):
        """Mostly one change: a second tends to hide behind the error for the first."""
        return range(self.choice([1, 1, 1, 2, 2, 4]))

    def splice(self, items, words=()):
        """A string, bytes or a list, with runs dropped, repeated, moved or replaced by `words`."""
        for _ in self.few():
            start, elsewhere = (self.randint(0, len(items)) for _ in range(2))
            end = start + self.choice([0, 0, 1, 1, 2, 8, 40])
            run, other = items[start:end], items[elsewhere : elsewhere + self.randint(1, 20)]
            middle = self.choice([run[:0], run * 2, other, *self.sample(words, min(len(words), 3))])
            items = items[:start] + middle + items[end:]
        return items[: self.randint(0, len(items))] if self.random() < 0.1 else items

    def overwrite(self, data, places=()):
        """Bytes of the same length, with bits flipped, or odd numbers where `places` say."""
        data = bytearray(data)
        for _ in self.few():
            at = self.choice(places or range(len(data)))
            number = (self.choice(EDGES) % 2**64).to_bytes(8, "little")[: self.choice([4, 8])]
            flipped = bytes([data[at] ^ 1 << self.randrange(8)])
            new = self.choice([number, flipped])[: len(data) - at]
            data[at : at + len(new)] = new
        return bytes(data)

    def integer(self, near=0):
        return self.choice([near + 1, near - 1, near * 2, -near, *self.sample(EDGES, 4)])

    def value(self, given):
        """What JSON could hold, with one part dropped or replaced, perhaps by another type."""
        if isinstance(given, dict | list) and given and self.random() < 0.9:
            given = copy.copy(given)
            key = self.choice([*given] if isinstance(given, dict) else range(len(given)))
            if self.random() < 0.15:
                del given[key]
            else:
                given[key] = self.value(given[key])
            return given
        if type(given) is int and self.random() < 0.5:
            return self.integer(given)
        if type(given) is str and self.random() < 0.5:
            return self.splice(given, TEXTS)
        odd = [self.integer(), self.choice(FLOATS), self.choice(TEXTS), self.random() < 0.5]
        return self.choice([*odd, None, [], {}, [given], {"a": given}, [self.choice(odd)]])

    def message(self, given):
        """Changes one field of a protobuf message in place, most likely one that is set."""
        present = [field for field, _ in given.ListFields()]
        field = self.choice(3 * present + [*given.DESCRIPTOR.fields])
        value = getattr(given, field.name)
        if self.random() < 0.1:
            given.ClearField(field.name)
        elif field.message_type and field.message_type.GetOptions().map_entry:
            key, kind = self.choice([*value, 0, 1, -1]), field.message_type.fields_by_name["value"]
            if kind.message_type:
                self.message(value[key])
        elif field.message_type and field.is_repeated:
            self.message(self.choice(value) if value and self.random() < 0.8 else value.add())
        elif field.message_type:
            self.message(value)
        elif field.is_repeated:
            odd = self._scalar(field, self.choice(value) if value else 0)
            value[:] = self.splice(value[:], [[odd], [odd], [odd] * 300])
        else:
            setattr(given, field.name, self._scalar(field, value))

    def _scalar(self, field, old):
        if allowed := _RANGES.get(field.cpp_type):
            return min(max(self.integer(old), allowed[0]), allowed[-1])
        if field.cpp_type == Field.CPPTYPE_STRING:
            return self.choice(TEXTS) if field.type == Field.TYPE_STRING else self.randbytes(3)
        return not old if field.cpp_type == Field.CPPTYPE_BOOL else self.choice(FLOATS)
