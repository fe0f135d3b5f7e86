"""vLLM's fields that shape a completion's prompt and text."""

import openai
import pytest

from tests.openai_api.clients import complete
from tests.rig.checkpoints import END
from tests.rig.oracle import random_prompt, reference_tokenizer


def test_a_stop_string_can_be_kept(client):
    fields = {"guided_regex": "ab;;cd", "stop": ";;", "ignore_eos": False}
    assert complete(client, "a", **fields).choices[0].text == "ab"
    assert (
        complete(client, "a", include_stop_str_in_output=True, **fields).choices[0].text == "ab;;"
    )


def test_special_tokens_can_be_shown_but_not_the_one_that_ends_the_text(client, llama):
    fields = {"allowed_token_ids": [END], "max_tokens": 2}
    name = reference_tokenizer(llama).decode([END])

    def text(**more):
        return complete(client, "a", **fields, **more).choices[0].text

    assert text() == ""
    assert text(skip_special_tokens=False) == name * 2
    assert text(skip_special_tokens=False, ignore_eos=False) == ""
    assert (
        text(skip_special_tokens=False, ignore_eos=False, include_stop_str_in_output=True) == name
    )


def test_an_overlong_prompt_has_the_code_that_agents_know_unless_it_may_be_truncated(client):
    prompt = random_prompt(client.models.retrieve("tiny").max_model_len + 1)
    with pytest.raises(openai.BadRequestError) as refusal:
        complete(client, prompt)
    assert (refusal.value.code, refusal.value.param) == ("context_length_exceeded", "prompt")
    (choice,) = complete(client, prompt, truncate_prompt_tokens=5).choices
    assert choice.prompt_token_ids == prompt[-5:]


def test_an_echo_is_of_the_prompt_as_it_was_truncated(client, llama):
    tokenizer, prompt = reference_tokenizer(llama), "The first part goes, and then the end"
    fields = {"truncate_prompt_tokens": 3, "echo": True, "logprobs": 0, "max_tokens": 0}
    (choice,) = complete(client, prompt, **fields).choices
    assert (
        choice.text
        == "".join(choice.logprobs.tokens)
        == tokenizer.decode(tokenizer.encode(prompt)[-3:])
    )


def test_only_the_same_salt_shares_the_cache(client):
    def cached(salt):
        answer = complete(client, random_prompt(70), cache_salt=salt, priority=-1, max_tokens=1)
        return answer.usage.prompt_tokens_details.cached_tokens

    assert [bool(cached(salt)) for salt in ("one", "other", "one")] == [False, False, True]


def test_a_bad_word_is_not_written(client):
    fields = {"guided_regex": "cat|cow", "ignore_eos": False, "n": 8, "temperature": 100}
    assert {c.text for c in complete(client, "a", **fields).choices} == {"cat", "cow"}
    assert {c.text for c in complete(client, "a", bad_words=["ca"], **fields).choices} == {"cow"}
