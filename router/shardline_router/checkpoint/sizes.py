"""Refuses a config's absurd counts, before transformers or a shard makes a list of that length."""

import re
from typing import Any

MOST_POSITIONS = 1 << 24  # unless --max-model-len asks for more

# By the names of fields. Each is several times what the largest models have.
_LIMITS = {
    re.compile(r"^(n|num|mtp)_(\w+_)?layers?$"): 1 << 10,
    re.compile(r"^(n|num)_(\w+_)?(heads?|experts)$|head_dim$"): 1 << 13,
    re.compile(r"^(num_labels|hidden_size|n_embd)$"): 1 << 18,
    re.compile(r"(vocab|intermediate)_size$"): 1 << 21,
}


def check_sizes(fields: dict[str, Any]) -> None:
    for name, value in fields.items():
        if isinstance(value, dict):
            check_sizes(value)
        elif isinstance(value, int | float):
            for pattern, most in _LIMITS.items():
                if pattern.search(name) and value > most:
                    raise ValueError(f"{name} is {value!s:.80}; the limit is {most:,}")
