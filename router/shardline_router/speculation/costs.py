"""How long a group's steps and its drafter's passes take, going by those that it has run.

A machine's speed drifts, and contexts grow. So what drafts cost is measured only against the steps
just before, of as many sequences. The drift is followed apart, as a pace that scales every cost.
"""

from bisect import bisect
from collections import defaultdict, deque
from dataclasses import dataclass
from statistics import median_low

_SAMPLES, _PACES = 9, 5
_COMPARABLE = 2  # steps after a change of size
_LIFETIME = 1024  # steps, after which a size that none of them had is measured anew


@dataclass
class _Cheapest:
    """The pass over prompts, or a drafter's, that took least for each of its tokens."""

    tokens: int = 0
    per_token: float = 0

    def add(self, tokens: int, seconds: float) -> None:
        if seconds and (not self.per_token or seconds / tokens < self.per_token):
            self.tokens, self.per_token = tokens, seconds / tokens


class _Curve:
    """The seconds that a pass takes at a pace of 1, by its number of tokens."""

    def __init__(self) -> None:
        self.known: dict[int, float] = {}
        self._sizes: list[int] = []  # of those, in order
        self._samples: dict[int, tuple[int, deque[float]]] = {}  # with its last step, oldest first

    def seconds(self, tokens: int, pace: float, cheapest: _Cheapest) -> float:
        """Between known sizes it is a line. Past them all it is level, so that more get tried."""
        index = bisect(self._sizes, tokens)
        around = [(n, self.known[n] * pace) for n in self._sizes[max(index - 1, 0) : index + 1]]
        below, least = around.pop(0) if index else (0, 0)
        above, most = (
            around[0] if around else (cheapest.tokens, cheapest.tokens * cheapest.per_token)
        )
        if tokens > above or above == below:
            return max(least, most)
        return least + max(most - least, 0) * (tokens - below) / (above - below)

    def add(self, tokens: int, step: int, sample: float | None) -> None:
        _, samples = self._samples.pop(tokens, (0, deque(maxlen=_SAMPLES)))
        self._samples[tokens] = step, samples
        if sample:
            samples.append(sample)
        if len(samples) > 1:  # One alone may have been held up, and would never be tried again.
            self.known[tokens] = median_low(samples)
            self._sizes = sorted(self.known)

    def forget_before(self, step: int) -> None:
        while self._samples and self._samples[oldest := next(iter(self._samples))][0] < step:
            del self._samples[oldest]
            self.known.pop(oldest, None)
            self._sizes = sorted(self.known)


class Costs:
    def __init__(self) -> None:
        # A draft costs less than another sequence would, so each doubling of those has a curve.
        self._verifying, self._drafting = defaultdict[int, _Curve](_Curve), _Curve()
        self._cheapest, self._drafters_cheapest = _Cheapest(), _Cheapest()
        self._pace, self._paces = 1.0, deque[float](maxlen=_PACES)
        self._steps = self._comparable_until = 0
        self._last = 0, 0  # the last step's sequences and drafts

    @property
    def catching_up(self) -> float:
        """Seconds for each token that the drafter has yet to see, or 0 until it has run."""
        return self._drafters_cheapest.per_token

    def knows(self, sequences: int) -> bool:
        return sequences in self._verifying[sequences.bit_length()].known

    def verifying(self, sequences: int, drafts: int) -> float:
        curve = self._verifying[sequences.bit_length()]
        return curve.seconds(sequences + drafts, self._pace, self._cheapest)

    def drafting(self, tokens: int) -> float:
        return self._drafting.seconds(tokens, self._pace, self._drafters_cheapest)

    def add_prompts(self, tokens: int, seconds: float) -> None:
        self._cheapest.add(tokens, seconds)
        self._last = 0, 0

    def add_decodes(self, sequences: int, drafts: int, seconds: float) -> None:
        if not seconds > 0:
            return
        curve, tokens = self._verifying[sequences.bit_length()], sequences + drafts
        self._steps += 1
        if sequences != self._last[0]:
            self._comparable_until = 0
            self._paces.clear()
        elif drafts != self._last[1]:
            self._comparable_until = self._steps + _COMPARABLE
        self._last = sequences, drafts
        is_sample = self._steps < self._comparable_until or tokens not in curve.known
        curve.add(tokens, self._steps, seconds / self._pace if is_sample else None)
        if usual := curve.known.get(tokens):
            self._paces.append(seconds / usual)
            self._pace = median_low(self._paces)
        for each in curve, self._drafting:
            each.forget_before(self._steps - _LIFETIME)

    def add_drafting(self, tokens: int, seconds: float) -> None:
        self._drafters_cheapest.add(tokens, seconds)
        self._drafting.add(tokens, self._steps, seconds / self._pace)
