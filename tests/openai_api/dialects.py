"""Clients for responses and messages, which check each answer against their package's types."""

import anthropic
import openai

PLACE = {
    "type": "object",
    "properties": {"city": {"type": "string", "enum": ["Paris", "東京"]}},
    "required": ["city"],
    "additionalProperties": False,
}
FUNCTION = {"type": "function", "name": "weather", "parameters": PLACE}
TOOL = {"name": "weather", "input_schema": PLACE}
QUESTION = [{"role": "user", "content": "What is the weather? 🙂"}]

_CHECKED = {"api_key": "unused", "max_retries": 0, "_strict_response_validation": True}


def openai_client(address, **options):
    return openai.OpenAI(base_url=f"http://{address}/v1", **_CHECKED | options)


def anthropic_client(address, **options):
    return anthropic.Anthropic(base_url=f"http://{address}", **_CHECKED | options)


def respond(client, stream=False, **fields):
    fields = {"model": "tiny", "input": QUESTION} | fields
    if not stream:
        return client.responses.create(**fields)
    events = list(client.responses.create(**fields, stream=True))
    assert [event.sequence_number for event in events] == list(range(len(events)))
    created, started, *middle, last = events
    assert (created.type, started.type) == ("response.created", "response.in_progress")
    assert (created.response.output, last.type) == ([], f"response.{last.response.status}")
    places = [event.output_index for event in middle]
    assert places == sorted(places), "an item began before the last was done"
    for index, item in enumerate(last.response.output):
        _check_item(item, [event for event in middle if event.output_index == index])
    return last.response


def _check_item(item, events):
    added, *inner, done = events
    assert (added.item.id, added.item.status, done.item) == (item.id, "in_progress", item)
    assert {event.item_id for event in inner} == {item.id}
    if item.type == "function_call":
        assert (added.item.arguments, inner[-1].arguments) == ("", item.arguments)
        text = item.arguments
    else:
        opened, *inner, closed = inner
        text = item.content[0].text
        assert (opened.part.text, inner[-1].text, closed.part.text) == ("", text, text)
    assert "".join(event.delta for event in inner[:-1]) == text


def message(client, stream=False, **fields):
    fields = {"model": "tiny", "messages": QUESTION, "max_tokens": 400} | fields
    if not stream:
        return client.messages.create(**fields)
    with client.messages.stream(**fields) as events:
        return events.get_final_message()


def items(response):
    """All of its output that does not differ each time."""
    return [
        (item.name, item.arguments)
        if item.type == "function_call"
        else (item.type, item.content[0].text)
        for item in response.output
    ]


def blocks(answer):
    return [
        (block.name, block.input)
        if block.type == "tool_use"
        else (block.type, getattr(block, block.type))
        for block in answer.content
    ]


def prompt_tokens(answer):
    return answer.usage.input_tokens + answer.usage.cache_read_input_tokens
