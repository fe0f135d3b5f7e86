"""The thought, text and calls that a stream has made and not yet sent."""

from collections import defaultdict
from hashlib import blake2b

from shardline_protos.inference_pb2 import GenerateResponse


class Parts:
    def __init__(self, salt: bytes = b"", several: bool = True) -> None:
        """Ids come from `salt`, so that a resumed stream keeps the ones that it began with."""
        self.text: list[str] = []
        self.thinking = False
        self.calls = 0
        self._salt, self._several = salt, several
        self._reasoning: list[str] = []
        self._newlines: int | None = None  # held back, once the thought has anything else
        self._names: dict[int, str] = {}
        self._arguments: dict[int, list[str]] = defaultdict(list)

    def add_reasoning(self, text: str) -> None:
        """Newlines around a thought are the template's layout, and are left out."""
        if self._newlines is None:
            text = text.lstrip("\n")
        if words := text.rstrip("\n"):
            self._reasoning.append("\n" * (self._newlines or 0) + words)
            self._newlines = 0
        if self._newlines is not None:
            self._newlines += len(text) - len(words)

    def add_call(self, name: str, arguments: str = "") -> None:
        self._names[self.calls] = name
        self.calls += 1
        self.add_arguments(arguments)

    def add_arguments(self, text: str) -> None:
        self._arguments[self.calls - 1].append(text)

    def move_to(self, response: GenerateResponse) -> None:
        response.text, self.text[:] = "".join(self.text), ()
        if self._reasoning:
            response.reasoning, self._reasoning = "".join(self._reasoning), []
        for index in list(self._arguments):
            name, arguments = self._names.pop(index, ""), "".join(self._arguments.pop(index))
            if self._several or index == 0:
                id_ = name and self._id(index)
                response.tool_calls.add(index=index, id=id_, name=name, arguments=arguments)

    def _id(self, index: int) -> str:
        # Mistral's templates insist on nine letters and digits.
        return blake2b(self._salt + str(index).encode()).hexdigest()[:9]
