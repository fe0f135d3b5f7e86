"""Bad words, allowed tokens, truncation and salts, against transformers."""

import asyncio
import re

import pytest
import torch
from transformers import NoBadWordsLogitsProcessor

from shardline import RequestError
from shardline.outputs import join
from shardline_protos.inference_pb2 import FINISH_REASON_STOP, GenerateRequest
from shardline_router import errors
from shardline_router.api.validation import build_request
from tests.rig.checkpoints import END, PROSE, VOCABULARY
from tests.rig.local import served_model
from tests.rig.oracle import random_prompt, reference_logits, reference_tokenizer

PROMPT = random_prompt(20)
GREEDY = {"temperature": 0, "max_tokens": 40, "ignore_eos": True}


def best_without(llama, output, words, allowed):
    """At each place in the output, transformers' best token of those that are left."""
    encode = reference_tokenizer(llama).encode
    ban = NoBadWordsLogitsProcessor([encode(space + w) for w in words for space in ("", " ")])
    logits = reference_logits(llama, PROMPT + output[:-1], keep=len(output)).clone()
    logits[:, sorted({*range(VOCABULARY)} - {*allowed})] = -torch.inf
    # As in vLLM, a word cannot begin in the prompt.
    histories = [torch.tensor([[END] * 9 + output[:n]]) for n in range(len(output))]
    return [int(ban(h, row[None]).argmax()) for h, row in zip(histories, logits, strict=True)]


def test_a_top_p_of_zero_takes_the_likeliest_token(server, llama):
    output = join(server.client.generate(PROMPT, **GREEDY | {"temperature": 50, "top_p": 0}))
    tokens = list(output.token_ids)
    logits = reference_logits(llama, PROMPT + tokens[:-1], keep=40)
    assert tokens == logits.argmax(-1).tolist()


def test_bad_words_and_allowed_tokens_agree_with_transformers_and_resume(server, llama):
    tokenizer = reference_tokenizer(llama)
    allowed = [tokenizer.encode(text)[0] for text in ("x", "z", "j", " ", " the", " a")]
    options = GREEDY | {"allowed_token_ids": allowed}
    plain = join(server.client.generate(PROMPT, **options))
    first, second = re.findall("[xzj]{2,3}", plain.text)[:2]
    words = [first[:2], second, "the"]
    output = list(join(server.client.generate(PROMPT, bad_words=words, **options)).token_ids)
    assert output == best_without(llama, output, words, allowed) != plain.token_ids

    for count in range(1, 40, 3):
        request = GenerateRequest(
            prompt_token_ids=PROMPT,
            sampling={"temperature": 0},
            ignore_eos=True,
            max_tokens=count + 1,
            allowed_token_ids=allowed,
            bad_words=words,
            resume_token_ids=output[:count],
        )
        assert join(server.client.stream(request)).token_ids == [output[count]]


def test_they_narrow_a_grammar_which_can_still_end(server, llama):
    allowed = reference_tokenizer(llama).encode("123")
    options = {"allowed_token_ids": allowed, "bad_words": ["3", "11"], "temperature": 100}
    for seed in range(4):
        whole = join(server.client.generate("a", regex="[0-9]{12}", seed=seed, **options))
        assert re.fullmatch("(?!.*11)[12]{12}", whole.text)
        assert whole.finish_reason == FINISH_REASON_STOP


def test_an_allowed_end_waits_for_min_tokens(server):
    options = {"allowed_token_ids": [END, 9], "logit_bias": {END: 100}, "min_tokens": 3}
    assert join(server.client.generate("a", **options)).token_ids == [9, 9, 9, END]


def test_a_dead_end_is_named_after_the_tokens_before_it(server):
    texts = []
    with pytest.raises(RequestError, match="bad_words and the grammar leave no token after 2 "):
        texts.extend(r.text for r in server.client.generate("a", regex="1234", bad_words=["23"]))
    assert "".join(texts) == "12"


def test_only_requests_with_one_salt_share_pages(server):
    prompt = random_prompt(33, "salt")
    wholes = [
        join(server.client.generate(prompt, max_tokens=1, cache_salt=salt))
        for salt in ("a", "b", "", "a")
    ]
    assert [whole.usage.cached_tokens for whole in wholes] == [0, 0, 0, 32]


def prompt_of(model, **fields):
    return asyncio.run(build_request(GenerateRequest(**fields), model)).prompt


@pytest.mark.parametrize("repeats", [1, 30, 2000])
def test_truncation_keeps_the_last_tokens(llama, repeats):
    model, tokenizer, text = served_model(llama), reference_tokenizer(llama), PROSE * repeats
    messages = [{"role": "user", "content": text}]
    chat = tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_dict=False)
    token_ids = tokenizer.encode(text)
    for count, kept in [(7, 7), (2047, 2047), (-1, 2000)]:
        options = {"truncate_prompt_tokens": count, "max_tokens": 48}
        assert prompt_of(model, prompt=text, **options) == token_ids[-kept:]
        assert prompt_of(model, prompt_token_ids=token_ids, **options) == token_ids[-kept:]
        assert prompt_of(model, messages=messages, **options) == chat[-kept:]


def test_truncation_tokenizes_only_as_much_of_a_text_as_it_needs(llama, monkeypatch):
    model, sizes = served_model(llama), []
    encode = model.tokenizer.encode
    monkeypatch.setattr(
        model.tokenizer,
        "encode",
        lambda text, *more: sizes.append(len(text)) or encode(text, *more),
    )
    assert len(prompt_of(model, prompt=PROSE * 50_000, truncate_prompt_tokens=100)) == 100
    assert sum(sizes) < 100_000

    monkeypatch.setattr("shardline_router.api.truncation.SHORT", 1)
    monkeypatch.setattr("shardline_router.api.truncation._USUAL_CHARACTERS", 1)
    expected = reference_tokenizer(llama).encode(text := " the" * 9000)[-500:]
    assert prompt_of(model, prompt=text, truncate_prompt_tokens=500) == expected


@pytest.mark.parametrize(
    "fields",
    [
        {"prompt_token_ids": [5] * 2048},
        {"prompt": "a" * 1_000_000},
        {"messages": [{"role": "user"}] * 3000},
    ],
)
def test_an_overlong_prompt_has_the_code_and_words_that_agents_look_for(llama, fields):
    with pytest.raises(errors.RequestError, match="model's maximum context length is 2048 ") as no:
        prompt_of(served_model(llama), **fields)
    assert no.value.reason == "context_length_exceeded"
