"""The routes that generate nothing, and what all routes share."""

import json
from concurrent.futures import ThreadPoolExecutor

import openai
import pytest

from tests.openai_api.clients import CHAT, call, error_of
from tests.rig.checkpoints import PROSE
from tests.rig.oracle import reference_tokenizer


def test_the_model_is_listed_with_its_source_and_context_length(client, llama):
    (model,) = client.models.list()
    assert (model.id, model.root, model.max_model_len) == ("tiny", str(llama), 2048)
    assert client.models.retrieve("tiny") == model
    with pytest.raises(openai.NotFoundError, match="'some/other' is not served here"):
        client.models.retrieve("some/other")


def test_tokenize_and_detokenize_agree_with_transformers(server, llama):
    def answer(path, **body):
        return json.loads(call(server, path, body).text)

    tokenizer = reference_tokenizer(llama)
    tokens = tokenizer.encode(PROSE)
    expected = {"count": len(tokens), "max_model_len": 2048, "tokens": tokens}
    assert answer("/tokenize", model="tiny", prompt=PROSE) == expected

    text = tokenizer.apply_chat_template(CHAT, add_generation_prompt=True, tokenize=False)
    turns = answer("/tokenize", messages=CHAT, return_token_strs=True)
    assert (turns["tokens"], turns["token_strs"][0]) == (tokenizer.encode(text), "<|turn|>")
    assert answer("/detokenize", tokens=turns["tokens"]) == {"prompt": text}


@pytest.mark.parametrize(
    ("path", "field"),
    [("/v1/chat/completions", "messages"), ("/v1/responses", "input"), ("/v1/messages", "system")],
)
def test_the_openapi_document_describes_the_bodies(server, path, field):
    document = json.loads(call(server, "/openapi.json", method="GET").text)
    body = document["paths"][path]["post"]["requestBody"]
    name = body["content"]["application/json"]["schema"]["$ref"].rpartition("/")[2]
    assert {field, "top_k"} <= set(document["components"]["schemas"][name]["properties"])
    assert call(server, "/docs", method="GET").status == 200


@pytest.mark.parametrize(
    ("method", "path", "status"), [("GET", "/v1/nothing", 404), ("GET", "/v1/completions", 405)]
)
def test_a_wrong_path_or_method_gets_an_error_body(server, method, path, status):
    response = call(server, path, method=method)
    assert (response.status, error_of(response)["type"]) == (status, "invalid_request_error")


def test_every_answer_has_a_request_id(server):
    answers = [
        call(server, "/v1/completions", {"prompt": "a", "max_tokens": 1, "stream": True}),
        call(server, "/v1/completions", {}),
        call(server, "/nothing", headers={"x-request-id": "x" * 1000}),
    ]
    labels = {answer.getheader("x-request-id") for answer in answers}
    assert [len(label) for label in labels] == [32] * 3


def test_requests_with_the_same_id_are_both_served(server):
    body = {"prompt": "a", "seed": 1, "max_tokens": 50, "ignore_eos": True}
    headers = {"x-request-id": "same %s {0}"}
    with ThreadPoolExecutor(2) as pool:
        calls = [pool.submit(call, server, "/v1/completions", body, "POST", headers) for _ in "ab"]
    assert [each.result().getheader("x-request-id") for each in calls] == ["same %s {0}"] * 2
    first, second = (json.loads(each.result().text) for each in calls)
    assert (first["choices"], first["usage"]["completion_tokens"]) == (second["choices"], 50)
    assert first["id"] != second["id"]
