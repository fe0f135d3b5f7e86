"""One tier of a group's KV cache: who holds each page, and which can be found by their contents."""

from collections import OrderedDict


class PagePool:
    """A page is empty, held, or idle: held by none, but kept for its contents."""

    def __init__(self, size: int) -> None:
        self.size = size
        self.drafted: set[int] = set()  # those in which a draft model has filled its layers too
        self._holders: dict[int, int] = {}
        self._empty: list[int] = []  # a stack, so that few pages are ever touched
        self._untouched = 0  # the first of the pages that have never been used
        self._idle: OrderedDict[int, None] = OrderedDict()  # the longest idle first
        self._page_of: dict[bytes, int] = {}
        self._key_of: dict[int, bytes] = {}

    @property
    def available(self) -> int:
        return self.size - len(self._holders)

    def find(self, key: bytes) -> int | None:
        return self._page_of.get(key)

    def is_held(self, page: int | None) -> bool:
        return page in self._holders

    def hold(self, page: int) -> None:
        self._idle.pop(page, None)
        self._holders[page] = self._holders.get(page, 0) + 1

    def allocate(self) -> tuple[int, bytes | None]:
        """A page, now held, and the key of what was evicted from it."""
        if self._empty:
            page = self._empty.pop()
        elif self._untouched < self.size:
            page, self._untouched = self._untouched, self._untouched + 1
        else:
            page = next(iter(self._idle))
        self.hold(page)
        self.drafted.discard(page)
        return page, self.unpublish(page)

    def publish(self, page: int, key: bytes) -> None:
        """Lets others find a held page."""
        if key not in self._page_of:
            self._page_of[key], self._key_of[page] = page, key

    def unpublish(self, page: int) -> bytes | None:
        if (key := self._key_of.pop(page, None)) is not None:
            del self._page_of[key]
        if page in self._idle:
            del self._idle[page]
            self._empty.append(page)
        return key

    def release(self, pages: list[int]) -> None:
        # Last page first: a prefix's tail is of no use once its head has been evicted.
        for page in reversed(pages):
            self._holders[page] -= 1
            if self._holders[page]:
                continue
            del self._holders[page]
            if page in self._key_of:
                self._idle[page] = None
            else:
                self._empty.append(page)
