"""A long text is tokenized in pieces, into the tokens that the library gives the whole."""

import asyncio
import random
import string

import pytest
from huggingface_hub import hf_hub_download
from tokenizers import AddedToken, Tokenizer, models, normalizers, pre_tokenizers, trainers
from tokenizers.processors import TemplateProcessing

from shardline_router.errors import RequestError
from shardline_router.text import encoder
from shardline_router.text.encoder import Encoder, Lanes, TooManyTokensError
from tests.rig.checkpoints import GPT2, PROSE, SMOLLM, byte_level_tokenizer

WORDS = [*PROSE.split(), " ", "  ", "\n", "\t", "12345", "it's", "<s>", "<|im_end|>", "e\u0301"]


def trained(normalizer=None, pre_tokenizer=None, added="<s>"):
    tokenizer = Tokenizer(models.BPE(unk_token="<unk>"))
    tokenizer.normalizer, tokenizer.pre_tokenizer = normalizer, pre_tokenizer
    trainer = trainers.BpeTrainer(vocab_size=150, special_tokens=["<unk>"], show_progress=False)
    tokenizer.train_from_iterator([PROSE], trainer)
    tokenizer.add_special_tokens([added])
    ends = [("<s>", tokenizer.token_to_id("<s>"))]
    tokenizer.post_processor = TemplateProcessing("<s> $A <s>", special_tokens=ends)
    return tokenizer


def published(name):
    return Tokenizer.from_file(hf_hub_download(name, "tokenizer.json"))


AS_LLAMA_2 = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
KINDS = {
    "SmolLM2": lambda: published(SMOLLM),
    "GPT-2": lambda: published(GPT2),
    "metaspace": lambda: trained(None, pre_tokenizers.Metaspace(prepend_scheme="first")),
    "tokens that span words": lambda: trained(AS_LLAMA_2),
    "a token that eats spaces": lambda: trained(
        normalizers.NFC(), pre_tokenizers.Metaspace(), AddedToken("<s>", lstrip=True, rstrip=True)
    ),
}


def encoder_of(backend):
    return Encoder(backend, backend.get_vocab(), Lanes())


def text_of(words, seed=0):
    chance = random.Random(seed)
    return "".join(chance.choice(WORDS) + chance.choice(["", " ", " "]) for _ in range(words))


@pytest.mark.parametrize("kind", KINDS)
def test_pieces_come_to_the_tokens_of_the_whole(kind, monkeypatch):
    monkeypatch.setattr(encoder, "PIECE", 7)
    monkeypatch.setattr(encoder, "WHOLE", 64)
    ours = encoder_of(backend := KINDS[kind]())
    for seed in range(6):
        text, special = text_of(150, seed), bool(seed % 2)
        expected = backend.encode(text, add_special_tokens=special).ids
        assert asyncio.run(ours.encode(text, special, most=2 * len(expected))) == expected


class Counting:
    """A tokenizer that notes how much text it is given."""

    def __init__(self):
        self._backend, self.lengths = byte_level_tokenizer().backend_tokenizer, []

    def __getattr__(self, name):
        return getattr(self._backend, name)

    def encode_batch_fast(self, texts, **options):
        self.lengths += map(len, texts)
        return self._backend.encode_batch_fast(texts, **options)


@pytest.mark.parametrize(
    "unit", [PROSE, "東京🙂", "abc123"], ids=["prose", "no spaces", "one word"]
)
def test_a_text_far_past_the_limit_is_given_up_early_with_a_fair_estimate(unit):
    backend, repeats = Counting(), 2_000_000 // len(unit)
    with pytest.raises(TooManyTokensError) as raised:
        asyncio.run(encoder_of(backend).encode(unit * repeats, True, most=8192))
    assert sum(backend.lengths) < 2 * encoder.PIECE
    truth = len(backend.encode(unit * 100).ids) * repeats / 100
    assert raised.value.about == pytest.approx(truth, rel=0.02)


def test_a_long_text_that_just_fits_is_never_given_up():
    backend, text = Counting(), text_of(30_000)
    expected = backend.encode(text).ids
    assert asyncio.run(encoder_of(backend).encode(text, True, most=len(expected))) == expected
    assert max(backend.lengths) < 2 * encoder.PIECE < encoder.WHOLE < len(text)


def test_a_stretch_too_long_to_tokenize_at_once_is_refused():
    with pytest.raises(RequestError, match="3,000,000 characters with no break between words"):
        asyncio.run(encoder_of(Counting()).encode("a" * 3_000_000, True))


def test_a_short_text_does_not_wait_for_long_ones():
    async def order():
        ours = encoder_of(Counting())
        long = [asyncio.create_task(ours.encode(PROSE * 20_000, True)) for _ in range(3)]
        await asyncio.sleep(0)
        await ours.encode(PROSE * 110, True)
        return [task.cancel() for task in long]

    assert asyncio.run(order()) == [True] * 3


def test_a_text_that_can_be_cut_nowhere_gets_its_special_tokens_once(monkeypatch):
    monkeypatch.setattr(encoder, "WHOLE", 64)
    backend, text = trained(AS_LLAMA_2), text_of(50)
    spanning = [f"{character}▁" for character in string.ascii_letters + string.digits]
    ours = Encoder(backend, spanning, Lanes())
    assert asyncio.run(ours.encode(text, True)) == backend.encode(text).ids
