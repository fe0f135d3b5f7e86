"""How the scheduler keeps a pipeline's stages busy, and how ranks and layers are dealt out."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from shardline_protos import rank_among, stage_of
from shardline_shard.errors import StartError
from shardline_shard.layers.stage import divide
from tests.rig.bench import Bench, assert_all_right
from tests.rig.simulation import sequence


@pytest.mark.parametrize("stages", [2, 4])
def test_each_stage_has_its_share_of_the_streams_to_decode(stages):
    bench, live = Bench(stages=stages), [sequence([n] * 2, max_tokens=30) for n in range(8)]
    for each in live:
        bench.scheduler.add(each)
    for _ in range(20):
        bench.turn()
        bench.plan()
        assert [len(step.rows) for step in bench.sent] == [8 // stages] * stages
        assert len({row for step in bench.sent for row in step.rows}) == 8
    bench.run()
    assert_all_right(bench, live)


def test_a_long_prompts_chunks_follow_each_other():
    bench = Bench(stages=3, step_tokens=16)
    bench.scheduler.add(sequence([1] * 100))
    bench.plan()
    assert [step.counts for step in bench.sent] == [[16]] * 4


@pytest.mark.parametrize(
    ("size", "stages", "places"),
    [
        (4, 2, [(0, 0), (0, 1), (1, 0), (1, 1)]),
        (3, 2, [(0, 0), (0, 1), (0, 2)]),
        (3, 4, [(0, 0), (1, 0), (2, 0)]),
    ],
)
def test_a_group_keeps_as_many_stages_as_its_ranks_fill_evenly(size, stages, places):
    each = (stage_of(rank_among(index, size, stages)) for index in range(size))
    assert [(stage, rank.index) for stage, rank in each] == places


@given(st.integers(2, 90), st.integers(2, 90), st.floats(0, 20))
def test_every_layer_is_in_one_stage_and_every_stage_has_one(layers, stages, output_cost):
    if stages > layers:
        with pytest.raises(StartError, match=f"make at most {layers} stages"):
            divide(layers, stages, output_cost, layers - 1)
        return
    parts = [range(layers)[own] for own in divide(layers, stages, output_cost, layers - 1)]
    assert all(parts)
    assert [layer for part in parts for layer in part] == [*range(layers)]


def test_the_last_stage_has_fewer_layers_for_having_the_output():
    assert divide(30, 2, 8, 29) == [slice(0, 19), slice(19, 30)]
