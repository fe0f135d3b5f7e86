import pytest

from shardline_kernels import cpu, reference
from tests.rig import ops


@pytest.mark.usefixtures("instruction_set")
@pytest.mark.parametrize("case", ops.SMALL + ops.LARGE, ids=ops.name_of)
def test_an_op_matches_the_reference(case):
    check, *sizes = case
    check(ops.Backend(cpu), *sizes)


@pytest.mark.usefixtures("instruction_set")
@pytest.mark.parametrize("case", ops.DRAFTING + ops.MORE_DRAFTING, ids=ops.name_of)
def test_an_op_serves_drafts_exactly(case):
    check, *sizes = case
    check(ops.Backend(cpu), *sizes)


@pytest.mark.parametrize("case", ops.DRAFTING + ops.MORE_DRAFTING, ids=ops.name_of)
def test_the_reference_serves_drafts_exactly(case):
    check, *sizes = case
    check(ops.Backend(reference), *sizes)
