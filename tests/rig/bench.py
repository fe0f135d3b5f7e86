"""A scheduler against a simulated group, audited after every move."""

from collections import Counter, deque

from hypothesis import strategies as st

from shardline_protos import PAGE_TOKENS, steps_in_flight
from shardline_router.scheduling.scheduler import Scheduler
from shardline_router.scheduling.tiers import open_stores
from tests.rig.simulation import (
    WEIGHTS,
    Guesser,
    SimulatedGroup,
    Trusted,
    capacity,
    expected_tokens,
    having_measured,
    sequence,
)


class Bench:
    def __init__(self, weights=WEIGHTS, **sizes):
        self.capacity = capacity(**sizes)
        self.scheduler = having_measured(Scheduler(self.capacity, weights))
        self.group = SimulatedGroup(
            self.capacity.windows, self.capacity.volatile, bool(self.capacity.stages)
        )
        self.sent, self.steps, self.finished = deque(), [], []
        self.most_held = 0

    @property
    def computed(self):
        return sum(sum(step.counts) for step in self.steps)

    def plan(self):
        while step := self.scheduler.plan():
            self.sent.append(step.encode())
            self.steps.append(step.encode())
            assert step.counts or self.capacity.volatile
            assert sum(step.counts) <= self.capacity.step_tokens
            assert min(step.counts, default=1) > 0
            assert sum(step.draws) <= self.capacity.draws
            assert sum(self.sent[-1].drafting.counts) <= self.capacity.step_tokens
        assert len(self.sent) <= steps_in_flight(self.capacity)
        self.audit()

    def turn(self, times=1):
        for _ in range(times):
            self.plan()
            if self.sent:
                outputs = self.scheduler.apply(self.group.run(self.sent.popleft(), self.late_masks))
                self.finished += [output.sequence for output in outputs if output.finish_reason]
            self.audit()

    def late_masks(self):
        return {}

    def kill(self, kept_pages=True, kept_swap=True):
        """A shard dies in the middle of the steps in flight, and the group forms again."""
        self.plan()
        self.group.die(self.sent)
        self.sent.clear()
        interrupted, last = self.scheduler.interrupt(), self.scheduler.cache.stores
        if not kept_pages:
            self.group.slots.clear()
            self.group.drafted.clear()
            self.group.states.clear()
        if not kept_swap:
            self.group.swap.clear()
            self.group.swapped_states.clear()
        stores = open_stores(self.capacity, last, kept_pages, kept_swap)
        self.scheduler = having_measured(Scheduler(self.capacity, WEIGHTS, stores))
        for each in interrupted:
            self.scheduler.add(each)

    def run(self, *sequences):
        for each in sequences:
            self.scheduler.add(each)
        self.plan()
        while self.scheduler.waiting or self.scheduler.running or self.sent:
            assert self.sent, "there is work, but no step"
            assert len(self.steps) < 20_000, "no end in sight"
            self.turn()
            self.plan()
        for tiers in self.scheduler.cache.stores:
            assert (tiers.pages.available, tiers.slots.available) == (
                tiers.pages.size,
                tiers.slots.size,
            )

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
        for row in rows:
            assert row.computed < len(row.sequence.tokens) <= row.length <= row.limit
            if row.computed > row.allocation.cached:
                assert row.computed == self.group.lengths[row.index]


def drafted(prompt, drafts=None, **options):
    """`drafts` is a depth and how often a guess is wrong, or a depth for the shards' drafter."""
    plain = sequence(prompt, **options | {"stop_token_ids": frozenset()})
    if isinstance(drafts, int):
        return sequence(prompt, drafter=Trusted(drafts), **options)
    drafter = Guesser(expected_tokens(plain.request, 4096), *drafts) if drafts else Guesser([])
    return sequence(prompt, drafter=drafter, **options)


PROMPTS = st.builds(
    lambda family, shared, own: [family] * shared + own,
    st.integers(0, 1),
    st.integers(0, 40),
    st.lists(st.integers(0, 3), min_size=1, max_size=20),
)
WINDOWS = st.sampled_from([[0], [0], [1], [17], [5, 0], [16, 40, 0], []])
SEQUENCES = st.builds(
    drafted,
    PROMPTS,
    st.none() | st.tuples(st.integers(1, 20), st.integers(1, 30)),
    max_tokens=st.integers(1, 50),
    stop_token_ids=st.frozensets(st.integers(0, 49), max_size=2),
    prompt_logprobs=st.sampled_from([None, None, 0]),
)


def assert_all_right(bench, sequences):
    assert Counter(bench.finished) == Counter(sequences)
    for each in sequences:
        assert each.tokens == expected_tokens(each.request, bench.scheduler.limit)
        scored = [] if each.request.prompt_logprobs is None else each.request.prompt[1:]
        assert [entry.token_id for entry in each.prompt_scores] == scored
