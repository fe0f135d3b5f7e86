"""`--speculative-config`, as vLLM spells it."""

import os
from typing import Any, Literal, Self

from pydantic import BaseModel, Field, ValidationError, field_validator, model_validator

# vLLM's keys that tune its own drafters. Here the depth adapts, and a drafter runs as its target.
_NOT_NEEDED = [
    "prompt_lookup_max",
    "draft_tensor_parallel_size",
    "max_model_len",
    "enforce_eager",
    "disable_by_batch_size",
    "disable_padded_drafter_batch",
    "disable_logprobs",
    "code_revision",
    "attention_backend",
    "moe_backend",
]
METHODS = "ngram", "draft_model", "eagle3", "mtp"


class SpeculativeConfig(BaseModel, extra="forbid", frozen=True):
    method: Literal[METHODS] | None = None  # type: ignore[valid-type]  # Else the model shows it.
    model: str | None = None
    revision: str | None = None
    quantization: Literal["int8", "int4", "fp8"] | None = None
    num_speculative_tokens: int | None = Field(None, ge=1, le=255, strict=True)
    prompt_lookup_min: int = Field(1, ge=1, strict=True)

    @property
    def depth(self) -> int:
        return self.num_speculative_tokens or (16 if self.method == "ngram" else 8)

    @classmethod
    def parse(cls, given: dict[str, Any]) -> Self:
        fields = {k: v for k, v in given.items() if v is not None and k not in _NOT_NEEDED}
        if fields.get("model") in ("ngram", "[ngram]"):
            fields = {"method": "ngram"} | fields | {"model": None}
        try:
            return cls(**fields)
        except ValidationError as error:
            first = error.errors()[0]
            fault = first["msg"].removeprefix("Value error, ")
            if first["type"] == "extra_forbidden":
                fault = f"there is no such key; these are: {', '.join(cls.model_fields)}"
            named = "".join(f"{key}: " for key in first["loc"])
            raise ValueError(f"{named}{fault[:1].lower()}{fault[1:]}") from None

    @field_validator("method", mode="before")
    @classmethod
    def _in_our_words(cls, method: Any) -> Any:
        """vLLM has an older name for each family's MTP, and another for ngram on a GPU."""
        if isinstance(method, str) and method.endswith("_mtp"):
            return "mtp"
        return "ngram" if method == "ngram_gpu" else method

    @field_validator("model", mode="before")
    @classmethod
    def _as_text(cls, model: Any) -> Any:
        return os.fspath(model) if isinstance(model, os.PathLike) else model

    @model_validator(mode="after")
    def _check_model(self) -> Self:
        if self.method in ("ngram", "mtp"):
            if given := next(filter(vars(self).get, ("model", "revision", "quantization")), None):
                raise ValueError(f"the method {self.method} takes no {given}")
        elif not self.model:
            needs = f"the method {self.method} needs a model"
            raise ValueError(needs if self.method else f"it needs a method: {', '.join(METHODS)}")
        return self
