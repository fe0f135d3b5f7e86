from hypothesis import given, settings
from hypothesis import strategies as st

from shardline_protos import PAGE_TOKENS
from shardline_protos import wire_pb2 as wire
from shardline_router.scheduling.scheduler import NO_TOKEN
from tests.rig.bench import SEQUENCES, WINDOWS, Bench, assert_all_right
from tests.rig.simulation import expected_tokens, sequence

MOVES = st.lists(SEQUENCES | st.just("turn") | st.integers(0, 20), min_size=8, max_size=40)


@settings(max_examples=300)
@given(MOVES, WINDOWS, st.integers(4, 12), st.integers(1, 6), st.integers(1, 48))
def test_any_load_on_any_pool_finishes_with_the_right_tokens(moves, windows, pages, rows, budget):
    sizes = {"pages": pages * len(windows), "windows": windows, "states": 0 if windows else pages}
    bench, live = Bench(rows=rows, step_tokens=budget, **sizes), []
    for move in moves:
        if move == "turn":
            for _ in range(3):
                bench.turn()
        elif not isinstance(move, int):
            live.append(move)
            bench.scheduler.add(move)
        elif live and live[move % len(live)] not in bench.finished:
            bench.scheduler.remove(live.pop(move % len(live)))
    bench.run()
    assert bench.scheduler.limit >= pages * PAGE_TOKENS
    assert_all_right(bench, live)


@settings(max_examples=30)
@given(st.integers(5, 8), st.integers(1, 60), st.integers(2, 6))
def test_an_endless_supply_of_short_requests_does_not_starve_a_long_one(pages, length, rows):
    bench = Bench(pages=pages, rows=rows, step_tokens=16)
    long = sequence([7] * length, max_tokens=pages * PAGE_TOKENS - length)
    for turn in range(400):
        bench.scheduler.add(long if turn == 5 else sequence([turn % 50], max_tokens=3))
        bench.turn()
    assert long in bench.finished


def test_a_pool_too_small_for_the_load_preempts_and_still_finishes():
    bench = Bench(pages=8)
    sequences = [sequence([n] * 10, max_tokens=100) for n in range(4)]
    bench.run(*sequences)
    assert sum(len(step.admissions) for step in bench.steps) > len(sequences)
    assert [s.tokens for s in sequences] == [expected_tokens(s.request, 128) for s in sequences]


def test_the_next_step_is_planned_before_this_one_returns():
    bench = Bench()
    bench.scheduler.add(sequence([1, 2, 3]))
    bench.plan()
    assert [(step.counts, step.draws) for step in bench.sent] == [([3], [1]), ([1], [1])]
    assert [len(step.admissions) for step in bench.sent] == [1, 0]


def test_a_long_prompt_goes_in_chunks_beside_a_running_stream():
    bench = Bench(step_tokens=32)
    bench.run(sequence([1], max_tokens=20), sequence([2] * 100, max_tokens=1))
    assert [step.counts for step in bench.steps[:5]] == [[1, 31], [1, 31], [1, 31], [1, 7], [1]]


def test_a_short_prompt_does_not_wait_out_a_long_one():
    bench = Bench(step_tokens=32)
    bench.scheduler.add(sequence([2] * 500, max_tokens=1))
    bench.turn()
    bench.run(sequence([1] * 5, max_tokens=1))
    assert [step.counts for step in bench.steps[:4]] == [[32], [32], [5, 27], [32]]


def test_requests_that_arrive_together_compute_their_shared_prefix_once():
    bench = Bench()
    sequences = [sequence([9] * 96 + [n], max_tokens=1) for n in range(6)]
    bench.run(*sequences)
    assert sum(sum(step.counts) for step in bench.steps) == 96 + 6
    assert [each.cached_tokens for each in sequences] == [0] + [96] * 5


def test_a_page_is_not_shared_before_its_result_is_back():
    bench, first, second = Bench(), sequence([9] * 20), sequence([9] * 20)
    bench.scheduler.add(first)
    bench.plan()
    bench.scheduler.remove(first)
    assert bench.scheduler.cache.cached_pages(second) == 0


def test_a_cached_prefix_serves_only_the_adapter_that_computed_it():
    bench, adapters = Bench(), [0, 1, 2, 1, 0]
    sequences = [sequence(range(PAGE_TOKENS + 1), adapter=adapter) for adapter in adapters]
    for each in sequences:
        bench.run(each)
    assert [each.cached_tokens for each in sequences] == [0, 0, 0, PAGE_TOKENS, PAGE_TOKENS]
    assert [admitted.adapter for step in bench.steps for admitted in step.admissions] == adapters


def test_a_cached_prefix_serves_only_requests_with_its_salt():
    bench, salts = Bench(), ["", "a", "b", "a", ""]
    sequences = [sequence(range(PAGE_TOKENS + 1), cache_salt=salt) for salt in salts]
    for each in sequences:
        bench.run(each)
    assert [each.cached_tokens for each in sequences] == [0, 0, 0, PAGE_TOKENS, PAGE_TOKENS]


def test_a_pages_key_follows_the_weights_that_computed_it_and_no_others():
    page = sequence(range(PAGE_TOKENS), adapter=1)
    key = page.page_key(0, ("model", "own", "other"))
    assert page.page_key(0, ("newer model", "own", "other")) != key
    assert page.page_key(0, ("model", "newer", "other")) != key
    assert page.page_key(0, ("model", "own", "newer")) == key
    assert sequence(range(PAGE_TOKENS), adapter=2).page_key(0, ("model", "other", "own")) == key


def test_a_window_frees_the_pages_behind_it_so_a_sequence_may_outgrow_the_pool():
    bench, long = Bench(pages=8, windows=[20], step_tokens=16), sequence([3] * 500, max_tokens=300)
    bench.run(long)
    assert long.tokens == expected_tokens(long.request, 4096)
    assert (len(long.tokens), long.preemptions) == (800, 0)
    assert bench.most_held <= 6


def test_a_prefix_hit_is_the_longest_that_every_kind_of_layer_can_serve():
    bench, prompt = Bench(pages=16, windows=[16, 0], step_tokens=16), list(range(161))
    bench.run(sequence(prompt, max_tokens=1))  # The window's early pages are evicted on the way.
    whole, start = sequence(prompt), sequence(prompt[:33])
    assert [bench.scheduler.cache.cached_pages(each) for each in (whole, start)] == [10, 0]
    bench.run(whole)
    assert whole.tokens == expected_tokens(whole.request, 4096)


def test_a_recurrent_state_starts_from_a_snapshot():
    bench, sequences = Bench(states=8), [sequence([1] * 40) for _ in range(2)]
    for each in sequences:
        bench.run(each)
    assert [each.cached_tokens for each in sequences] == [0, 32]


def test_a_recurrent_state_is_kept_where_two_prompts_part():
    bench, sequences = Bench(states=16), [sequence([1] * 100 + [n] * 60) for n in (2, 3, 4)]
    for each in sequences:
        bench.run(each)
    assert [each.cached_tokens for each in sequences] == [0, 0, 96]


def test_a_sequence_that_becomes_long_is_computed_anew_and_shares_only_with_long_ones():
    bench = Bench(short_tokens=48)
    growing, short, long = sequence([1] * 40, max_tokens=20), sequence([1] * 40), sequence([1] * 60)
    bench.run(growing)
    assert bench.computed == 48 + 59
    bench.run(short, long)
    assert_all_right(bench, [growing, short, long])


def test_a_quarantined_sequence_runs_alone_and_one_step_at_a_time_until_it_gets_further():
    bench, other, suspect = Bench(step_tokens=16), sequence([1], max_tokens=9), sequence([2] * 40)
    suspect.high_water_mark, suspect.crashes = 20, 2
    bench.scheduler.add(other)
    bench.scheduler.add(suspect)
    for _ in range(2):
        bench.plan()
        assert [step.counts for step in bench.sent] == [[16]]
        bench.turn()
    bench.plan()
    assert (suspect.crashes, [len(step.rows) for step in bench.sent]) == (0, [2, 2])


def test_a_preempted_sequence_goes_ahead_of_those_that_have_not_begun():
    bench = Bench(pages=5, rows=2)
    old, young, queued = (sequence([n] * 10, max_tokens=60) for n in range(3))
    for each in (old, young, queued):
        bench.scheduler.add(each)
    while not young.preemptions:
        bench.turn()
    assert list(bench.scheduler.waiting) == [young, queued]


def test_admission_leaves_each_running_sequence_a_page_to_grow_into():
    for pages, running in [(4, 1), (5, 2)]:
        bench = Bench(pages=pages, step_tokens=256)
        for n in range(2):
            bench.scheduler.add(sequence([n] * 20))
        bench.plan()
        assert len(bench.scheduler.running) == running


def test_a_sequence_with_no_finite_logit_ends():
    bench = Bench()
    bench.scheduler.add(sequence([1], max_tokens=9))
    bench.plan()
    [output] = bench.scheduler.apply(wire.StepResult(number=1, counts=[1], token_ids=[NO_TOKEN]))
    assert (output.token_id, bench.scheduler.running) == (NO_TOKEN, {})


def test_a_window_keeps_a_page_just_as_long_as_the_next_token_sees_it():
    for window, first in [(17, 1), (18, 0)]:
        bench = Bench(windows=[window])
        bench.scheduler.add(sequence([1] * 32))
        bench.turn()
        [row] = bench.scheduler.running.values()
        assert row.allocation.tables[0].first == first


def test_eviction_shortens_a_prefix_in_all_of_its_tables_together():
    bench, prompt = Bench(pages=10, windows=[0, 0], step_tokens=128), [1] * 65
    bench.run(sequence(prompt, max_tokens=1))
    bench.run(sequence([2] * 20, max_tokens=1))
    assert bench.scheduler.cache.cached_pages(sequence(prompt)) == 3
