"""Finds stop strings in text that arrives in pieces."""


class StopMatcher:
    """Passes text through, but holds back any tail that could grow into a stop string."""

    def __init__(self, stops: tuple[str, ...]) -> None:
        self._stops = stops
        self._held = ""
        self.matched = False

    def feed(self, text: str, armed: bool = True) -> str:
        """Returns the text that is now safe to send. Unarmed, it lets whole stop strings pass."""
        if not self._stops:
            return text
        text = self._held + text
        # Only a match that ends in the new text counts; an earlier one has been let pass.
        hits = [
            (start + len(stop), start)
            for stop in self._stops
            if armed and (start := text.find(stop, max(0, len(self._held) - len(stop) + 1))) >= 0
        ]
        if hits:
            self.matched, self._held = True, ""
            return text[: min(hits)[1]]
        safe = min(_start_of_partial(text, stop) for stop in self._stops)
        self._held = text[safe:]
        return text[:safe]

    def flush(self) -> str:
        held, self._held = self._held, ""
        return held


def _start_of_partial(text: str, stop: str) -> int:
    """Where the longest tail of `text` that is a proper prefix of `stop` starts."""
    start = text.find(stop[0], max(0, len(text) - len(stop) + 1))
    while start >= 0 and not stop.startswith(text[start:]):
        start = text.find(stop[0], start + 1)
    return start if start >= 0 else len(text)
