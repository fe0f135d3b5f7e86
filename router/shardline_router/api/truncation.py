"""`truncate_prompt_tokens`: a prompt's last tokens, without tokenizing all that comes before."""

from shardline_protos import inference_pb2 as api
from shardline_router.errors import FieldError
from shardline_router.text.tokenizer import Tokenizer

SHORT = 1 << 16  # characters, up to which a text is tokenized whole
_MARGIN = 64  # tokens after a cut, which the whole text may have divided otherwise
_USUAL_CHARACTERS = 6  # in a token, with some to spare


def tokens_to_keep(given: api.GenerateRequest | api.TokenizeRequest, limit: int) -> int | None:
    if not given.HasField("truncate_prompt_tokens"):
        return None
    if (count := given.truncate_prompt_tokens) == -1:
        if given.max_tokens >= limit:
            raise FieldError(
                "truncate_prompt_tokens",
                f"is -1, but no prompt fits beside {given.max_tokens:,} tokens of output; "
                f"the limit for both is {limit:,} (--max-model-len)",
            )
        return limit - max(given.max_tokens, 1)
    if not 1 <= count <= limit:
        raise FieldError(
            "truncate_prompt_tokens",
            f"is {count}; it must be -1, or from 1 to {limit} (--max-model-len)",
        )
    return min(count, limit - 1)


async def encode_end(text: str, keep: int, special: bool, tokenizer: Tokenizer) -> list[int]:
    """The tokens of an end of the text that is long enough to hold its last `keep`."""
    wanted = keep + _MARGIN
    size, most = max(wanted * _USUAL_CHARACTERS, SHORT), wanted * tokenizer.longest_token
    while True:
        token_ids = await tokenizer.encode(text[-size:], special)
        if len(token_ids) >= wanted or size >= min(len(text), most):
            return token_ids
        size = min(2 * size, most)
