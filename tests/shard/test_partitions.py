from hypothesis import given
from hypothesis import strategies as st

from shardline_shard.weights.partitions import split, split_heads, split_padded


def indices(partition):
    return list(range(partition.start, partition.stop))


@given(st.integers(0, 200), st.integers(1, 20), st.sampled_from([split, split_padded]))
def test_shares_cover_a_dimension_once_and_in_order(total, ranks, how):
    assert [i for rank in range(ranks) for i in indices(how(total, rank, ranks))] == [*range(total)]


@given(st.integers(1, 8), st.integers(1, 8), st.integers(1, 70))
def test_each_query_head_has_one_rank_which_holds_its_kv_head(kv_heads, group, ranks):
    owned = []
    for rank in range(ranks):
        heads = split_heads(kv_heads * group, kv_heads, 1, rank, ranks)
        queries, kv = indices(heads.queries), indices(heads.kv)
        owned += queries
        # The kernel finds a query's KV head by dividing its local index.
        local = [kv[index * len(kv) // len(queries)] for index in range(len(queries))]
        assert local == [head // group for head in queries]
        assert set(local) == set(kv)
    assert owned == [*range(kv_heads * group)]
