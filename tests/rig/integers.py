"""Random integer weights in every format, and what they stand for, worked out column by column."""

import torch

from shardline_kernels import IntegerFormat, IntegerRows

FORMATS = {
    "4": IntegerFormat(4, 32),
    "4, offsets": IntegerFormat(4, 128, torch.float32, offsets=True),
    "4, superblocks": IntegerFormat(4, 32, torch.int8, True, 64),
    "4, gathered": IntegerFormat(4, 16, gathered=-1),
    "5": IntegerFormat(5, 32),
    "5, offsets": IntegerFormat(5, 48, offsets=True),
    "6": IntegerFormat(6, 16, torch.int8, False, 256),
    "8": IntegerFormat(8, 32),
    "8, offsets": IntegerFormat(8, 16, torch.float32, offsets=True),
    "mxfp4": IntegerFormat(4, 32, torch.float32, e2m1=True),
    "nvfp4": IntegerFormat(4, 16, superblock=1 << 20, e2m1=True),
}
FP4 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6])


class RandomIntegers:
    """`values` is float64 `[count, outputs, inputs]`, for results of about the inputs' size."""

    def __init__(self, format, outputs, inputs, count=1, codes=None):
        if format.gathered:
            format = IntegerFormat(**vars(format) | {"gathered": inputs // 32 * 32 + 64})
        self.format, self.sizes = format, (count, outputs, inputs)
        self.rows = [self._random(outputs, inputs, codes) for _ in range(count)]
        self.values = torch.stack([self._values(rows, inputs) for rows in self.rows])

    def pack(self, kernels, arithmetic=torch.float32, device="cpu"):
        matrix = kernels.new_integer_matrix(
            *self.sizes, self.format, torch.device(device), arithmetic
        )
        cut = self.sizes[1] // 3
        for index, (*by_output, sources) in enumerate(self.rows):
            for part in slice(cut, None), slice(0, cut):
                some = [None if each is None else each[part] for each in by_output]
                kernels.fill_integers(matrix, index, part.start, IntegerRows(*some, sources))
        return matrix

    def _random(self, outputs, inputs, fixed):
        format = self.format
        codes = torch.randint(
            1 << format.bits, (outputs, format.columns(inputs)), dtype=torch.uint8
        )
        size = torch.tensor([1 / format.zero, -1][: format.planes]) / max(inputs, 1) ** 0.5
        scales = (0.5 + torch.rand(outputs, format.blocks(inputs), format.planes)) * size
        factors = sources = None
        if format.superblock:
            factors = (
                (1 + torch.rand(outputs, format.superblocks(inputs), format.planes)) * size / 99
            )
            scales = torch.randint(-128, 128, scales.shape)
        if format.gathered:
            sources = torch.randperm(format.gathered, dtype=torch.int32)
            sources[sources >= inputs] = -1
        codes = codes if fixed is None else codes.fill_(fixed)
        return IntegerRows(codes, scales.to(format.scale_dtype), factors, sources)

    def _values(self, rows, inputs):
        format, values = self.format, torch.zeros(len(rows.codes), inputs, dtype=torch.float64)
        for column, codes in enumerate(rows.codes.long().T):
            source = int(rows.sources[column]) if format.gathered else column
            if not 0 <= source < inputs:
                continue
            scales = rows.scales[:, column // format.block].double()
            if format.superblock:
                scales = scales * rows.superscales[:, column // format.superblock]
            if format.e2m1:
                values[:, source] = scales[:, 0] * 2 * FP4[codes % 8] * (1 - codes // 8 * 2)
            elif format.offsets:
                values[:, source] = scales[:, 0] * codes + scales[:, 1]
            else:
                values[:, source] = scales[:, 0] * (codes - 2 ** (format.bits - 1))
        return values
