"""The swap space, and the cache across a death. The simulated group checks every page it reads."""

import random

import pytest

from shardline_protos import PAGE_TOKENS
from shardline_router.scheduling.tiers import open_stores
from tests.rig.bench import Bench, assert_all_right, drafted
from tests.rig.simulation import capacity, sequence

either_device = pytest.mark.parametrize("volatile", [False, True], ids=["cpu", "gpu"])


def random_history(dice, volatile, recurrent):
    windows = dice.choice([[0], [0], [0], [17], [5, 0], [16, 40, 0]])
    pages, slots = (len(windows) * dice.randint(*ends) for ends in ((6, 14), (0, 24)))
    sizes = {"rows": dice.randint(1, 6), "step_tokens": dice.choice([3, 16, 48])}
    sizes["stages"] = dice.choice([0, 0, 2, 3])
    if recurrent:
        sizes |= {"states": dice.randint(3, 12), "state_slots": dice.randint(0, 9) * volatile}
    bench, live = Bench(pages=pages, slots=slots, windows=windows, volatile=volatile, **sizes), []
    for _ in range(60):
        move = dice.choice(["arrive"] * 3 + ["turn"] * 5 + ["kill"] * 2 + ["cancel"])
        if move == "arrive":
            prompt = [dice.randrange(4)] * dice.choice([0, 32, 70]) + [*dice.randbytes(9)][:-1:3]
            drafts = dice.choice([None, (4, 5), (2, 40), 3 if 0 in windows else None])
            options = {"prompt_logprobs": dice.choice([None] * 5 + [0])}
            live.append(drafted(prompt, drafts, max_tokens=dice.randint(1, 40), **options))
            bench.scheduler.add(live[-1])
        elif move == "turn":
            bench.turn(dice.randint(1, 9))
        elif move == "kill":
            bench.kill(dice.random() < (0.3 if volatile else 0.9), dice.random() < 0.9)
        elif unfinished := [each for each in live if each not in bench.finished]:
            live.remove(gone := dice.choice(unfinished))
            bench.scheduler.remove(gone)
    bench.run()
    assert_all_right(bench, live)
    return sum(len(step.swap_in) // 2 for step in bench.steps)


@either_device
@pytest.mark.parametrize(
    "seeds", [range(60), pytest.param(range(60, 1000), marks=pytest.mark.full)]
)
@pytest.mark.parametrize("recurrent", [False, True], ids=["pages", "states"])
def test_no_death_at_any_moment_leaves_a_wrong_page_or_state(volatile, recurrent, seeds):
    swapped_in = [random_history(random.Random(seed), volatile, recurrent) for seed in seeds]
    assert sum(map(bool, swapped_in)) > len(seeds) / (8 if recurrent else 2)


@either_device
def test_an_evicted_prefix_comes_back_by_a_copy(volatile):
    bench = Bench(pages=8, slots=32, volatile=volatile)
    first, again = sequence([1] * 100), sequence([1] * 100)
    for each in (first, sequence([2] * 100), sequence([3] * 100)):
        bench.run(each)
    before = bench.computed
    bench.run(again)
    assert (again.cached_tokens, bench.computed - before) == (96, 4 + 3)
    assert again.tokens == first.tokens


@either_device
def test_a_swap_space_that_is_full_gives_up_the_tail_of_its_oldest_prefix(volatile):
    bench = Bench(pages=7, slots=8, step_tokens=128, volatile=volatile)
    for n in range(2 if volatile else 3):
        bench.run(sequence([n] * 100))
    assert 0 < bench.scheduler.cache.cached_pages(sequence([0] * 100)) < 6
    assert bench.scheduler.cache.cached_pages(sequence([1] * 100)) == 6


@either_device
def test_a_preempted_sequence_comes_back_by_a_copy(volatile):
    bench = Bench(pages=12, slots=32, volatile=volatile)
    sequences = [sequence([n] * 40, max_tokens=140) for n in range(2)]
    bench.run(*sequences)
    assert_all_right(bench, sequences)
    assert sequences[1].preemptions == 1
    assert bench.scheduler.recomputed < PAGE_TOKENS


def interrupt_streams(bench, **kept):
    streams = [sequence([n] * (200 + n), max_tokens=99) for n in range(3)]
    bench.run(idle := sequence([9] * 100))
    for each in streams:
        bench.scheduler.add(each)
    bench.turn(50)
    bench.kill(**kept)
    bench.run(again := sequence([9] * 100))
    assert_all_right(bench, [idle, *streams, again])
    return bench.scheduler.recomputed, again.cached_tokens


def test_streams_go_on_from_their_last_token_on_kept_pages():
    assert interrupt_streams(Bench(pages=80)) == (0, 96)


def test_volatile_pages_come_back_from_the_swap_space_but_for_the_newest():
    bench = Bench(pages=80, slots=80, volatile=True)
    recomputed, cached = interrupt_streams(bench, kept_pages=False)
    assert (0 < recomputed < 3 * 2 * PAGE_TOKENS, cached) == (True, 96)


def test_a_recurrent_state_goes_on_from_its_last_snapshot():
    recomputed, cached = interrupt_streams(Bench(pages=80, states=16))
    assert (recomputed < 3 * PAGE_TOKENS, cached) == (True, 96)


def test_streams_in_lockstep_all_leave_snapshots_in_a_small_pool():
    bench, streams = Bench(states=9), [sequence([n] * 10, max_tokens=150) for n in range(4)]
    for each in streams:
        bench.scheduler.add(each)
    bench.turn(100)
    bench.kill()
    bench.run()
    assert_all_right(bench, streams)
    assert bench.scheduler.recomputed < 3 * PAGE_TOKENS


def test_a_volatile_snapshot_comes_back_from_the_swap_space():
    bench = Bench(pages=80, slots=80, states=16, state_slots=32, volatile=True)
    recomputed, cached = interrupt_streams(bench, kept_pages=False)
    assert (recomputed < 3 * 4 * PAGE_TOKENS, cached) == (True, 96)


def test_a_small_swap_space_goes_to_the_start_of_running_streams():
    bench = Bench(pages=80, slots=20, volatile=True)
    recomputed, cached = interrupt_streams(bench, kept_pages=False)
    whole, _ = interrupt_streams(Bench(pages=80, volatile=True), kept_pages=False)
    assert (whole - recomputed, cached) == (20 * PAGE_TOKENS, 0)


def test_the_scores_of_a_prompt_go_on_from_where_they_stood():
    bench, scored = Bench(), sequence([*range(200)], prompt_logprobs=0)
    bench.scheduler.add(scored)
    bench.turn(3)
    bench.kill()
    bench.run()
    assert_all_right(bench, [scored])
    assert bench.scheduler.recomputed == 0


def test_a_page_that_changes_hands_before_its_step_is_not_swapped_in():
    tiers = open_stores(capacity(pages=1, slots=2)).pages
    tiers.publish(page := tiers.allocate(), b"key")
    tiers.release([page])
    tiers.release([tiers.allocate()])
    tiers.release([*tiers.share([b"key"]).values()])
    tiers.allocate()
    assert tiers.start_step(1).swap_in == {}
