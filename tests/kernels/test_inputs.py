import pytest
import torch

from shardline_kernels import Chunks, Inputs, cpu, reference
from tests.kernels.tensors import int32
from tests.rig.chunks import STEPS, check_commit, check_expansion


@pytest.mark.parametrize("kernels", [cpu, reference])
@pytest.mark.parametrize("step", STEPS, ids=str)
def test_chunks_expand_to_their_tokens_and_then_padding(kernels, step):
    check_expansion(kernels, *step)


@pytest.mark.parametrize(("row", "position", "message"), [(2, 0, "row 2"), (0, 3, "position 4")])
def test_a_chunk_outside_the_table_is_refused(row, position, message):
    chunks = Chunks(*int32([[0, 2], [row, 1], [-1, -1]]))
    table, out = torch.zeros(2, 4, dtype=torch.int32), torch.zeros(4, 2, dtype=torch.int32)
    with pytest.raises(IndexError, match=message):
        cpu.expand_chunks(chunks, table, int32([position, 0]), Inputs(*out))


@pytest.mark.parametrize("kernels", [cpu, reference])
def test_drafts_stand_until_the_first_that_is_not_the_sampled_token(kernels):
    check_commit(kernels)
