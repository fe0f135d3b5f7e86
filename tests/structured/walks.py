"""A model that writes at random under a grammar, over a vocabulary of bytes."""

import asyncio
import functools
import json
import random

import numpy as np
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from shardline_router.text.grammars import Grammars
from shardline_router.text.parsing.lark import json_grammar

END = 256
_alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
BYTES = Tokenizer(models.BPE({letter: n for n, letter in enumerate(_alphabet)}, []))
BYTES.pre_tokenizer = pre_tokenizers.ByteLevel(False, use_regex=False)
BYTES.decoder = decoders.ByteLevel()
BYTES.add_special_tokens(["<end>"])


def new_grammars():
    return Grammars(BYTES.to_str(), END + 1, frozenset([END]))


shared_grammars = functools.cache(new_grammars)


def compiled(grammar, grammars=None):
    text = json_grammar(grammar) if isinstance(grammar, dict) else grammar
    return asyncio.run((grammars or shared_grammars()).compile("it", text, ()))


def allowed(matcher):
    bits = np.unpackbits(np.frombuffer(matcher.mask(), np.uint8), bitorder="little")
    assert not matcher.error
    return np.flatnonzero(bits).tolist()


def allows(matcher, value):
    return matcher.copy().resume([*BYTES.encode(json.dumps(value, ensure_ascii=False)).ids, END])


def walks(matcher, count, tokenizer=BYTES, end=END):
    """Texts that the grammar let end. The longer one gets, the keener it is to close."""
    dice, texts = random.Random(0), []
    closers = {tokenizer.token_to_id(letter) for letter in '"]},@.mz'} | {end}
    for _ in range(count):
        walker, tokens = matcher.copy(), []
        while tokens[-1:] != [end] and len(tokens) < 400:
            options = allowed(walker)
            if dice.random() < 0.15 + len(tokens) / 100:
                options = sorted(closers.intersection(options)) or options
            tokens.append(dice.choice(options))
            assert walker.resume(tokens[-1:])
        if tokens[-1] == end:
            texts.append(tokenizer.decode(tokens[:-1], skip_special_tokens=False))
    assert texts
    return texts
