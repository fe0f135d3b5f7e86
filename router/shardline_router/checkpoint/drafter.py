"""Finds the drafter that `--speculative-config` names, and refuses one made for another model."""

import json
from typing import Any

from shardline_protos import wire_pb2 as wire
from shardline_router.checkpoint.config import load_config, read_config, to_json
from shardline_router.checkpoint.eagle3 import head_config, is_head
from shardline_router.checkpoint.gguf.repository import open_model
from shardline_router.checkpoint.repository import Repository
from shardline_router.checkpoint.tokenizer import load_tokenizer
from shardline_router.errors import StartError
from shardline_router.settings import RouterSettings
from shardline_router.speculation.config import SpeculativeConfig


def resolve_drafter(
    settings: RouterSettings, target: Any, tokenizer: Any
) -> tuple[SpeculativeConfig | None, wire.Drafter | None]:
    """Returns the config with its method filled in, and what the shards are to load for it."""
    if not settings.speculative_config:
        return None, None
    config = SpeculativeConfig.parse(settings.speculative_config)
    if not config.model:
        return config, wire.Drafter(method="mtp") if config.method == "mtp" else None
    try:
        repository = open_model(config.model, config.revision)
        raw = read_config(repository)
        method = config.method or ("eagle3" if is_head(raw) else "draft_model")
        if method == "eagle3":
            config_json = json.dumps(head_config(repository, target), sort_keys=True)
        elif is_head(raw):
            raise StartError(
                f"{repository.name} is a head, not a whole model; its method is eagle3"
            )
        else:
            config_json = to_json(load_config(repository, settings.trust_remote_code))
            _check_tokens(repository, settings, tokenizer)
    except StartError as error:
        fault = str(error).replace(" (--revision)", "").replace(" (--tokenizer names another)", "")
        raise StartError(f"--speculative-config: {fault}") from None
    model = wire.Model(
        source=repository.source,
        revision=repository.revision(config_json),
        config_json=config_json,
        gguf_files=repository.gguf_files,
    )
    drafter = wire.Drafter(method=method, model=model, quantization=config.quantization or "")
    return config.model_copy(update={"method": method}), drafter


def _check_tokens(repository: Repository, settings: RouterSettings, target: Any) -> None:
    """A base model and its chat model may name their reserved tokens differently."""
    own = load_tokenizer(repository, settings)
    ours, theirs = own.get_vocab(), target.get_vocab()
    reserved = {*own.get_added_vocab().values(), *target.get_added_vocab().values()}
    if odd := [
        (n, text) for text, n in theirs.items() if ours.get(text) != n and n not in reserved
    ]:
        token_id, text = min(odd)
        raise StartError(
            f"the draft model {repository.name} has another vocabulary than {settings.model}: "
            f"{len(odd):,} tokens differ, such as {text!r:.50}, which should be id {token_id}"
        )
