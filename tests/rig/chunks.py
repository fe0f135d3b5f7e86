"""Checks of `expand_chunks` and `commit` that every backend must pass."""

from functools import partial
from itertools import accumulate
from operator import add

import torch

from shardline_kernels import REJECTED, Chunks, Inputs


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
    columns = [[*each] for each in zip(starts, rows, adapters, strict=False)]
    columns += [[starts[-1], spare, -1]] * (1 + spare_entries)
    chunks = torch.tensor(columns, dtype=torch.int32).T.contiguous().to(device)
    out = torch.full((4, len(expected) + 1), -7, dtype=torch.int32, device=device)
    lengths = torch.zeros(spare + 1, dtype=torch.int32, device=device)
    lengths[rows] = lengths.new_tensor(firsts)
    kernels.expand_chunks(Chunks(*chunks), table.to(device), lengths, Inputs(*out[:, :-1]))
    assert out.T.tolist() == [*expected, [-7] * 4]
    assert lengths[[*rows, spare]].tolist() == [*map(add, firsts, counts), 0]


def check_commit(kernels, device="cpu"):
    """Rows 0 to 3: all drafts right, the second wrong, no draft, and no finite logit."""
    int32 = partial(torch.tensor, dtype=torch.int32, device=device)
    table = int32([[1, 5, 6, 9, 9], [1, 5, 6, 7, 9], [1, 1, 9, 9, 9], [1, 0, 9, 9, 9]])
    lengths, ids = int32([3, 4, 2, 2]), int32([5, 8, 7, 4, 5, 6, 3, 2, -1, 4])
    rows, later = int32([1, 1, 1, 1, 0, 0, 0, 2, 3, 3]), int32([3, 2, 1, 0, 2, 1, 0, 0, 1, 0])
    kernels.commit(ids, rows, later, 10, table, lengths)
    assert ids.tolist() == [5, 8, REJECTED, REJECTED, 5, 6, 3, 2, -1, REJECTED]
    assert lengths.tolist() == [3, 2, 2, 1]
    assert table.tolist() == [[1, 5, 6, 3, 9], [1, 5, 8, 7, 9], [1, 1, 2, 9, 9], [1, 0, 9, 9, 9]]


STEPS = [([1, 1, 7, 1, 1100], 2, 9), ([3], 0, 0), ([], 3, 4), ([1, 1], 2, 2)]
