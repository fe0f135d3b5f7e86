"""A GGUF file's tokenizer, which splits text as llama.cpp does.

Transformers' own converter differs from release to release, and loses some added tokens.
"""

import logging
from typing import Any

from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers

log = logging.getLogger(__name__)

_NORMAL, _UNKNOWN, _CONTROL, _USER_DEFINED = 1, 2, 3, 4  # types of token
_SPECIAL = {"bos_token": "bos", "eos_token": "eos", "unk_token": "unknown", "pad_token": "padding"}

# The rest is by `tokenizer.ggml.pre`. Their patterns differ only in words, numbers and signs.
_LEAD, _SUFFIX = r"[^\r\n\p{L}\p{N}]?", r"(?i:'s|'t|'re|'ve|'m|'ll|'d)"
_UPPER, _LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_WORDS = rf"{_SUFFIX}|{_LEAD}\p{{L}}+"
_CASED_WORDS = f"{_LEAD}(?:{_UPPER}*{_LOWER}+|{_UPPER}+{_LOWER}*)"
_SIGNS, _SPACES = r" ?[^\s\p{L}\p{N}]+", r"\s*[\r\n]+|\s+(?!\S)|\s+"
_LIKE_LLAMA_3 = "llama3", "llama-v3", "llama-bpe", "falcon3", "pixtral"
_LIKE_QWEN = "qwen2", "deepseek-r1-qwen"
_PATTERNS = {
    **dict.fromkeys((*_LIKE_LLAMA_3, "smaug-bpe"), rf"{_WORDS}|\p{{N}}{{1,3}}|{_SIGNS}[\r\n]*"),
    **dict.fromkeys(_LIKE_QWEN, rf"{_WORDS}|\p{{N}}|{_SIGNS}[\r\n]*"),
    "tekken": rf"{_CASED_WORDS}|\p{{N}}|{_SIGNS}[\r\n/]*",
    "gpt-4o": rf"{_CASED_WORDS}{_SUFFIX}?|\p{{N}}{{1,3}}|{_SIGNS}[\r\n/]*",
}
_SPLIT_DIGITS = {"smollm", "starcoder", "refact", "command-r", "codeshell", "exaone", "minerva-7b"}
_WHOLE_WORDS_FIRST = {*_LIKE_LLAMA_3, "tekken"}  # These also start with a BOS, unless told not to.


def tokenizer_of(metadata: dict[str, Any]) -> Any:
    import transformers

    prefix = "tokenizer.chat_template."
    templates = {k.removeprefix(prefix): v for k, v in metadata.items() if k.startswith(prefix)}
    template = metadata.get("tokenizer.chat_template")
    given = {key.removeprefix("tokenizer.ggml."): value for key, value in metadata.items()}
    if not (tokens := given.get("tokens")):
        raise ValueError("the file has no vocabulary")
    if (model := given.get("model")) not in ("gpt2", "llama"):
        raise ValueError(f"its kind, {model!r:.80}, is not supported; gpt2 and llama are")
    kinds = given.get("token_type") or [_NORMAL] * len(tokens)
    backend = _byte_level(given) if model == "gpt2" else _sentencepiece(given, kinds)
    backend.add_tokens(
        [
            AddedToken(token, special=kind != _USER_DEFINED, normalized=False)
            for token, kind in zip(tokens, kinds, strict=True)
            if kind in (_UNKNOWN, _CONTROL, _USER_DEFINED)
        ]
    )
    ids = {ours: given.get(f"{theirs}_token_id", -1) for ours, theirs in _SPECIAL.items()}
    starts = model == "llama" or given.get("pre") in _WHOLE_WORDS_FIRST
    return transformers.TokenizersBackend(
        tokenizer_object=backend,
        chat_template=templates | {"default": template} if templates and template else template,
        add_bos_token=given.get("add_bos_token", starts),
        add_eos_token=given.get("add_eos_token", False),
        **{
            name: tokens[index]
            for name, index in ids.items()
            # Configs often name token 0 for want of one, and "!" must stay text.
            if index in range(len(tokens)) and (kinds[index] != _NORMAL or len(tokens[index]) > 2)
        },
    )


def _byte_level(given: dict[str, Any]) -> Tokenizer:
    name = given.get("pre", "default")
    merges = [tuple(merge.split(" ")) for merge in given.get("merges", [])]
    backend = Tokenizer(models.BPE(_ids(given), merges, ignore_merges=name in _WHOLE_WORDS_FIRST))
    steps: list[pre_tokenizers.PreTokenizer] = []
    if pattern := _PATTERNS.get(name):
        steps.append(pre_tokenizers.Split(Regex(f"{pattern}|{_SPACES}"), "isolated"))
    elif name in _SPLIT_DIGITS:
        steps.append(pre_tokenizers.Digits(individual_digits=True))
    elif name not in ("default", "gpt-2"):
        log.warning(
            "the pre-tokenizer %r is unknown, so text is split as GPT-2's is; --tokenizer can name "
            "the original model",
            name,
        )
    steps.append(pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=not pattern))
    backend.pre_tokenizer, backend.decoder = pre_tokenizers.Sequence(steps), decoders.ByteLevel()
    if name in _LIKE_QWEN:
        backend.normalizer = normalizers.NFC()
    return backend


def _sentencepiece(given: dict[str, Any], kinds: list[int]) -> Tokenizer:
    from transformers.tokenization_utils_base import generate_merges

    ids, pieces = _ids(given), list(zip(given["tokens"], given["scores"], kinds, strict=True))
    merges = generate_merges(ids, {token: score for token, score, k in pieces if k == _NORMAL})
    unknown = next((token for token, _, kind in pieces if kind == _UNKNOWN), None)
    backend = Tokenizer(models.BPE(ids, merges, unk_token=unknown, byte_fallback=True))
    marking: list[normalizers.Normalizer] = [normalizers.Replace(" ", "▁")]
    unmarking = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()]
    if given.get("add_space_prefix", True):
        marking.insert(0, normalizers.Prepend("▁"))
        unmarking.append(decoders.Strip(" ", left=1))
    backend.normalizer, backend.decoder = (
        normalizers.Sequence(marking),
        decoders.Sequence(unmarking),
    )
    return backend


def _ids(given: dict[str, Any]) -> dict[str, int]:
    return {token: index for index, token in enumerate(given["tokens"])}
