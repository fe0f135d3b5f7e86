"""What /v1/models lists."""

import time
from typing import Any

from shardline_router.model import ServedModel


def model_cards(model: ServedModel) -> list[dict[str, Any]]:
    """The base model's, then its adapters'."""
    sources = [model.spec.source, *(adapter.source for adapter in model.spec.adapters)]
    return [
        {
            "id": name,
            "object": "model",
            "created": int(time.time()),
            "owned_by": "shardline",
            "root": source,
            "parent": None if name == model.name else model.name,
            "max_model_len": model.spec.max_model_len,
        }
        for name, source in zip(model.names, sources, strict=True)
    ]
