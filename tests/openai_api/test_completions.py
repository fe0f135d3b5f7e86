import pytest
from openai.types import Completion

from shardline.outputs import join
from tests.openai_api.clients import call, complete, events
from tests.rig.checkpoints import END, PROSE
from tests.rig.oracle import random_prompt, reference_logits, reference_tokenizer

STEADY = {"seed": 5, "max_tokens": 24, "ignore_eos": True}


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"temperature": 0},
        {"temperature": 2},
        {"top_k": 2},
        {"top_p": 0.3},
        {"min_p": 0.5},
        {"repetition_penalty": 5},
        {"presence_penalty": -2},
        {"frequency_penalty": -2},
        {"logit_bias": {7: 100}},
        {"logit_bias": {7: 100}, "stop_token_ids": [7], "min_tokens": 5},
        {"seed": -1},
    ],
    ids=lambda options: "+".join(options),
)
def test_each_option_gives_the_tokens_that_it_gives_over_grpc(server, client, options):
    expected = join(server.client.generate(PROSE, **STEADY | options))
    (choice,) = complete(client, PROSE, **options).choices
    assert (choice.token_ids, choice.text) == (list(expected.token_ids), expected.text)
    if options:
        assert choice.token_ids != complete(client, PROSE).choices[0].token_ids


def test_an_answer_has_openais_shape_and_defaults_to_16_tokens(client):
    answer = complete(client, [5, 6, 7], max_tokens=None)
    Completion.model_validate(answer.to_dict())
    assert (answer.model, answer.choices[0].finish_reason) == ("tiny", "length")
    usage = answer.usage
    assert (usage.prompt_tokens, usage.completion_tokens, usage.total_tokens) == (3, 16, 19)


def test_the_end_token_stops_the_output_unless_it_is_ignored(client):
    (choice,) = complete(client, "a", logit_bias={END: 100}, ignore_eos=None).choices
    assert (choice.token_ids, choice.text, choice.finish_reason) == ([END], "", "stop")


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("prompts", [["One", "Two 🙂"], [[5, 6], [7, 8, 9]]], ids=["text", "ids"])
def test_a_batch_has_n_choices_for_each_prompt_with_seeds_that_count_up(
    server, client, prompts, stream
):
    answer = complete(client, prompts, n=3, stream=stream, stream_options={"include_usage": True})
    texts = [""] * 6
    for chunk in answer if stream else [answer]:
        for choice in chunk.choices:
            texts[choice.index] += choice.text
    expected = [
        join(server.client.generate(prompt, **STEADY | {"seed": 5 + index}))
        for prompt in prompts
        for index in range(3)
    ]
    assert texts == [whole.text for whole in expected]
    assert chunk.usage.prompt_tokens == sum(whole.usage.prompt_tokens for whole in expected[::3])
    assert chunk.usage.completion_tokens == 6 * 24


def test_choices_without_a_seed_differ(client):
    assert len({choice.text for choice in complete(client, "a", n=16, seed=None).choices}) == 16


def test_usage_comes_last_in_a_chunk_with_no_choices_and_only_if_asked_for(server):
    body = {"prompt": "a", "stream": True, **STEADY}
    response = call(server, "/v1/completions", body | {"stream_options": {"include_usage": True}})
    assert response.getheader("content-type").startswith("text/event-stream")
    *chunks, last = events(response.text)
    assert (last["choices"], last["usage"]["completion_tokens"]) == ([], 24)
    assert {(chunk["id"], chunk["usage"]) for chunk in chunks} == {(last["id"], None)}
    *unfinished, finished = (chunk["choices"][0]["finish_reason"] for chunk in chunks)
    assert (any(unfinished), finished) == (False, "length")
    assert not any("usage" in chunk for chunk in events(call(server, "/v1/completions", body).text))


def test_continuous_usage_counts_the_tokens_so_far(client):
    tokens = 0
    for chunk in complete(
        client, [5], stream=True, stream_options={"continuous_usage_stats": True}
    ):
        tokens += len(chunk.choices[0].token_ids)
        assert (chunk.usage.prompt_tokens, chunk.usage.completion_tokens) == (1, tokens)
    assert tokens == 24


def test_an_event_is_one_line_whatever_its_text(server):
    prompt = "a\n\nb\u2028c\x85d"
    body = {"prompt": prompt, "echo": True, "max_tokens": 0, "stream": True}
    (event,) = events(call(server, "/v1/completions", body).text)
    assert event["choices"][0]["text"] == prompt


def test_a_stop_string_never_shows_in_a_stream(client):
    text = complete(client, PROSE, max_tokens=60).choices[0].text
    chunks = list(complete(client, PROSE, max_tokens=60, stop=text[30:42], stream=True))
    assert "".join(chunk.choices[0].text for chunk in chunks) == text[:30]
    last = chunks[-1].choices[0]
    assert (last.finish_reason, last.stop_reason) == ("stop", text[30:42])


@pytest.mark.parametrize("max_tokens", [0, 1])
def test_echo_scores_a_prompt_as_transformers_does_even_when_it_is_cached(
    client, llama, max_tokens
):
    prompt = random_prompt(70, seed=("echo", max_tokens))
    usages = [complete(client, prompt, max_tokens=1).usage for _ in range(2)]
    assert [usage.prompt_tokens_details.cached_tokens for usage in usages] == [0, 64]

    answer = complete(client, [prompt], echo=True, logprobs=1, max_tokens=max_tokens)
    (choice,) = answer.choices
    assert (answer.usage.completion_tokens, choice.finish_reason) == (max_tokens, "length")
    assert choice.text.startswith(reference_tokenizer(llama).decode(prompt))
    tokens, logprobs = prompt + choice.token_ids, choice.logprobs
    assert len(logprobs.tokens) == len(logprobs.text_offset) == 70 + max_tokens
    assert (logprobs.token_logprobs[0], logprobs.top_logprobs[0]) == (None, None)
    rows = reference_logits(llama, tokens).log_softmax(-1)[:-1]
    expected = [row[token].item() for row, token in zip(rows, tokens[1:], strict=True)]
    assert logprobs.token_logprobs[1:] == pytest.approx(expected, abs=1e-3)
    best = [max(top.values()) for top in logprobs.top_logprobs[1:]]
    assert best == pytest.approx(rows.max(-1).values.tolist(), abs=1e-3)


def test_offsets_point_at_each_tokens_first_character_streamed_or_not(client, llama):
    prompt = "The router<|turn|> ü 東京 holds"
    fields = {"echo": True, "logprobs": 0, "max_tokens": 60}
    (choice,) = complete(client, prompt, **fields).choices
    encoded = reference_tokenizer(llama)(prompt, return_offsets_mapping=True)
    starts = [start for start, _ in encoded.offset_mapping]
    assert choice.logprobs.text_offset[: len(starts) + 1] == [*starts, len(prompt)]
    assert {"<|turn|>", "bytes:\\xbc"} <= set(choice.logprobs.tokens)
    for token, offset in zip(choice.logprobs.tokens, choice.logprobs.text_offset, strict=True):
        assert token.startswith(("bytes:", "<|")) or choice.text.startswith(token, offset)

    pieces = [chunk.choices[0] for chunk in complete(client, prompt, stream=True, **fields)]
    assert "".join(piece.text for piece in pieces) == choice.text
    for column, values in choice.logprobs:
        assert [value for piece in pieces for value in getattr(piece.logprobs, column)] == values


def test_null_means_unset(client):
    unset = ["n", "stop", "echo", "logprobs", "temperature", "suffix", "stream_options", "unknown"]
    assert complete(client, "a", **dict.fromkeys(unset)).choices == complete(client, "a").choices


def test_fields_that_ask_for_nothing_are_accepted(client):
    harmless = {"user": "u", "metadata": {"k": "v"}, "store": True, "best_of": 1, "top_k": -1}
    assert complete(client, "a", **harmless).choices == complete(client, "a").choices
