"""Finds stop strings in text that arrives in pieces."""

from bisect import bisect_left


class StopMatcher:
    """Passes text through, but holds back any tail that could grow into a stop string."""

    def __init__(self, stops: tuple[str, ...], include: bool = False) -> None:
        self._include = include  # the stop string, in the text
        self._stops = sorted(stops)
        self._longest = max(map(len, stops), default=0)
        self._held = ""
        self.matched = ""  # the stop string, once one is found

    def feed(self, text: str, armed: bool = True) -> str:
        """Returns the text that is now safe to send. Unarmed, it lets whole stop strings pass."""
        if not self._stops:
            return text
        text = self._held + text
        # Only a match that ends in the new text counts; an earlier one has been let pass.
        hits = [
            (start + len(stop), start, stop)
            for stop in self._stops
            if armed and (start := text.find(stop, max(0, len(self._held) - len(stop) + 1))) >= 0
        ]
        if hits:
            (end, start, self.matched), self._held = min(hits), ""
            return text[: end if self._include else start]
        # Each character is ruled out once, so a token costs the same however much is held.
        safe = max(0, len(text) - self._longest)
        while not self._begins_a_stop(text[safe:]):
            safe += 1
        self._held = text[safe:]
        return text[:safe]

    def flush(self) -> str:
        held, self._held = self._held, ""
        return held

    def _begins_a_stop(self, tail: str) -> bool:
        index = bisect_left(self._stops, tail)
        return index < len(self._stops) and self._stops[index].startswith(tail)
