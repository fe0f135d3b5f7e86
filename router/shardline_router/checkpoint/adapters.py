"""Finds each LoRA adapter. Whether one fits the model is for the shards to judge."""

import json

from shardline_protos import wire_pb2 as wire
from shardline_router.checkpoint.repository import Repository
from shardline_router.errors import StartError

_CONFIG = "adapter_config.json"


def resolve_adapter(name: str, path: str) -> wire.Adapter:
    try:
        repository = Repository(path, _CONFIG)
        if not (config := repository.read_settings(_CONFIG)):
            raise StartError(f"{path} has no {_CONFIG}, so it is not a PEFT adapter")
    except StartError as error:
        raise StartError(f"--lora {name}: {error}") from None
    config_json = json.dumps(config, sort_keys=True)
    return wire.Adapter(
        name=name,
        source=repository.source,
        revision=repository.revision(config_json),
        config_json=config_json,
    )
