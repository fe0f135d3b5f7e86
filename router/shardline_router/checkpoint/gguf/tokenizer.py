"""A GGUF file's tokenizer, built by transformers and then put right where that falls short."""

import json
import logging
from typing import Any

from tokenizers import Tokenizer, pre_tokenizers

log = logging.getLogger(__name__)

_ADDED = 3, 4  # the types of control tokens and user-defined ones
# By `tokenizer.ggml.pre`.
_SPLIT_DIGITS = {"smollm", "starcoder", "refact", "command-r", "codeshell", "exaone", "minerva-7b"}
_WHOLE_WORDS_FIRST = {"llama3", "llama-v3", "llama-bpe", "falcon3", "tekken"}
_SPECIAL = {"bos_token": "bos", "eos_token": "eos", "unk_token": "unknown", "pad_token": "padding"}


def tokenizer_of(metadata: dict[str, Any]) -> Any:
    import transformers

    given = {key.removeprefix("tokenizer."): value for key, value in metadata.items()}
    if not (tokens := given.get("ggml.tokens")):
        raise ValueError("the file has no vocabulary")
    prefix = "chat_template."
    templates = {key.removeprefix(prefix): v for key, v in given.items() if key.startswith(prefix)}
    template = given.get("chat_template")
    return transformers.TokenizersBackend(
        tokenizer_object=_backend(metadata["general.architecture"], given),
        chat_template=templates | {"default": template} if templates and template else template,
        add_bos_token=given.get("ggml.add_bos_token", given.get("ggml.model") == "llama"),
        add_eos_token=given.get("ggml.add_eos_token", False),
        **{
            ours: tokens[given[key]]
            for ours, theirs in _SPECIAL.items()
            if given.get(key := f"ggml.{theirs}_token_id") in range(len(tokens))
        },
    )


def _backend(architecture: str, given: dict[str, Any]) -> Tokenizer:
    from transformers.integrations.gguf import gguf_tokenizer_mapping as theirs

    names = theirs.GGUF_TOKENIZER_MAPPING["tokenizer"]
    parts = {name: given[key] for key, name in names.items() if key in given}
    tokens, split = parts["tokens"], parts.get("pre_tokenizer_type", "default")
    byte_level = parts.get("tokenizer_type") == "gpt2"
    # It respells added tokens that have a space or are not ASCII, such as DeepSeek's, so that no
    # text matches them. Those go through under other names.
    hidden = {
        f"<|hidden|{index}|>": token
        for index, (token, kind) in enumerate(
            zip(tokens, parts.get("token_type", []), strict=False)
        )
        if byte_level and kind in _ADDED and not all("!" <= letter <= "~" for letter in token)
    }
    aliases = {token: alias for alias, token in hidden.items()}
    parts["tokens"] = [aliases.get(token, token) for token in tokens]
    built = json.loads(theirs.convert_gguf_tokenizer(architecture, parts)[0].to_str())

    model = built["model"]
    model["vocab"] = {hidden.get(token, token): index for token, index in model["vocab"].items()}
    model["ignore_merges"] = split in _WHOLE_WORDS_FIRST
    # Its classes add their own default tokens, which the model may not have.
    built["added_tokens"] = [
        token | {"content": hidden.get(token["content"], token["content"])}
        for token in built["added_tokens"]
        if token["id"] < len(tokens)
    ]
    backend = Tokenizer.from_str(json.dumps(built))
    if not byte_level:
        if parts.get("add_prefix_space") is False and not architecture.startswith("gemma"):
            backend.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="never", split=False)
    elif split in _SPLIT_DIGITS:
        digits = pre_tokenizers.Digits(individual_digits=True)
        backend.pre_tokenizer = pre_tokenizers.Sequence([digits, backend.pre_tokenizer])
    elif split not in ("default", "gpt-2", *theirs.GGUF_PRE_TOKENIZER_SPLITS):
        log.warning(
            "the pre-tokenizer %r is unknown, so text is split as GPT-2's is; --tokenizer can name "
            "the original model",
            split,
        )
    return backend
