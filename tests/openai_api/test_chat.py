import pytest
from openai.types.chat import ChatCompletion, ChatCompletionChunk

from shardline.outputs import join
from tests.openai_api.clients import CHAT, chat
from tests.rig.checkpoints import END
from tests.rig.oracle import reference_logits, reference_tokenizer


def test_chat_gives_the_tokens_that_it_gives_over_grpc(server, client):
    expected = join(server.client.chat(CHAT, seed=5, max_tokens=24, ignore_eos=True))
    answer = ChatCompletion.model_validate(chat(client).to_dict())
    (choice,) = answer.choices
    assert (choice.message.content, choice.token_ids) == (expected.text, list(expected.token_ids))
    assert answer.prompt_token_ids == server.client.tokenize(CHAT)
    assert answer.usage.prompt_tokens == expected.usage.prompt_tokens


def test_each_streamed_choice_names_its_role_once_and_joins_into_the_whole(client):
    fields = {"n": 2, "logprobs": True, "top_logprobs": 2}
    stream = chat(client, stream=True, **fields)
    chunks = [ChatCompletionChunk.model_validate(chunk.to_dict()) for chunk in stream]
    for whole in chat(client, **fields).choices:
        pieces = [c for chunk in chunks for c in chunk.choices if c.index == whole.index]
        assert [piece.delta.role for piece in pieces] == ["assistant"] + [None] * (len(pieces) - 1)
        assert "".join(piece.delta.content for piece in pieces) == whole.message.content
        assert [e for piece in pieces for e in piece.logprobs.content] == whole.logprobs.content


def test_logprobs_are_those_of_transformers_and_their_bytes_spell_the_text(client, llama):
    answer = chat(client, logprobs=True, top_logprobs=3, logit_bias={END: -100, END + 1: -100})
    (choice,) = answer.choices
    tokens = answer.prompt_token_ids + choice.token_ids
    rows = reference_logits(llama, tokens[:-1], keep=24).log_softmax(-1)
    for entry, token, row in zip(choice.logprobs.content, choice.token_ids, rows, strict=True):
        assert entry.logprob == pytest.approx(row[token].item(), abs=1e-3)
        best = [other.logprob for other in entry.top_logprobs]
        assert best == pytest.approx(row.topk(3).values.tolist(), abs=1e-3)
    spelled = b"".join(bytes(entry.bytes) for entry in choice.logprobs.content)
    assert spelled.decode(errors="replace") == choice.message.content


def test_max_completion_tokens_takes_the_place_of_max_tokens(client):
    assert chat(client, max_tokens=9, max_completion_tokens=3).usage.completion_tokens == 3


def test_text_parts_are_lines_and_a_developer_is_the_system(client):
    parts = [{"type": "text", "text": "One"}, {"type": "text", "text": "Two"}]
    given = chat(client, [{"role": "developer", "content": parts, "name": None}], max_tokens=1)
    plain = chat(client, [{"role": "system", "content": "One\nTwo"}], max_tokens=1)
    assert given.prompt_token_ids == plain.prompt_token_ids


@pytest.mark.parametrize(
    "fields",
    [{"chat_template_kwargs": {"add_generation_prompt": False}}, {"add_generation_prompt": False}],
)
def test_variables_reach_the_chat_template(client, llama, fields):
    tokenizer = reference_tokenizer(llama)
    text = tokenizer.apply_chat_template(CHAT, add_generation_prompt=False, tokenize=False)
    assert chat(client, max_tokens=1, **fields).prompt_token_ids == tokenizer.encode(text)
