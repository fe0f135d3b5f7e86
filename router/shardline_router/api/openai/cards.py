"""What /v1/models lists."""

from typing import Any

from shardline_router.model import ServedModel


def model_cards(model: ServedModel, created: int) -> list[dict[str, Any]]:
    """One for each of the base model's names, then its adapters'."""
    base = [(name, model.spec.source, None) for name in (model.name, *model.aliases)]
    adapters = [(adapter.name, adapter.source, model.name) for adapter in model.adapters]
    return [
        {
            "id": name,
            "object": "model",
            "created": created,
            "owned_by": "shardline",
            "root": source,
            "parent": parent,
            "max_model_len": model.spec.max_model_len,
        }
        for name, source, parent in [*base, *adapters]
    ]
