"""Mistakes in vLLM's arguments. The command line and `LLM` each report them in their own way."""

from collections.abc import Sequence


class FlagError(ValueError):
    """Its message names each argument as a flag."""


class UnsupportedError(FlagError):
    """The flags called `names` ask for something that is missing here."""

    def __init__(self, message: str, names: Sequence[str]) -> None:
        super().__init__(message)
        self.names = names
