from collections import Counter, deque

from hypothesis import given, settings
from hypothesis import strategies as st

from shardline_protos import PAGE_TOKENS
from shardline_router.scheduling.scheduler import Scheduler
from tests.rig.simulation import (
    WEIGHTS,
    Guesser,
    SimulatedGroup,
    capacity,
    expected_tokens,
    sequence,
)


class Bench:
    """Runs a scheduler against a simulated group, and audits it after every move."""

    def __init__(self, weights=WEIGHTS, **sizes):
        self.capacity = capacity(**sizes)
        self.scheduler, self.group = (
            Scheduler(self.capacity, weights),
            SimulatedGroup(self.capacity.windows),
        )
        self.sent, self.steps, self.finished = deque(), [], []
        self.most_held = 0

    def plan(self):
        while step := self.scheduler.plan():
            self.sent.append(step.encode())
            self.steps.append(step.encode())
            assert 0 < sum(step.counts) <= self.capacity.step_tokens
            assert min(step.counts) > 0
            assert sum(step.draws) <= self.capacity.draws
        assert len(self.sent) <= 2
        self.audit()

    def turn(self):
        self.plan()
        if self.sent:
            outputs = self.scheduler.apply(self.group.run(self.sent.popleft()))
            self.finished += [output.sequence for output in outputs if output.finish_reason]
        self.audit()

    def run(self, *sequences):
        for each in sequences:
            self.scheduler.add(each)
        while self.scheduler.waiting or self.scheduler.running or self.sent:
            self.plan()
            assert self.sent, "there is work, but no step"
            assert len(self.steps) < 20_000, "no end in sight"
            self.turn()
        assert self.scheduler.cache.pool.available == self.capacity.pages

    def audit(self):
        rows = list(self.scheduler.running.values())
        tables = [(row, table) for row in rows for table in row.allocation.tables]
        holders = Counter(page for _, table in tables for page in table.pages)
        self.most_held = max(self.most_held, len(holders))
        assert len(holders) + self.scheduler.cache.pool.available == self.capacity.pages
        assert len({row.index for row in rows}) == len(rows) <= self.capacity.rows
        for row, table in tables:
            unfilled = table.pages[row.computed // PAGE_TOKENS - table.first :]
            assert all(holders[page] == 1 for page in unfilled)


PROMPTS = st.builds(
    lambda family, shared, own: [family] * shared + own,
    st.integers(0, 1),
    st.integers(0, 40),
    st.lists(st.integers(0, 3), min_size=1, max_size=20),
)


def drafted(prompt, drafts=None, **options):
    """`drafts` is a depth, and how often a guess is wrong."""
    plain = sequence(prompt, **options | {"stop_token_ids": frozenset()})
    drafter = drafts and Guesser(expected_tokens(plain.request, 4096), *drafts)
    return sequence(prompt, drafter=drafter, **options)


WINDOWS = st.sampled_from([[0], [0], [1], [17], [5, 0], [16, 40, 0], []])
SEQUENCES = st.builds(
    drafted,
    PROMPTS,
    st.none() | st.tuples(st.integers(1, 20), st.integers(1, 30)),
    max_tokens=st.integers(1, 50),
    stop_token_ids=st.frozensets(st.integers(0, 49), max_size=2),
    prompt_logprobs=st.sampled_from([None, None, 0]),
)
MOVES = st.lists(SEQUENCES | st.just("turn") | st.integers(0, 20), min_size=8, max_size=40)


@settings(max_examples=300)
@given(MOVES, WINDOWS, st.integers(4, 12), st.integers(1, 6), st.integers(1, 48))
def test_any_load_on_any_pool_finishes_with_the_right_tokens(moves, windows, pages, rows, budget):
    sizes = {"pages": pages * len(windows), "windows": windows, "recurrent": not windows}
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
    assert Counter(bench.finished) == Counter(live)
    for each in live:
        assert each.tokens == expected_tokens(each.request, bench.scheduler.limit)
        scored = [] if each.request.prompt_logprobs is None else each.request.prompt[1:]
        assert [entry.token_id for entry in each.prompt_scores] == scored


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


def test_a_sequence_under_a_grammar_has_one_step_in_flight():
    class Recorder(list):
        advance = list.append

        def mask(self):
            return bytes(self)

    bench, seen = Bench(), Recorder([255])
    constrained = sequence([1, 2], max_tokens=4, grammar=seen)
    bench.run(constrained)
    output = constrained.tokens[2:]
    assert [step.masks[0] for step in bench.steps] == [bytes([255, *output[:n]]) for n in range(4)]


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


def test_right_drafts_save_steps_with_two_in_flight():
    bench, fast = Bench(), drafted([1], (3, 1000), max_tokens=41)
    bench.scheduler.add(fast)
    bench.turn()
    bench.plan()
    assert [step.draws for step in bench.sent] == [[4], [4]]
    bench.run()
    assert (fast.tokens, len(bench.steps)) == (expected_tokens(fast.request, 4096), 11)


def test_a_recurrent_state_takes_no_drafts_and_no_cached_prefix():
    bench = Bench(recurrent=True)
    sequences = [drafted([1] * 40, (3, 1000)) for _ in range(2)]
    for each in sequences:
        bench.run(each)
    assert [each.cached_tokens for each in sequences] == [0, 0]
    assert not any(step.draft_token_ids for step in bench.steps)
