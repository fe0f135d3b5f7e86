import pytest

from shardline_kernels import cpu
from tests.rig import ops


@pytest.mark.usefixtures("instruction_set")
@pytest.mark.parametrize("case", ops.SMALL + ops.LARGE, ids=ops.name_of)
def test_an_op_matches_the_reference(case):
    check, *sizes = case
    check(ops.Backend(cpu), *sizes)
