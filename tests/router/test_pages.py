from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, invariant, precondition, rule

from shardline_router.scheduling.pages import PagePool

SIZE = 6
KEYS = st.integers(0, 7).map(int.to_bytes)


class PoolAgainstALedger(RuleBasedStateMachine):
    def __init__(self):
        super().__init__()
        self.pool, self.held, self.contents = PagePool(SIZE), [], {}

    @precondition(lambda self: self.pool.available)
    @rule(key=st.none() | KEYS)
    def allocate(self, key):
        page, evicted = self.pool.allocate()
        assert page in set(range(SIZE)) - set(self.held)
        assert evicted in (None, self.contents.get(page))
        self.held.append(page)
        self.contents[page] = key
        if key:
            self.pool.publish(page, key)

    @rule(key=KEYS)
    def share(self, key):
        if (page := self.pool.find(key)) is not None:
            assert self.contents[page] == key
            self.pool.hold(page)
            self.held.append(page)

    @rule(page=st.integers(0, SIZE - 1))
    def spoil(self, page):
        self.pool.unpublish(page)
        self.contents[page] = None

    @precondition(lambda self: self.held)
    @rule(index=st.integers(0, 100))
    def release(self, index):
        self.pool.release([self.held.pop(index % len(self.held))])

    @invariant()
    def no_page_is_lost(self):
        assert self.pool.available == SIZE - len(set(self.held))


TestPoolAgainstALedger = PoolAgainstALedger.TestCase


def test_eviction_takes_the_tail_of_the_longest_idle_prefix():
    pool = PagePool(4)
    for keys in ([b"a1", b"a2"], [b"b1", b"b2"]):
        pages = [pool.allocate()[0] for _ in keys]
        for page, key in zip(pages, keys, strict=True):
            pool.publish(page, key)
        pool.release(pages)
    assert [pool.allocate()[1] for _ in range(4)] == [b"a2", b"a1", b"b2", b"b1"]
