"""vLLM's two ways to say what form an output must have."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from pydantic import BaseModel

Schema = str | Mapping[str, Any] | type[BaseModel]

_FORMS = "json", "regex", "choice", "grammar", "json_object"


@dataclass
class StructuredOutputsParams:
    """Set one of the first five. The others change nothing: there is one back end, and one way
    to space JSON."""

    json: Schema | None = None
    regex: str | None = None
    choice: Sequence[str] | None = None
    grammar: str | None = None
    json_object: bool | None = None
    disable_fallback: bool = False
    disable_any_whitespace: bool = False

    def __post_init__(self) -> None:
        self.form()

    def form(self) -> tuple[str, Any]:
        """The field of GenerateRequest that says the same, and its value."""
        given = [name for name in _FORMS if getattr(self, name) not in (None, False)]
        if len(given) != 1:
            raise ValueError(
                f"{type(self).__name__} has {' and '.join(given) or 'no form'}; "
                f"set exactly one of {', '.join(_FORMS)}"
            )
        name, value = given[0], getattr(self, given[0])
        if name == "choice" and (isinstance(value, str) or not len(value)):
            raise ValueError(f"choice is {value!r:.100}; it must be a list of one string or more")
        return "json_schema" if name == "json" else name, value


@dataclass
class GuidedDecodingParams(StructuredOutputsParams):
    """Its name in vLLM before 0.12."""

    backend: str | None = None
