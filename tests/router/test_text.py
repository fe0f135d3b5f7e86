import asyncio

import pytest
import transformers
from hypothesis import given
from hypothesis import strategies as st

from shardline_router.text.detokenizer import Detokenizer
from shardline_router.text.stops import StopMatcher
from shardline_router.text.tokenizer import Tokenizer
from tests.rig.checkpoints import GPT2, SMOLLM
from tests.rig.oracle import reference_tokenizer


@pytest.fixture(scope="module", params=[SMOLLM, GPT2])
def tokenizers(request):
    reference = reference_tokenizer(request.param)
    return Tokenizer(reference), reference


def deltas(tokenizer, token_ids):
    detokenizer = Detokenizer(tokenizer.token_bytes, stops=(), min_tokens=0)
    return [detokenizer.feed(t, last=i == len(token_ids)) for i, t in enumerate(token_ids, 1)]


@given(token_ids=st.lists(st.integers(0, 300) | st.integers(0, 51_000), max_size=30))
def test_joined_deltas_equal_a_one_shot_decode(tokenizers, token_ids):
    ours, reference = tokenizers
    assert "".join(deltas(ours, token_ids)) == reference.decode(token_ids, skip_special_tokens=True)


@given(text=st.text(max_size=30))
def test_any_text_streams_back_in_whole_characters(tokenizers, text):
    ours, reference = tokenizers
    token_ids = asyncio.run(ours.encode(text))
    assert token_ids == reference.encode(text)
    assert "".join(deltas(ours, token_ids)) == reference.decode(token_ids, skip_special_tokens=True)


def test_sentencepiece_keeps_its_spaces_and_joins_its_bytes():
    names = [
        "<unk>",
        "<s>",
        "</s>",
        *(f"<0x{b:02X}>" for b in range(256)),
        "▁",
        "a",
        "▁a",
        "\ufffd",
    ]
    reference = transformers.LlamaTokenizer(
        vocab={name: index for index, name in enumerate(names)}, merges=[("▁", "a")]
    )
    output = reference.encode("a 🙂 a\ufffd</s>", add_special_tokens=False)
    assert deltas(Tokenizer(reference), output) == [" a", " ", "", "", "", "🙂", " a", "\ufffd", ""]


def first_stop(text, stops):
    for end in range(len(text) + 1):
        if ending := [stop for stop in stops if text[:end].endswith(stop)]:
            return text[: end - max(map(len, ending))]
    return None


@given(
    st.lists(st.text("abc", max_size=4)),
    st.lists(st.text("abc", min_size=1, max_size=5), max_size=3),
)
def test_text_ends_before_the_first_stop_however_it_is_cut(pieces, stops):
    matcher, sent, seen = StopMatcher(tuple(stops)), "", ""
    for piece in pieces:
        sent, seen = sent + matcher.feed(piece), seen + piece
        if matcher.matched:
            break
        held = seen.removeprefix(sent)
        assert not held or any(stop.startswith(held) for stop in stops), "held back needlessly"
    expected = first_stop("".join(pieces), stops)
    assert bool(matcher.matched) == (expected is not None)
    assert sent + matcher.flush() == ("".join(pieces) if expected is None else expected)


@given(st.text("aü", max_size=12), st.integers(0, 20), st.integers(0, 5))
def test_skipping_resumed_tokens_leaves_the_state_that_feeding_them_does(text, cut, min_tokens):
    fed, skipped = (Detokenizer(lambda byte: bytes([byte]), ("aüa",), min_tokens) for _ in range(2))
    head, tail = list(text.encode())[:cut], list(text.encode())[cut:]
    for byte in head:
        if not fed.matched_stop:
            fed.feed(byte)
    skipped.skip(head)
    assert bool(skipped.matched_stop) == bool(fed.matched_stop)
    if not fed.matched_stop:
        assert [*map(skipped.feed, tail)] == [*map(fed.feed, tail)]


def test_a_stop_string_within_min_tokens_passes():
    detokenizer = Detokenizer(lambda token_id: bytes([token_id]), stops=("..",), min_tokens=3)
    assert "".join(detokenizer.feed(byte) for byte in b"a..b..") == "a..b"
    assert detokenizer.matched_stop


def test_a_long_prompt_holds_up_neither_the_loop_nor_a_short_prompt(tokenizers):
    ours, _ = tokenizers

    async def race():
        long = asyncio.ensure_future(ours.encode("many different words " * 50_000))
        for _ in range(10):
            await ours.encode("short")
        assert not long.done()
        await long

    asyncio.run(race())
