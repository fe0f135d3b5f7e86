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
        # A limit or a penalty counts only if it was asked for.
        self._given = {name: own[name] for name in _NEUTRAL if name in own and source == "auto"}
        # As each file has them, by where they stand. A model needs its own whatever the source.
        self.end_tokens = {f"{repository.where(_FILE)}: eos_token_id": own.get("eos_token_id")}
        sources = [repository.where(_FILE)] if source == "auto" else []
        if source not in ("auto", "vllm"):
            self._given |= (chosen := _read(other := _open(source)))
            sources.append(other.where(_FILE))
            self.end_tokens[f"{other.where(_FILE)}: eos_token_id"] = chosen.get("eos_token_id")
        if overrides := settings.override_generation_config:
            self._given |= overrides
            sources.append("--override-generation-config")
        if unread := [name for name in overrides if name not in _READ]:
            log.warning("--override-generation-config: %s has no effect", ", ".join(unread))
        self._given = _without_nulls(self._given)
        self._where = " with ".join(sources)

    def default_sampling(self) -> Sampling:
        given = {name: self._given[name] for name in (*_NEUTRAL, *_PENALTIES) & self._given.keys()}
        for name, value in given.items():
            if isinstance(value, bool | list | dict):  # Protobuf would take true for 1.
                raise self._invalid(f"{name} is {value!r:.80}; it must be a number")
        try:
            sampling = ParseDict(_NEUTRAL | given, Sampling())
            sampling.top_k = max(0, sampling.top_k)  # Some models write -1 for "all".
            check_sampling(sampling)
        except (ParseError, RequestError) as error:
            raise self._invalid(str(error)) from None
        return sampling

    def max_new_tokens(self) -> int | None:
        limit = self._given.get("max_new_tokens")
        if limit is None or (type(limit) is int and limit > 0):
            return limit
        raise self._invalid(f"max_new_tokens is {limit!r:.80}; it must be a whole number above 0")

    def _invalid(self, fault: str) -> StartError:
        return StartError(f"{self._where} is not valid: {fault}")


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
    return _without_nulls(repository.read_settings(_FILE))


def _without_nulls(fields: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in fields.items() if value is not None}
