"""The tokens that end generation: every one that a checkpoint names, in any of its files.

The files often disagree. A fine-tune may name the end of a turn only in its tokenizer, and keep the
base model's end of a document in both configs.
"""

import logging
from typing import Any

from shardline_router.checkpoint.config import read_config
from shardline_router.checkpoint.generation import GenerationConfig
from shardline_router.checkpoint.overrides import overridden
from shardline_router.checkpoint.repository import Repository
from shardline_router.errors import StartError
from shardline_router.settings import RouterSettings

log = logging.getLogger(__name__)

_FIELD = "eos_token_id"
_FLAG = "--override-generation-config"
_TOKENIZER_FILES = "tokenizer_config.json", "special_tokens_map.json"
_TOKENIZER_FIELDS = "eos_token", "eot_token"


def end_token_ids(
    repository: Repository,
    settings: RouterSettings,
    config: Any,
    generation: GenerationConfig,
    of_tokenizer: set[int],
) -> frozenset[int]:
    vocabulary = range(config.vocab_size)
    if (chosen := settings.override_generation_config.get(_FIELD)) is not None:
        return _exactly(chosen, vocabulary)
    ends: set[int] = set()
    for where, value in (_in_config(repository, settings) | generation.end_tokens).items():
        ids = _token_ids(where, value)
        if stray := sorted(i for i in ids if i not in vocabulary):
            # Published checkpoints have these, and work without them.
            last = f"{vocabulary[-1]:,}"
            log.warning("%s has %.80s, which is ignored: ids are from 0 to %s", where, stray, last)
        ends |= ids
    ends = {i for i in ends | of_tokenizer if i in vocabulary}
    # Only a last resort, since Llama's default of 2 is "#" in most other vocabularies.
    default = _token_ids(_FIELD, getattr(config, _FIELD, None))
    if not (ends := ends or {i for i in default if i in vocabulary}):
        log.warning(
            "%s names no end token, so text runs on to max_tokens; give %s in %s",
            repository.name,
            _FIELD,
            _FLAG,
        )
    return frozenset(ends)


def named_by_tokenizer(repository: Repository, pretrained: Any) -> set[int]:
    """Where its two files differ, transformers keeps the word of only one."""
    files = map(repository.read_json, _TOKENIZER_FILES)
    tokens = [file.get(field) for file in files for field in _TOKENIZER_FIELDS]
    names = [token.get("content") if isinstance(token, dict) else token for token in tokens]
    find = pretrained.backend_tokenizer.token_to_id
    return {find(name) for name in [pretrained.eos_token, *names] if isinstance(name, str)} - {None}


def warn_of_plain_text(ends: frozenset[int], pretrained: Any) -> None:
    """A config may have kept an id from another vocabulary, and answers would break off at it."""
    for token_id in sorted(ends - pretrained.added_tokens_decoder.keys()):
        log.warning(
            "the end token %d is the plain text %r; if that is wrong, give the right %s in %s",
            token_id,
            pretrained.decode([token_id]),
            _FIELD,
            _FLAG,
        )


def _in_config(repository: Repository, settings: RouterSettings) -> dict[str, Any]:
    """Other parts, such as a vision model's, have vocabularies of their own."""
    whole = overridden(read_config(repository), settings.hf_overrides)
    text, where = whole.get("text_config"), repository.where("config.json")
    nested = text.get(_FIELD) if isinstance(text, dict) else None
    return {f"{where}: {_FIELD}": whole.get(_FIELD), f"{where}: text_config.{_FIELD}": nested}


def _token_ids(where: str, value: Any) -> set[int]:
    if isinstance(value, list):
        return {token_id for item in value for token_id in _token_ids(where, item)}
    if value is not None and type(value) is not int:
        raise StartError(f"{where} has {value!r:.80}; it must be a token id, or a list of them")
    return set() if value is None else {value}


def _exactly(chosen: Any, vocabulary: range) -> frozenset[int]:
    """The flag replaces them all, so that a wrong one in a checkpoint can be taken away."""
    ids = chosen if isinstance(chosen, list) else [chosen]
    if not (ids and all(type(i) is int and i in vocabulary for i in ids)):
        raise StartError(
            f"{_FLAG}: {_FIELD} is {chosen!r:.80}; it must be a token id from 0 to "
            f"{vocabulary[-1]:,}, or a list of one or more"
        )
    return frozenset(ids)
