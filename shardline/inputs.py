"""The forms in which vLLM's users give a prompt to `LLM`."""

from collections.abc import Mapping
from numbers import Integral
from typing import Any, NotRequired, TypedDict


class TextPrompt(TypedDict):
    prompt: str
    cache_salt: NotRequired[str]


class TokensPrompt(TypedDict):
    prompt_token_ids: list[int]
    cache_salt: NotRequired[str]


def as_batch(prompts: Any) -> list[Any]:
    prompts = prompts.tolist() if hasattr(prompts, "tolist") else prompts  # an array or a tensor
    if isinstance(prompts, str | Mapping) or (len(prompts) and isinstance(prompts[0], Integral)):
        return [prompts]
    return list(prompts)


def unwrap(prompt: Any) -> tuple[Any, dict[str, Any]]:
    """Its text or tokens, and the fields of SamplingParams that it sets."""
    if not isinstance(prompt, Mapping):
        return prompt, {}
    if set(prompt) - {"cache_salt"} not in ({"prompt"}, {"prompt_token_ids"}):
        raise ValueError(
            f"a prompt has the keys {[*prompt]}; use 'prompt' or 'prompt_token_ids', "
            "and 'cache_salt' if you need it"
        )
    salt = prompt.get("cache_salt")
    inside = prompt["prompt" if "prompt" in prompt else "prompt_token_ids"]
    return inside, {"cache_salt": salt} if salt else {}
