"""Who is admitted, and who makes way."""

from hypothesis import given, settings
from hypothesis import strategies as st

from shardline_router.scheduling.queue import WaitingQueue
from tests.rig.bench import PROMPTS, WINDOWS, Bench, assert_all_right
from tests.rig.simulation import sequence

RANKED = st.builds(sequence, PROMPTS, st.integers(1, 40), priority=st.integers(-1, 2))


def add(bench, *sequences):
    for each in sequences:
        bench.scheduler.add(each)
    return sequences


@given(st.lists(st.tuples(st.integers(-2, 2), st.sampled_from(["last", "ahead", "discard"]))))
def test_the_queue_is_a_stable_sort_by_priority(moves):
    queue, plain = WaitingQueue(), []
    for priority, move in moves:
        if move != "discard":
            queue.add(each := sequence([1], priority=priority), ahead=move == "ahead")
            plain.insert(0 if move == "ahead" else len(plain), each)
        elif plain:
            queue.discard(plain.pop(priority % len(plain)))
        expected = sorted(plain, key=lambda each: each.priority)
        assert (list(queue), len(queue)) == (expected, len(plain))
        assert not plain or queue.first is expected[0]


@settings(max_examples=40)
@given(
    st.lists(RANKED | st.sampled_from(["turn", "turn", "kill"]), min_size=8, max_size=30),
    WINDOWS,
    st.integers(4, 12),
    st.integers(1, 4),
    st.integers(1, 48),
)
def test_any_mix_of_priorities_finishes_with_the_right_tokens(moves, windows, pages, rows, budget):
    sizes = {"pages": pages * len(windows), "windows": windows, "states": 0 if windows else pages}
    bench, live = Bench(rows=rows, step_tokens=budget, **sizes), []
    for move in moves:
        if move == "turn":
            bench.turn(3)
        elif move == "kill":
            bench.kill()
        else:
            live += add(bench, move)
        priorities = [each.priority for each in bench.scheduler.running]
        assert priorities == sorted(priorities)
    bench.run()
    assert_all_right(bench, live)


def test_lower_numbers_go_first_even_after_a_kill():
    bench = Bench(rows=1)
    a, b, c, d = add(bench, *(sequence([n], priority=p) for n, p in enumerate([1, 0, -5, 0])))
    bench.turn()
    bench.kill()
    bench.run()
    assert bench.finished == [c, b, d, a]


def test_an_urgent_sequence_takes_the_row_of_the_youngest_of_the_least_urgent():
    bench = Bench(rows=3)
    full = add(bench, *(sequence([n], 50, priority=p) for n, p in enumerate([2, 2, 1])))
    bench.turn(2)
    equal, urgent = add(bench, sequence([7], priority=2), sequence([8]))
    bench.plan()
    assert list(bench.scheduler.running) == [urgent, full[2], full[0]]
    assert list(bench.scheduler.waiting) == [full[1], equal]


def test_an_urgent_sequence_takes_only_as_many_pages_as_it_needs():
    bench = Bench(pages=12, step_tokens=256)
    full = add(bench, *(sequence([n] * 20, 10, priority=1) for n in range(4)))
    bench.turn(2)
    (urgent,) = add(bench, sequence([9] * 90))
    bench.plan()
    assert list(bench.scheduler.running) == [urgent, *full[:2]]


def test_nothing_is_preempted_for_a_sequence_that_would_still_not_fit():
    bench = Bench(pages=10, step_tokens=256)
    running = add(bench, sequence([1] * 70, 9), sequence([2], 50, priority=1))
    bench.turn(2)
    add(bench, sequence([9] * 90))
    bench.turn(2)
    assert (tuple(bench.scheduler.running), bench.scheduler.preemptions) == (running, 0)


def test_an_urgent_prompt_does_not_wait_for_the_prefill_of_less_urgent_ones():
    bench = Bench(pages=128, step_tokens=32)
    add(bench, *(sequence([n] * 400, priority=1) for n in range(3)))
    bench.turn()
    (urgent,) = add(bench, sequence([9] * 64, max_tokens=1))
    bench.turn(3)
    assert (bench.finished, bench.scheduler.preemptions) == ([urgent], 0)


def test_when_pages_run_out_the_less_urgent_gives_way_though_it_is_older():
    bench = Bench(pages=8)
    (old,) = add(bench, sequence([1] * 10, 100, priority=1))
    bench.turn()
    bench.run(young := sequence([2] * 10, 100))
    assert (old.preemptions > 0, young.preemptions, bench.finished) == (True, 0, [young, old])
