"""A bias is packed once for a call, and sent once to a group."""

import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st

from shardline_router.bias import pack_bias
from tests.rig.bench import Bench
from tests.rig.simulation import sequence


def contents(bias):
    entries = np.frombuffer(bias.token_ids, "<i4"), np.frombuffer(bias.values, "<f4")
    return dict(zip(*entries, strict=True)), {*np.frombuffer(bias.banned_token_ids, "<i4")}


def test_the_same_entries_in_any_order_are_one_bias():
    bias = pack_bias({3: 1.5, 1: -2}, [9, 4])
    assert contents(bias.packed) == ({1: -2, 3: 1.5}, {4, 9})
    assert bias == pack_bias({1: -2, 3: 1.5}, [4, 9])
    assert bias not in (pack_bias({1: -2, 3: 1.25}, [4, 9]), pack_bias({1: -2, 3: 1.5}, [4]))
    assert pack_bias({}, ()) is None


def test_a_large_bias_is_sent_once_whatever_the_choices_steps_and_preemptions():
    def bytes_sent(bias):
        bench = Bench(pages=12, rows=16)
        choices = [sequence([n], max_tokens=40, bias=bias) for n in range(16)]
        bench.run(*choices)
        assert any(each.preemptions for each in choices)
        return sum(step.ByteSize() for step in bench.steps)

    extra = bytes_sent(pack_bias(dict.fromkeys(range(49_000), 1), ())) - bytes_sent(None)
    assert 8 * 49_000 < extra < 8 * 49_000 + 1000


@settings(max_examples=25)
@given(st.lists(st.tuples(st.integers(0, 6), st.integers(1, 30)), min_size=1, max_size=14))
def test_every_row_finds_its_own_bias_in_its_slot_as_slots_change_hands(requests):
    biases = [None, *(pack_bias({n: n}, ()) for n in range(1, 7))]
    bench = Bench(pages=6, rows=4)
    bench.run(*(sequence([n], max_tokens=length, bias=biases[n]) for n, length in requests))
    slots, rows = {}, {}
    for step in bench.steps:
        slots |= step.biases
        rows |= {admission.row: admission for admission in step.admissions}
        for admission in map(rows.get, step.rows):
            held = slots[admission.bias] if admission.HasField("bias") else None
            wanted = biases[admission.token_ids[0]]
            assert held == (wanted and wanted.packed)
    assert max(slots, default=0) < 4
