"""What the scheduler does with drafts. The simulated group checks every page and state it reads."""

from shardline_protos import PAGE_TOKENS
from tests.rig.bench import Bench, assert_all_right, drafted
from tests.rig.simulation import expected_tokens, sequence


def test_right_drafts_save_steps_with_two_in_flight():
    bench, fast = Bench(), drafted([1], (3, 1000), max_tokens=40)
    bench.scheduler.add(fast)
    bench.turn()
    bench.plan()
    assert [step.draws for step in bench.sent] == [[4], [4]]
    bench.run()
    assert (fast.tokens, len(bench.steps)) == (expected_tokens(fast.request, 4096), 10)


def test_drafts_leave_each_running_sequence_a_page_to_grow_into():
    bench = Bench(pages=3)
    for each in (drafted([1] * 14, (6, 1000), max_tokens=20), drafted([2], max_tokens=20)):
        bench.scheduler.add(each)
    bench.plan()
    assert (bench.sent[1].counts, bench.scheduler.cache.pool.available) == ([2, 1], 1)


def test_a_page_that_drafts_filled_past_a_sequences_end_is_not_shared():
    whole = expected_tokens(sequence([1] * 12, max_tokens=9).request, 99)
    bench = Bench()
    bench.run(drafted([1] * 12, (6, 1000), max_tokens=9, stop_token_ids=frozenset([whole[13]])))
    assert max(bench.group.lengths.values()) > PAGE_TOKENS
    assert not bench.scheduler.cache.pool._key_of


def test_drafts_take_none_of_the_budget_that_a_prompt_could_use():
    bench = Bench(step_tokens=12)
    bench.scheduler.add(drafted([1], (20, 1000), max_tokens=99))
    bench.scheduler.add(drafted([2] * 60))
    bench.turn(3)
    assert [step.counts for step in bench.steps] == [[1, 11]] * 4


def test_a_recurrent_state_takes_drafts_and_still_leaves_snapshots():
    bench, first = Bench(states=12), drafted([1] * 10, (4, 23), max_tokens=200)
    bench.run(first)
    assert len(bench.steps) < 100
    bench.run(second := drafted([*first.tokens, 1]))
    assert_all_right(bench, [first, second])
    assert second.cached_tokens >= 128


def test_a_draft_model_catches_up_within_the_budget_and_only_once_for_a_shared_prefix():
    bench, seen = Bench(step_tokens=32), []
    for ending in 1, 2:
        bench.run(drafted([7] * 100 + [ending], 3, max_tokens=12))
        seen.append(bench.group.drafter_tokens - sum(seen))
    assert [step.drafting.counts for step in bench.steps if step.drafting.rows][:3] == [[32]] * 3
    assert seen[0] > 100
    assert seen[1] < 30


def test_a_sequence_that_was_running_in_a_crash_goes_without_drafts_until_it_gets_further():
    bench, suspect = Bench(), drafted([1], (3, 1000), max_tokens=20)
    suspect.crashes = 1
    bench.run(suspect)
    assert [step.draws for step in bench.steps[:3]] == [[1], [1], [4]]
