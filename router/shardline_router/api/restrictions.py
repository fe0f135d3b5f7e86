"""Checks `allowed_token_ids` and `bad_words`, and that they leave a request something to say."""

import asyncio

from shardline_protos import inference_pb2 as api
from shardline_router.errors import FieldError, RequestError
from shardline_router.limits import MAX_BAD_WORDS, MAX_BAD_WORDS_LENGTH, check_size
from shardline_router.model import ServedModel
from shardline_router.request import Grammar
from shardline_router.text.restriction import DeadEndError, Restriction


async def restrict(
    given: api.GenerateRequest,
    stop_token_ids: frozenset[int],
    grammar: Grammar | None,
    model: ServedModel,
) -> Restriction | None:
    """The ids in the request are known to be in the vocabulary."""
    if not (given.allowed_token_ids or given.bad_words):
        return None
    restriction = Restriction(
        model.vocab_size,
        given.allowed_token_ids,
        await _bad_words(given, model),
        [token_id for token_id in stop_token_ids if 0 <= token_id < model.vocab_size],
        given.min_tokens,
    )
    if resumed := given.resume_token_ids[:]:
        await asyncio.to_thread(_check_resumed, restriction, resumed, stop_token_ids)
    else:
        try:
            restriction.mask((), 0, grammar.mask() if grammar else None)
        except DeadEndError as error:
            raise RequestError(str(error)) from None
    return restriction


async def _bad_words(given: api.GenerateRequest, model: ServedModel) -> list[list[int]]:
    """Each as it begins a text, and as it follows a space."""
    words = given.bad_words
    check_size("the number of bad_words", len(words), 0, MAX_BAD_WORDS)
    check_size("the total length of bad_words", sum(map(len, words)), 0, MAX_BAD_WORDS_LENGTH)
    for index, word in enumerate(words):
        if not word:
            raise FieldError(f"bad_words[{index}]", "is empty")
    spellings = {space + word.lstrip(" ") for word in words for space in ("", " ")}
    # One at a time, so that other requests' prompts get their turns.
    encoded = [await model.tokenizer.encode(spelling, False) for spelling in spellings]
    # A tokenizer may have tokens that its model cannot write.
    return [each for each in encoded if each and max(each) < model.vocab_size]


def _check_resumed(restriction: Restriction, resumed: list[int], stops: frozenset[int]) -> None:
    for index, token_id in enumerate(resumed):
        if token_id not in stops and not restriction.allows(resumed, 0, index):
            raise FieldError(
                f"resume_token_ids[{index}]",
                f"is {token_id}, which allowed_token_ids or bad_words rules out",
            )
