"""One group's KV pages: who holds each, and which can be found again by their contents."""

from collections import OrderedDict
from collections.abc import Iterable


class PagePool:
    """A page is empty, held by sequences, or idle: held by none, but kept for its contents."""

    def __init__(self, size: int) -> None:
        self.size = size
        self._holders = [0] * size
        self._empty = list(reversed(range(size)))  # a stack, so that few pages are ever touched
        self._idle: OrderedDict[int, None] = OrderedDict()  # the longest idle first
        self._page_of: dict[bytes, int] = {}
        self._key_of: dict[int, bytes] = {}

    @property
    def available(self) -> int:
        return len(self._empty) + len(self._idle)

    def find(self, keys: Iterable[bytes]) -> list[int]:
        """The pages of the longest prefix of `keys` that is cached."""
        pages = []
        for key in keys:
            if (page := self._page_of.get(key)) is None:
                break
            pages.append(page)
        return pages

    def cost(self, found: list[int]) -> int:
        """By how much sharing these pages would lower `available`."""
        return sum(page in self._idle for page in found)

    def share(self, found: list[int]) -> None:
        for page in found:
            self._idle.pop(page, None)
            self._holders[page] += 1

    def allocate(self) -> int:
        if self._empty:
            page = self._empty.pop()
        else:
            page, _ = self._idle.popitem(last=False)
            del self._page_of[self._key_of.pop(page)]
        self._holders[page] = 1
        return page

    def publish(self, page: int, key: bytes) -> None:
        """Lets others find a page. Call it only once the page's contents have been computed."""
        if key not in self._page_of:
            self._page_of[key], self._key_of[page] = page, key

    def release(self, pages: list[int]) -> None:
        # Last page first: a prefix's tail is of no use once its head has been evicted.
        for page in reversed(pages):
            self._holders[page] -= 1
            if self._holders[page]:
                continue
            if page in self._key_of:
                self._idle[page] = None
            else:
                self._empty.append(page)
