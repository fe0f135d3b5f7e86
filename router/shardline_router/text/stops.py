"""Finds stop strings in text that arrives in pieces."""

from bisect import bisect_left


class StopMatcher:
    """Passes text through, but holds back any tail that could grow into a stop string."""

    def __init__(self, stops: tuple[str, ...]) -> None:
        self._stops = sorted(stops)
        self._longest = max(map(len, stops), default=0)
        self._held = ""
        self.matched = ""  # the stop string, once one is found

    def feed(self, text: str, armed: bool = True, indivisible: bool = False) -> str:
        """Returns the text that is now safe to send. Unarmed, it lets whole stop strings pass.

        A stop string that is only a part of an `indivisible` text is not found in it.
        """
        if not self._stops:
            return text
        new, text = text, self._held + text
        # Only a match that ends in the new text counts; an earlier one has been let pass.
        hits = [
            (start + len(stop), start, stop)
            for stop in self._stops
            if armed and (start := text.find(stop, max(0, len(self._held) - len(stop) + 1))) >= 0
            if not indivisible or start < len(self._held) or stop == new
        ]
        if hits:
            (_, start, self.matched), self._held = min(hits), ""
            return text[:start]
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


class Stops:
    """Looks both in the text as it is sent, and in the text with its special tokens spelled out.

    So "a<s>" is found though the token is hidden, and "ab" is found though it stands between them.
    """

    def __init__(self, stops: tuple[str, ...], include: bool = False) -> None:
        self._stops = stops
        self._include = include  # the stop string, in the text
        self._as_sent, self._spelled = StopMatcher(stops), StopMatcher(stops)
        self._unsent = ""
        self._held_as_sent = 0  # how much of that the first matcher holds
        self._shows = bytearray()  # for each character that the second holds, 1 unless it is hidden
        self.matched = ""  # the stop string, once one is found

    def feed(self, text: str, armed: bool = True) -> str:
        """Returns the text that is now safe to send. Unarmed, it lets whole stop strings pass."""
        self._unsent += text
        self._held_as_sent += len(text) - len(self._as_sent.feed(text, armed))
        self._shows += b"\1" * len(text)
        return self._release(self._spelled.feed(text, armed))

    def feed_hidden(self, name: str, armed: bool = True) -> str:
        """A mere part of a name does not match, or "end" would stop at "<|end_header|>"."""
        if not any(name in stop for stop in self._stops):
            return ""
        self._shows += bytes(len(name))
        return self._release(self._spelled.feed(name, armed, indivisible=True))

    def flush(self) -> str:
        unsent, self._unsent = self._unsent, ""
        return unsent

    def _release(self, passed: str) -> str:
        del self._shows[: len(passed)]
        holds = [
            (self._held_as_sent, self._as_sent.matched),
            (self._shows.count(1), self._spelled.matched),
        ]
        # A matcher that has found a stop string holds all from its start on. The earlier one wins.
        held, self.matched = max([hold for hold in holds if hold[1]] or holds)
        safe = len(self._unsent) - held
        text, self._unsent = self._unsent[:safe], "" if self.matched else self._unsent[safe:]
        return text + self.matched if self._include else text
