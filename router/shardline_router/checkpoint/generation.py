"""What generation_config.json, and the settings that change it, say of stopping and sampling."""

import logging
from typing import Any

from google.protobuf.json_format import ParseDict, ParseError

from shardline_protos.inference_pb2 import Sampling
from shardline_router.checkpoint.repository import Repository
from shardline_router.errors import RequestError, StartError
from shardline_router.limits import check_sampling
from shardline_router.settings import RouterSettings

log = logging.getLogger(__name__)

_FILE = "generation_config.json"
_NEUTRAL = {"temperature": 1.0, "top_k": 0, "top_p": 1.0, "min_p": 0.0, "repetition_penalty": 1.0}
_PENALTIES = "presence_penalty", "frequency_penalty"
_READ = *_NEUTRAL, *_PENALTIES, "max_new_tokens", "eos_token_id"


class GenerationConfig:
    def __init__(self, repository: Repository, settings: RouterSettings) -> None:
        own, source = _read(repository), settings.generation_config
        # Every model needs its end tokens. A limit or a penalty counts only if it was asked for.
        kept = ["eos_token_id", *(_NEUTRAL if source == "auto" else ())]
        self._given = {name: own[name] for name in kept if name in own}
        sources = [repository.where(_FILE)] if source == "auto" else []
        self._ends_from = ""  # the flag that names the end tokens, if one does
        if source not in ("auto", "vllm"):
            self._given |= (chosen := _read(other := _open(source)))
            sources.append(other.where(_FILE))
            if "eos_token_id" in chosen:
                self._ends_from = f"--generation-config {source}"
        if overrides := settings.override_generation_config:
            self._given |= overrides
            sources.append("--override-generation-config")
            if "eos_token_id" in overrides:
                self._ends_from = "--override-generation-config"
        if unread := [name for name in overrides if name not in _READ]:
            log.warning("--override-generation-config: %s has no effect", ", ".join(unread))
        self._given = _without_nulls(self._given)
        self._where = " with ".join(sources)

    def end_token_ids(self, config: Any, tokenizer: Any) -> frozenset[int]:
        end = self._given.get("eos_token_id", getattr(config, "eos_token_id", None))
        ends: list[Any] = [*end] if isinstance(end, list) else [end]
        # A checkpoint's own stray ids are passed over, since its user cannot mend them.
        are_ids = ends and all(type(i) is int and 0 <= i < config.vocab_size for i in ends)
        if self._ends_from and "eos_token_id" in self._given and not are_ids:
            raise StartError(
                f"{self._ends_from}: eos_token_id is {end!r:.80}; it must be a token id from 0 to "
                f"{config.vocab_size - 1:,}, or a list of one or more"
            )
        # These name the end of a document, and only their tokenizer names the end of a turn.
        if hasattr(config, "wrapper_type") or config.model_type.startswith("qwen3_5"):
            ends.append(tokenizer.eos_token_id)
        return frozenset(i for i in ends if i in range(config.vocab_size))

    def default_sampling(self) -> Sampling:
        given = {name: self._given[name] for name in (*_NEUTRAL, *_PENALTIES) & self._given.keys()}
        try:
            sampling = ParseDict(_NEUTRAL | given, Sampling())
            sampling.top_k = max(0, sampling.top_k)  # Some models write -1 for "all".
            check_sampling(sampling)
        except (ParseError, RequestError) as error:
            raise StartError(f"{self._where} is not valid: {error}") from None
        return sampling

    def max_new_tokens(self) -> int | None:
        limit = self._given.get("max_new_tokens")
        if limit is None or (type(limit) is int and limit > 0):
            return limit
        raise StartError(
            f"{self._where} is not valid: max_new_tokens is {limit!r:.80}; it must be at least 1"
        )


def _open(source: str) -> Repository:
    try:
        repository = Repository(source, _FILE)
    except StartError as error:
        raise StartError(f"--generation-config: {error}") from None
    if not repository.has(_FILE):
        raise StartError(f"--generation-config: {source} has no {_FILE}")
    return repository


def _read(repository: Repository) -> dict[str, Any]:
    repository.fetch(_FILE)
    return _without_nulls(repository.read_json(_FILE))


def _without_nulls(fields: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in fields.items() if value is not None}
