"""Stop strings that have special tokens, and the space that begins an answer."""

from itertools import product

import pytest
import transformers
from hypothesis import given
from hypothesis import strategies as st
from tokenizers import Tokenizer as Backend
from tokenizers import decoders, models

from shardline_router.text.detokenizer import Detokenizer, spaces_stripped
from shardline_router.text.tokenizer import Tokenizer

SPECIAL = "<x>", "<y>"
NAMES = [*SPECIAL, "a", "b", "ab", "<", "x", ">"]
TOKENS = st.lists(st.sampled_from(NAMES), max_size=8)
STOPS = st.lists(st.sampled_from(NAMES), min_size=1, max_size=3).map("".join)


def detokenizer(*stops, min_tokens=0, include=False, strip_spaces=0):
    """Its tokens are their own names."""
    return Detokenizer(
        lambda name: shown([name]).encode(),
        stops,
        min_tokens,
        include,
        hidden_bytes=str.encode,
        strip_spaces=strip_spaces,
    )


def shown(tokens):
    return "".join(token for token in tokens if token not in SPECIAL)


def stream(reader, tokens):
    text = ""
    for count, token in enumerate(tokens, 1):
        if not reader.matched_stop:
            text += reader.feed(token, last=count == len(tokens))
    return text, reader.matched_stop


@pytest.mark.parametrize(
    ("tokens", "stops", "expected"),
    [
        ("a <x> b", ["<x>"], ("a", "<x>")),
        ("a < x > b", ["<x>"], ("a", "<x>")),
        ("b ab <x> ab", ["b<x>a"], ("ba", "b<x>a")),
        ("a <y> <x> <y> b", ["<x><y>"], ("a", "<x><y>")),
        ("b a <x> b", ["ab", "<x>a"], ("b", "ab")),
        ("a <x> a", ["a<x>b"], ("aa", "")),
        ("a <x> b", ["x", "a<", ">b", "<y>"], ("ab", "")),
        ("a <x> b", ["x", "<x>a"], ("ab", "")),
    ],
)
def test_a_hidden_token_matches_by_its_whole_name(tokens, stops, expected):
    assert stream(detokenizer(*stops), tokens.split()) == expected
    assert stream(detokenizer(*stops, include=True), tokens.split())[0] == "".join(expected)


def test_a_hidden_token_within_min_tokens_passes():
    tokens = ["a", "<x>", "b", "<x>", "a"]
    assert stream(detokenizer("<x>", min_tokens=2), tokens) == ("ab", "<x>")


@given(TOKENS, st.lists(st.sampled_from(["a", "b", *SPECIAL]), min_size=1, max_size=3))
def test_text_ends_where_a_search_of_the_whole_output_finds_the_stop(tokens, parts):
    tokens = [token for token in tokens if token in parts or token in "ab"]
    expected, stop = (shown(tokens), ""), "".join(parts)
    seen = [unit for token in tokens for unit in ([token] if token in SPECIAL else token)]
    for start in reversed(range(len(seen))):
        if seen[start : start + len(parts)] == parts:
            expected = shown(seen[:start]), stop
    assert stream(detokenizer(stop), tokens) == expected


@given(TOKENS, TOKENS, st.lists(STOPS, max_size=3), st.integers(0, 3))
def test_a_resumed_stream_goes_on_as_the_first_would_have(head, tail, stops, min_tokens):
    head, tail = ([token.replace("ab", " ab") for token in part] for part in (head, tail))
    fed, skipped = (detokenizer(*stops, min_tokens=min_tokens, strip_spaces=1) for _ in range(2))
    for token in head:
        fed.feed(token)
    skipped.skip(head)
    assert bool(skipped.matched_stop) == bool(fed.matched_stop)
    if not fed.matched_stop:
        assert stream(skipped, tail) == stream(fed, tail)


PIECES = ["<s>", "a", "▁", "▁a", "▁▁", "▁▁a", "Ġa", "\n"]
UNMARKING = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()]
DECODERS = {
    "llama": decoders.Sequence([*UNMARKING, decoders.Strip(" ", left=1)]),
    "gemma": decoders.Sequence(UNMARKING),
    "metaspace": decoders.Metaspace(prepend_scheme="first"),
    "metaspace without a prefix": decoders.Metaspace(prepend_scheme="never"),
    "byte level": decoders.ByteLevel(),
    "none": None,
}


@pytest.fixture(scope="module", params=DECODERS)
def reference(request):
    backend = Backend(models.BPE({piece: n for n, piece in enumerate(PIECES)}, []))
    if decoder := DECODERS[request.param]:
        backend.decoder = decoder
    return transformers.TokenizersBackend(tokenizer_object=backend, bos_token="<s>")


@pytest.mark.parametrize("skip", [True, False])
def test_an_answer_begins_as_transformers_decodes_it(reference, skip):
    tokenizer, spaces = Tokenizer(reference), spaces_stripped(reference)
    spelling = tokenizer.token_bytes if skip else tokenizer.token_bytes_verbatim
    for tokens in product(range(len(PIECES)), repeat=3):
        text, _ = stream(Detokenizer(spelling, (), 0, strip_spaces=spaces), tokens)
        assert text == reference.decode(tokens, skip_special_tokens=skip), tokens
