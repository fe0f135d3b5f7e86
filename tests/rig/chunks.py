"""A check of `expand_chunks` that every backend must pass."""

from itertools import accumulate

import torch

from shardline_kernels import Chunks, Inputs


def check_expansion(kernels, counts, spare_entries, padding, device="cpu"):
    """Against a plain loop over the chunks."""
    spare = len(counts)
    table = torch.randint(1000, (spare + 1, 5 + max(counts, default=0)), dtype=torch.int32)
    rows, firsts = torch.randperm(spare).tolist(), torch.randint(6, (spare,)).tolist()
    adapters = torch.randint(-1, 3, (spare,)).tolist()
    expected = [
        [table[row, position].item(), row, position, adapter]
        for row, first, adapter, count in zip(rows, firsts, adapters, counts, strict=True)
        for position in range(first, first + count)
    ] + [[table[spare, 0].item(), spare, 0, -1]] * padding

    starts = [0, *accumulate(counts)]
    columns = [[*each] for each in zip(starts, rows, firsts, adapters, strict=False)]
    columns += [[starts[-1], spare, 0, -1]] * (1 + spare_entries)
    chunks = torch.tensor(columns, dtype=torch.int32).T.contiguous().to(device)
    out = torch.full((4, len(expected) + 1), -7, dtype=torch.int32, device=device)
    kernels.expand_chunks(Chunks(*chunks), table.to(device), Inputs(*out[:, :-1]))
    assert out.T.tolist() == [*expected, [-7] * 4]


STEPS = [([1, 1, 7, 1, 1100], 2, 9), ([3], 0, 0), ([], 3, 4), ([1, 1], 2, 2)]
