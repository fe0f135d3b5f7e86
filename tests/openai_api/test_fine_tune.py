"""A fine-tune of a SentencePiece model, whose end of a turn only its tokenizer names."""

import pytest
import torch
import transformers

from shardline import LLM, SamplingParams
from shardline.outputs import join
from tests.openai_api import dialects
from tests.openai_api.dialects import QUESTION
from tests.rig.checkpoints import edit_weights, save_llama
from tests.rig.oracle import reference_tokenizer
from tests.rig.processes import Server

SAID = ["▁Hello", "▁there", "<|endoftext|>", "▁again", "<|im_end|>"]
PIECES = ["</s>", "<unk>", "<s>", *(f"<0x{byte:02X}>" for byte in range(256)), "▁", "a", *SAID]
TOKENS = [*map(PIECES.index, SAID)]
TEMPLATE = "{% for m in messages %}[{{ m.role }}] {{ m.content }}\n{% endfor %}"
ANSWER = "Hello there again"


def say_the_same_for_ever(tensors):
    """Each token of the answer leads to the next, and any other to the first."""
    for name, tensor in tensors.items():
        tensor.fill_("norm" in name)
    table, head = tensors["model.embed_tokens.weight"], tensors["lm_head.weight"]
    table[:, 0] = 1
    table[TOKENS[:-1], : len(SAID)] = torch.eye(len(SAID))[1:]
    head[TOKENS, : len(SAID)] = 10 * torch.eye(len(SAID))


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    folder = save_llama(tmp_path_factory.mktemp("fine-tune"))
    edit_weights(folder, say_the_same_for_ever)
    transformers.LlamaTokenizer(
        vocab={piece: n for n, piece in enumerate(PIECES)},
        merges=[],
        eos_token="<|im_end|>",
        extra_special_tokens=["</s>", "<|endoftext|>"],
        chat_template=TEMPLATE,
    ).save_pretrained(folder)
    assert reference_tokenizer(folder).decode(TOKENS, skip_special_tokens=True) == ANSWER
    return folder


@pytest.fixture(scope="module")
def server(model):
    with Server(model, "--served-model-name", "tiny") as server:
        yield server
        assert "WARNING" not in server.output


def over_grpc(server, stream, stop):
    return join(server.client.chat(QUESTION, max_tokens=20, stop=stop)).text


def chat_completion(server, stream, stop):
    with dialects.openai_client(server.http_address) as client:
        answer = client.chat.completions.create(
            model="tiny", messages=QUESTION, max_tokens=20, stop=stop, stream=stream
        )
        if stream:
            return "".join(chunk.choices[0].delta.content or "" for chunk in answer)
        return answer.choices[0].message.content


def response(server, stream, stop):
    with dialects.openai_client(server.http_address) as client:
        answer = dialects.respond(client, stream, max_output_tokens=20, extra_body={"stop": stop})
        return answer.output_text


def message(server, stream, stop):
    with dialects.anthropic_client(server.http_address) as client:
        return dialects.message(client, stream, stop_sequences=stop).content[0].text


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("ask", [over_grpc, chat_completion, response, message])
def test_an_answer_has_no_first_space_and_ends_at_its_turn_or_a_special_stop(server, ask, stream):
    assert ask(server, stream, []) == ANSWER
    assert ask(server, stream, ["<|endoftext|>"]) == "Hello there"


@pytest.mark.parametrize(
    ("options", "text", "matched", "tokens"),
    [
        ({"stop": ["re<|endoftext|> a"]}, "Hello the", "re<|endoftext|> a", 4),
        ({"stop": ["endoftext", " Hello"]}, ANSWER, "", 5),
        ({"stop": ["<|im_end|>"]}, ANSWER, "", 5),
        ({"stop": ["<|im_end|>"], "ignore_eos": True}, ANSWER, "<|im_end|>", 5),
        ({"stop": ["<|endoftext|>"], "skip_special_tokens": False}, "Hello there", SAID[2], 3),
        ({"regex": " Hello"}, " Hello", "", 7),
    ],
)
def test_an_answer_is_the_same_wherever_it_is_resumed(server, options, text, matched, tokens):
    request = SamplingParams(max_tokens=20, temperature=0, **options).request(messages=QUESTION)
    whole = join(server.client.stream(request))
    assert (whole.text, whole.matched_stop, len(whole.token_ids)) == (text, matched, tokens)
    for count in range(1, tokens):
        request.resume_token_ids[:] = whole.token_ids[:count]
        rest = join(server.client.stream(request))
        assert (rest.token_ids, rest.matched_stop) == (whole.token_ids[count:], matched)
        assert text.endswith(rest.text)


def test_output_that_continues_a_text_keeps_its_space(server):
    with dialects.openai_client(server.http_address) as client:
        (choice,) = client.completions.create(model="tiny", prompt="a", max_tokens=20).choices
    assert (choice.text, choice.finish_reason) == (f" {ANSWER}", "stop")
    with dialects.anthropic_client(server.http_address) as client:
        answer = dialects.message(
            client, messages=[*QUESTION, {"role": "assistant", "content": "a"}]
        )
    assert answer.content[0].text == f" {ANSWER}"


@pytest.mark.full
def test_an_llm_strips_an_answer_whoever_renders_its_template(model):
    begun = [*QUESTION, {"role": "assistant", "content": "a"}]
    with LLM(model) as llm:
        for template in None, TEMPLATE:
            (fresh,) = llm.chat(QUESTION, chat_template=template)
            (continued,) = llm.chat(begun, chat_template=template, continue_final_message=True)
            assert (fresh.outputs[0].text, continued.outputs[0].text) == (ANSWER, f" {ANSWER}")
        assert llm.generate("a")[0].outputs[0].text == f" {ANSWER}"
