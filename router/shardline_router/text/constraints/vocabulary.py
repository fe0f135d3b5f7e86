"""A model's tokenizer, as grammars need it. Each is in the format of tokenizer.json."""

import json
from typing import Any

from tokenizers import Tokenizer, decoders, models
from tokenizers.pre_tokenizers import ByteLevel


def writable(tokenizer_json: str, vocab_size: int) -> dict[str, Any]:
    """What a grammar forces is tokenized. It must stay as it is, in tokens the model has."""
    tokenizer: dict[str, Any] = json.loads(tokenizer_json)
    if normalizer := tokenizer["normalizer"]:
        steps = normalizer.get("normalizers", [normalizer])
        kept = [step for step in steps if step.get("pattern") == {"String": " "}]
        tokenizer["normalizer"] = {"type": "Sequence", "normalizers": kept}
    added = [token for token in tokenizer["added_tokens"] if token["id"] < vocab_size]
    return tokenizer | {"added_tokens": added, "model": _cut(tokenizer["model"], vocab_size)}


def _cut(model: dict[str, Any], vocab_size: int) -> dict[str, Any]:
    if isinstance(vocab := model["vocab"], list):  # Unigram
        return model | {"vocab": vocab[:vocab_size]}
    if not (gone := {token for token, token_id in vocab.items() if token_id >= vocab_size}):
        return model
    merges = [pair for pair in model.get("merges", ()) if gone.isdisjoint([*pair, "".join(pair)])]
    return model | {"vocab": {t: n for t, n in vocab.items() if t not in gone}, "merges": merges}


def skeleton(special_tokens: list[str], vocab_size: int) -> tuple[str, int, int]:
    """For an LLTokenizer of only bytes and these names: small, yet it takes the same grammars."""
    alphabet = {letter: index for index, letter in enumerate(ByteLevel.alphabet())}
    tokenizer = Tokenizer(models.BPE(alphabet, []))
    tokenizer.pre_tokenizer, tokenizer.decoder = ByteLevel(False), decoders.ByteLevel()
    tokenizer.add_special_tokens(["<end>", *special_tokens])
    return tokenizer.to_str(), max(vocab_size, tokenizer.get_vocab_size()), len(alphabet)
