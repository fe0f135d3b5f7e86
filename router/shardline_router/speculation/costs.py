"""How long a model's pass takes, by its number of tokens, going by the passes that it has run."""

from bisect import bisect
from collections import deque
from statistics import median_low

_SAMPLES = 7  # of each size
_LIFETIME = 512  # passes, after which a size that none of them had is measured anew


class Costs:
    """A size that has not been measured gets the least that it could cost. So any that might pay is
    tried, and then it is known."""

    def __init__(self) -> None:
        self.per_token = 0.0  # the least that any pass has taken
        self._cheapest = 0  # that pass's size
        self._passes = 0
        self._samples: dict[int, tuple[int, deque[float]]] = {}  # with its last pass, oldest first
        self._seconds: dict[int, float] = {}
        self._sizes: list[int] = []  # of those, in order

    def knows(self, tokens: int) -> bool:
        return tokens in self._seconds

    def __call__(self, tokens: int) -> float:
        if seconds := self._seconds.get(tokens):
            return seconds
        below = bisect(self._sizes, tokens)
        smaller = self._seconds[self._sizes[below - 1]] if below else 0
        return max(smaller, self.per_token * min(tokens, self._cheapest))

    def bound(self, tokens: int, seconds: float) -> None:
        """A pass of another kind, such as over a prompt, still shows how cheap a token can be."""
        if seconds and (not self.per_token or seconds / tokens < self.per_token):
            self.per_token, self._cheapest = seconds / tokens, tokens

    def add(self, tokens: int, seconds: float) -> None:
        self.bound(tokens, seconds)
        self._passes += 1
        _, samples = self._samples.pop(tokens, (0, deque(maxlen=_SAMPLES)))
        samples.append(seconds)
        self._samples[tokens] = self._passes, samples
        if len(samples) > 1:  # One alone may have been held up, and would never be tried again.
            self._seconds[tokens] = median_low(samples)
        oldest, (last, _) = next(iter(self._samples.items()))
        if self._passes - last > _LIFETIME:
            del self._samples[oldest]
            self._seconds.pop(oldest, None)
        self._sizes = sorted(self._seconds)
