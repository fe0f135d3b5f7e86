"""Validates requests. What passes cannot harm a shard; what fails is told the field and limit."""

import secrets
from collections.abc import Collection, Sequence, Sized
from dataclasses import replace

from shardline_protos import MAX_LOGPROBS
from shardline_protos import inference_pb2 as api
from shardline_router.api import truncation
from shardline_router.api.conversation import read_chat
from shardline_router.api.restrictions import restrict
from shardline_router.api.structure import shape_output
from shardline_router.bias import Bias, pack_bias, with_mask
from shardline_router.errors import FieldError, RequestError
from shardline_router.limits import (
    MAX_DETOKENIZED,
    MAX_SALT_LENGTH,
    MAX_STOP_LENGTH,
    MAX_STOP_STRINGS,
    MAX_TOOL_CALLS,
    UNBOUNDED,
    check_range,
    check_sampling,
    check_size,
    overlong,
)
from shardline_router.memory import TOKEN_BYTES, aside_if_large, hold
from shardline_router.model import ServedModel
from shardline_router.request import Request
from shardline_router.text.chat import Chat
from shardline_router.text.encoder import TooManyTokensError

Text = api.GenerateRequest | api.TokenizeRequest

_LEAST_TOP_P = 1e-30  # It keeps the likeliest token alone, and is above 0 in float32 too.


async def build_request(given: api.GenerateRequest, model: ServedModel) -> Request:
    adapter = model.adapter(given.model)
    await aside_if_large(_check_options, given, model)
    sampling = await aside_if_large(_sampling, given.sampling, model)
    stop_token_ids = frozenset(given.stop_token_ids) | (
        frozenset() if given.ignore_eos else model.end_token_ids
    )
    if given.min_tokens and len(stop_token_ids) == model.vocab_size:
        raise FieldError("min_tokens", "cannot be reached: every token is in stop_token_ids")
    banned = stop_token_ids if given.min_tokens else ()
    bias = await aside_if_large(_bias, given.sampling, banned, model)

    keep = truncation.tokens_to_keep(given, model.spec.max_model_len)
    chat = await aside_if_large(_read_text, given, model, keep)
    prompt = await _prompt(given, chat, model, keep)
    max_tokens = _max_tokens(given, len(prompt), model)
    hold((resumed := len(given.resume_token_ids)) * TOKEN_BYTES)
    check_token_ids("resume_token_ids", given.resume_token_ids, model)
    parsing, grammar = await shape_output(given, chat, prompt, model)
    restriction = await restrict(given, stop_token_ids, grammar, model)
    if restriction and not (grammar or resumed) and (mask := restriction.constant_mask):
        bias, restriction = with_mask(bias, mask), None

    return Request(
        prompt=prompt,
        max_tokens=max_tokens,
        sampling=sampling,
        bias=bias,
        adapter=adapter if isinstance(adapter, int) else 0,
        live_adapter=None if isinstance(adapter, int) else adapter,
        cache_salt=cache_salt(given.cache_salt, model),
        priority=given.priority,
        resumed=tuple(given.resume_token_ids),
        min_tokens=given.min_tokens,
        stop=tuple(given.stop),
        stop_token_ids=stop_token_ids,
        include_stop=given.include_stop_str_in_output,
        skip_special_tokens=given.skip_special_tokens or not given.HasField("skip_special_tokens"),
        logprobs=given.logprobs if given.HasField("logprobs") else None,
        prompt_logprobs=given.prompt_logprobs if given.HasField("prompt_logprobs") else None,
        grammar=grammar,
        restriction=restriction,
        parsing=parsing,
        strip_spaces=model.strip_spaces(given, chat),
    )


async def next_in_batch(first: Request, given: api.GenerateRequest, model: ServedModel) -> Request:
    """`given` differs from the first only in its raw prompt, so the two share their options."""
    keep = truncation.tokens_to_keep(given, model.spec.max_model_len)
    prompt = await _prompt(given, _read_text(given, model, keep), model, keep)
    max_tokens = _max_tokens(given, len(prompt), model)
    seed = given.sampling.seed if given.sampling.HasField("seed") else _random_seed()
    return replace(sibling(first, seed, model), prompt=prompt, max_tokens=max_tokens)


def sibling(first: Request, seed: int, model: ServedModel) -> Request:
    """Another choice of the same call. A grammar holds one sequence's state, so it has its own."""
    sampling = api.Sampling()
    sampling.CopyFrom(first.sampling)
    sampling.seed = seed
    return replace(
        first,
        sampling=sampling,
        cache_salt=cache_salt(first.cache_salt, model),
        grammar=first.grammar and first.grammar.copy(),
    )


async def tokenize(given: Text, model: ServedModel) -> list[int]:
    if given.HasField("prompt") == bool(given.messages):
        raise RequestError("set exactly one of prompt and messages")
    keep = truncation.tokens_to_keep(given, model.spec.max_model_len)
    chat = await aside_if_large(_read_text, given, model, keep)
    token_ids = await _encode(given, chat, model, keep)
    return token_ids[-keep:] if keep else token_ids


async def detokenize(field: str, given: Sequence[int], skip: bool, model: ServedModel) -> str:
    """With `skip`, special tokens are left out."""
    most = max(MAX_DETOKENIZED, model.spec.max_model_len)
    check_size(f"the length of {field}", len(given), 0, most)
    hold(len(given) * TOKEN_BYTES)
    check_token_ids(field, token_ids := given[:], model)
    hold(len(text := await model.tokenizer.decode(list(token_ids), skip)))
    return text


def cache_salt(given: str, model: ServedModel) -> str:
    """With a salt of its own a sequence shares no page, yet finds its own again after a fault."""
    return given if model.prefix_caching else secrets.token_hex(16)


async def _encode(
    given: Text, chat: Chat, model: ServedModel, keep: int | None, most: int | None = None
) -> list[int]:
    """With `keep`, tokens before that many last ones may be missing."""
    # A chat template writes the special tokens itself.
    special = (
        given.add_special_tokens if given.HasField("add_special_tokens") else not given.messages
    )
    tokenizer, size = model.tokenizer, given.ByteSize()
    if keep:
        text = await tokenizer.render(chat, size) if given.messages else given.prompt
        return await truncation.encode_end(text, keep, special, tokenizer)
    if given.messages:
        return await tokenizer.encode_chat(chat, size, special, most)
    return await tokenizer.encode(given.prompt, special, most)


def check_one_for_each_token(field: str, entries: Sized, model: ServedModel) -> None:
    check_size(f"the length of {field}", len(entries), 0, model.vocab_size)


def check_prompt_length(field: str, token_ids: Sized, model: ServedModel) -> None:
    if len(token_ids) >= (limit := model.spec.max_model_len):
        raise _too_many_tokens(field, f"{len(token_ids):,}", limit)


def check_token_ids(field: str, token_ids: Collection[int], model: ServedModel) -> None:
    for token_id in (min(token_ids, default=0), max(token_ids, default=0)):
        if not 0 <= token_id < model.vocab_size:
            raise FieldError(
                field,
                f"has token id {token_id}; "
                f"it must be from 0 to {model.vocab_size - 1} (a vocabulary of {model.vocab_size})",
            )


def _read_text(given: Text, model: ServedModel, keep: int | None) -> Chat:
    _check_text_fits(given, model, truncated=bool(keep))
    calls = sum(len(message.tool_calls) for message in given.messages)
    check_size("the number of tool calls in messages", calls, 0, MAX_TOOL_CALLS)
    return read_chat(given, model)


def _check_text_fits(given: Text, model: ServedModel, truncated: bool) -> None:
    """Refuses text that cannot possibly fit, before any time or memory goes on tokenizing it."""
    limit = model.spec.max_model_len
    if len(given.messages) > limit:
        size = f"{len(given.messages):,} turns"
    else:
        characters = len(given.prompt) + sum(message.ByteSize() for message in given.messages)
        if truncated or characters <= limit * model.tokenizer.longest_token:
            return
        size = f"{characters:,} characters"
    field = "messages" if given.messages else "prompt"
    raise overlong(field, f"has {size}; the limit is {limit:,} tokens (--max-model-len)", limit)


def _check_options(given: api.GenerateRequest, model: ServedModel) -> None:
    if given.HasField("max_tokens"):
        check_range("max_tokens", given.max_tokens, 1, UNBOUNDED)
    check_range("min_tokens", given.min_tokens, 0, UNBOUNDED)
    for field in ("logprobs", "prompt_logprobs"):
        check_range(field, getattr(given, field), 0, min(MAX_LOGPROBS, model.vocab_size))
    check_size("the number of stop strings", len(given.stop), 0, MAX_STOP_STRINGS)
    for index, stop in enumerate(given.stop):
        check_size(f"the length of stop[{index}]", len(stop), 1, MAX_STOP_LENGTH)
    for field in ("stop_token_ids", "allowed_token_ids"):
        check_one_for_each_token(field, getattr(given, field), model)
        check_token_ids(field, getattr(given, field), model)
    check_size("the length of cache_salt", len(given.cache_salt), 0, MAX_SALT_LENGTH)


def _max_tokens(given: api.GenerateRequest, prompt_length: int, model: ServedModel) -> int:
    bounds = {
        "max_tokens": given.max_tokens,
        "the room after the prompt": model.spec.max_model_len - prompt_length,
        "the server's max_new_tokens": model.max_new_tokens,
    }
    max_tokens, bound = min((most, name) for name, most in bounds.items() if most)
    limit = f"the limit is {max_tokens:,} ({bound})"
    if given.min_tokens > max_tokens:
        raise FieldError("min_tokens", f"is {given.min_tokens:,}; {limit}")
    if (resumed := len(given.resume_token_ids)) > max_tokens:
        raise RequestError(f"the length of resume_token_ids is {resumed:,}; {limit}")
    return max_tokens


def _random_seed() -> int:
    return secrets.randbits(53)  # the most that survives a trip through JSON


def _sampling(given: api.Sampling, model: ServedModel) -> api.Sampling:
    sampling = api.Sampling(seed=_random_seed())
    check_one_for_each_token("sampling.logit_bias", given.logit_bias, model)
    sampling.MergeFrom(model.default_sampling)
    sampling.MergeFrom(given)
    check_sampling(sampling)
    sampling.top_p = max(sampling.top_p, _LEAST_TOP_P)
    sampling.ClearField("logit_bias")
    return sampling


def _bias(given: api.Sampling, banned: Collection[int], model: ServedModel) -> Bias | None:
    check_token_ids("sampling.logit_bias", [*given.logit_bias], model)
    return pack_bias(given.logit_bias, banned)


async def _prompt(
    given: api.GenerateRequest, chat: Chat, model: ServedModel, keep: int | None
) -> list[int]:
    present = {
        "prompt": given.HasField("prompt"),
        "messages": bool(given.messages),
        "prompt_token_ids": bool(given.prompt_token_ids),
    }
    fields = [field for field, is_set in present.items() if is_set]
    if len(fields) > 1:
        raise RequestError(f"{' and '.join(fields)} are set; set exactly one")
    if not (given.prompt or given.messages or given.prompt_token_ids):
        raise RequestError("the prompt is empty; set prompt, messages or prompt_token_ids")

    (field,), limit = fields, model.spec.max_model_len
    token_ids: Sequence[int] = given.prompt_token_ids
    try:
        token_ids = token_ids or await _encode(given, chat, model, keep, most=limit)
    except TooManyTokensError as error:
        raise _too_many_tokens(field, f"about {error.about:,}", limit) from None
    if keep:
        token_ids = token_ids[-keep:]
    if not token_ids:
        raise FieldError(field, "is empty once tokenized")
    check_prompt_length(field, token_ids, model)
    if given.prompt_token_ids:
        hold(len(token_ids) * TOKEN_BYTES)
    check_token_ids(field, prompt := list(token_ids[:]), model)
    return prompt


def _too_many_tokens(field: str, count: str, limit: int) -> FieldError:
    complaint = f"has {count} tokens; the limit is {limit:,} (--max-model-len)"
    return overlong(field, f"{complaint}, with at least one for output", limit)
