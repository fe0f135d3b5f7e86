"""How long a model's pass takes, by its number of tokens, going by the passes that it has run.

A machine's speed drifts, and contexts grow. So a size's cost is measured against the passes just
before it, when the size changes, and the drift is followed apart, as a pace that scales them all.
"""

from bisect import bisect
from collections import deque
from statistics import median_low

_SAMPLES, _PACES = 9, 5
_COMPARABLE = 2  # passes after a change of size
_LIFETIME = 1024  # passes, after which a size that none of them had is measured anew


class Costs:
    """A size that has not been measured gets the least that it could cost. So any that might pay is
    tried, and then it is known."""

    def __init__(self) -> None:
        self.per_token = 0.0  # the least seconds that any pass has taken
        self._cheapest = 0  # that pass's size
        self._passes = self._changed_at = self._last_size = 0
        self._pace, self._paces = 1.0, deque[float](maxlen=_PACES)
        self._samples: dict[int, tuple[int, deque[float]]] = {}  # with its last pass, oldest first
        self._relative: dict[int, float] = {}  # at a pace of 1
        self._sizes: list[int] = []  # of those, in order

    def knows(self, tokens: int) -> bool:
        return tokens in self._relative

    def __call__(self, tokens: int) -> float:
        if relative := self._relative.get(tokens):
            return relative * self._pace
        below = bisect(self._sizes, tokens)
        smaller = self._relative[self._sizes[below - 1]] if below else 0
        return max(smaller * self._pace, self.per_token * min(tokens, self._cheapest))

    def bound(self, tokens: int, seconds: float) -> None:
        """A pass of another kind, such as over a prompt, still shows how cheap a token can be."""
        if seconds and (not self.per_token or seconds / tokens < self.per_token):
            self.per_token, self._cheapest = seconds / tokens, tokens

    def add(self, tokens: int, seconds: float) -> None:
        if not seconds > 0:
            return
        self.bound(tokens, seconds)
        self._passes += 1
        if tokens != self._last_size:
            self._changed_at, self._last_size = self._passes, tokens
        _, samples = self._samples.pop(tokens, (0, deque(maxlen=_SAMPLES)))
        self._samples[tokens] = self._passes, samples
        if self._passes - self._changed_at < _COMPARABLE:
            samples.append(seconds / self._pace)
        if len(samples) > 1:  # One alone may have been held up, and would never be tried again.
            self._relative[tokens] = median_low(samples)
            self._paces.append(seconds / self._relative[tokens])
            self._pace = median_low(self._paces)
        oldest, (last, _) = next(iter(self._samples.items()))
        if self._passes - last > _LIFETIME:
            del self._samples[oldest]
            self._relative.pop(oldest, None)
        self._sizes = sorted(self._relative)
