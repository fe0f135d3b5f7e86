"""Ways to talk to a server over HTTP: as OpenAI's package does, and as it never would."""

import http.client
import json

import openai

CHAT = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "Hi 🙂"}]


def client_of(server):
    url = f"http://{server.http_address}/v1"
    return openai.OpenAI(base_url=url, api_key="unused", max_retries=0)


def complete(client, prompt, **fields):
    return client.completions.create(model="tiny", prompt=prompt, **_arguments(fields))


def chat(client, messages=CHAT, **fields):
    return client.chat.completions.create(model="tiny", messages=messages, **_arguments(fields))


def _arguments(fields):
    steady = {"seed": 5, "max_tokens": 24, "ignore_eos": True, "return_token_ids": True}
    return {"stream": fields.pop("stream", False), "extra_body": steady | fields}


def send(server, path, body=None, method="POST", headers=None):
    """Returns the connection, with the answer still unread."""
    connection = http.client.HTTPConnection(server.http_address)
    data = json.dumps(body).encode() if isinstance(body, dict) else body
    connection.request(method, path, data, headers or {})
    return connection


def call(server, path, body=None, method="POST", headers=None):
    connection = send(server, path, body, method, headers)
    try:
        response = connection.getresponse()
        response.text = response.read().decode()
        return response
    finally:
        connection.close()


def error_of(response):
    error = json.loads(response.text)["error"]
    assert set(error) == {"message", "type", "param", "code"}
    return error


def events(text):
    *lines, done = [line.removeprefix("data: ") for line in text.splitlines() if line]
    assert done == "[DONE]"
    return [json.loads(line) for line in lines]
