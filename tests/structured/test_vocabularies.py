"""A tokenizer may have more tokens than its model, or fewer."""

import re
import shutil
from typing import Literal

import pytest
from pydantic import TypeAdapter
from tokenizers import Tokenizer, decoders, models

from shardline.outputs import join
from shardline_router.errors import FieldError
from shardline_router.text.grammars import Grammars
from shardline_router.text.parsing.lark import regex_grammar
from tests.rig.checkpoints import VOCABULARY, byte_level_tokenizer
from tests.rig.processes import Server
from tests.structured.walks import allowed, compiled, walks

PATTERN = r"zebra <pad> the router (shard|[a-z ]{9})\.[^<]{3}"


def unigram():
    pieces = [f"<0x{byte:02X}>" for byte in range(256)] + [*"▁abcdefghijklmnopqrstuvwxyz"]
    pieces = ["<|end|>", *pieces, "the", "router", "shard"]
    tokenizer = Tokenizer(models.Unigram([(piece, -1) for piece in pieces], 0, byte_fallback=True))
    tokenizer.decoder = decoders.Sequence([decoders.Replace("▁", " "), decoders.ByteFallback()])
    tokenizer.add_special_tokens(["<|end|>"])
    return tokenizer


@pytest.mark.parametrize(
    ("kind", "vocab_size"),
    [*(("bpe", VOCABULARY + n) for n in (-60, -11, 0, 1, 2, 3, 100)), ("unigram", 285)],
)
def test_a_grammar_allows_only_tokens_that_both_have(kind, vocab_size):
    tokenizer = unigram() if kind == "unigram" else byte_level_tokenizer().backend_tokenizer
    tokenizer.add_tokens(["zebra"])
    tokenizer.add_special_tokens(["<pad>"])
    pad, size = tokenizer.token_to_id("<pad>"), tokenizer.get_vocab_size()
    grammars = Grammars(tokenizer.to_str(), vocab_size, frozenset([0, max(size, vocab_size)]))
    assert grammars.is_special(pad) == (pad < vocab_size)

    anything = compiled(regex_grammar("(?s:.*)"), grammars)
    assert max(allowed(anything)) < min(vocab_size, size)
    pattern = PATTERN if pad >= vocab_size else PATTERN.replace("<pad>", "")
    for text in walks(compiled(regex_grammar(pattern), grammars), 5, tokenizer, end=0):
        assert re.fullmatch(pattern, text)


def test_a_model_that_cannot_write_its_end_token_says_so():
    tokenizer = byte_level_tokenizer().backend_tokenizer
    tokenizer.add_special_tokens(["<stop>"])
    grammars = Grammars(tokenizer.to_str(), VOCABULARY, frozenset([VOCABULARY]))
    with pytest.raises(FieldError, match="the model has no end token"):
        compiled(regex_grammar("a"), grammars)


@pytest.mark.full
def test_a_server_constrains_a_model_whose_tokenizer_is_larger(llama, tmp_path):
    folder, tokenizer = shutil.copytree(llama, tmp_path / "model"), byte_level_tokenizer()
    tokenizer.add_tokens(["zebra"])
    tokenizer.save_pretrained(folder)
    kind = TypeAdapter(dict[Literal["zebra", "yak"], bool])
    with Server(folder) as server:
        assert join(server.client.generate("a", regex="zebra!")).text == "zebra!"
        schema = kind.json_schema() | {"required": ["zebra"]}
        text = join(server.client.generate("a", json_schema=schema, max_tokens=99)).text
        assert "zebra" in kind.validate_json(text)
    assert "Traceback" not in server.output
