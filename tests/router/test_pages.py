from collections import Counter

from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, invariant, precondition, rule

from shardline_router.scheduling.pages import PagePool

SIZE = 6
KEYS = st.binary(min_size=1, max_size=1).map(lambda key: bytes([key[0] % 8]))


class PoolAgainstALedger(RuleBasedStateMachine):
    def __init__(self):
        super().__init__()
        self.pool, self.held, self.contents = PagePool(SIZE), [], {}

    @precondition(lambda self: self.pool.available)
    @rule(key=st.none() | KEYS)
    def allocate(self, key):
        page = self.pool.allocate()
        assert page not in self.held
        self.held.append(page)
        self.contents[page] = key
        if key:
            self.pool.publish(page, key)

    @rule(keys=st.lists(KEYS, max_size=3, unique=True))
    def share(self, keys):
        found = self.pool.find(keys)
        assert [self.contents[page] for page in found] == keys[: len(found)]
        expected = self.pool.available - self.pool.cost(found)
        self.pool.share(found)
        assert self.pool.available == expected
        self.held += found

    @precondition(lambda self: self.held)
    @rule(index=st.integers(0, 100))
    def release(self, index):
        self.pool.release([self.held.pop(index % len(self.held))])

    @invariant()
    def no_page_is_lost(self):
        assert self.pool.available == SIZE - len(Counter(self.held))


TestPoolAgainstALedger = PoolAgainstALedger.TestCase


def test_eviction_takes_the_tail_of_the_longest_idle_prefix():
    pool = PagePool(4)
    for keys in ([b"a1", b"a2"], [b"b1", b"b2"]):
        pages = [pool.allocate() for _ in keys]
        for page, key in zip(pages, keys, strict=True):
            pool.publish(page, key)
        pool.release(pages)
    pool.allocate()
    assert len(pool.find([b"a1", b"a2"])) == 1
    assert len(pool.find([b"b1", b"b2"])) == 2
