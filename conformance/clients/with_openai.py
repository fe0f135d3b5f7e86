"""OpenAI's package. What comes back is sent again as it is."""

import json

import openai

from conformance.clients.job import DESCRIPTION, INSTRUCTIONS, KEY, MODEL, NAME, SCHEMA

FUNCTION = {"name": NAME, "description": DESCRIPTION, "parameters": SCHEMA}


async def converse(job):
    async with openai.AsyncOpenAI(base_url=f"{job.url}/v1", api_key=KEY) as client:
        if job.api == "chat":
            return await by_chat(client.chat.completions, job)
        return await by_responses(client.responses, job)


async def by_chat(completions, job):
    messages = [
        {"role": "system", "content": INSTRUCTIONS},
        {"role": "user", "content": job.question},
    ]

    async def ask(expected):
        tools = [{"type": "function", "function": FUNCTION}]
        if job.stream:
            async with completions.stream(model=MODEL, messages=messages, tools=tools) as stream:
                whole = await stream.get_final_completion()
        else:
            whole = await completions.create(model=MODEL, messages=messages, tools=tools)
        (choice,) = whole.choices
        assert choice.finish_reason == expected, choice
        return choice.message

    first = await ask("tool_calls")
    assert not first.content, first
    messages.append(first)
    for call in first.tool_calls:
        result = job.call(call.function.name, json.loads(call.function.arguments))
        messages.append({"role": "tool", "tool_call_id": call.id, "content": result})
    last = await ask("stop")
    return last.content, [getattr(each, "reasoning_content", None) for each in (first, last)]


async def by_responses(responses, job):
    items = [{"role": "user", "content": job.question}]

    async def ask():
        tools = [{"type": "function", **FUNCTION}]
        request = {"model": MODEL, "instructions": INSTRUCTIONS, "input": items, "tools": tools}
        if job.stream:
            async with responses.stream(**request) as stream:
                deltas = [e.delta async for e in stream if e.type == "response.output_text.delta"]
                whole = await stream.get_final_response()
            assert "".join(deltas) == whole.output_text, deltas
        else:
            whole = await responses.create(**request)
        assert whole.status == "completed", whole
        return whole

    first = await ask()
    items += first.output
    for item in first.output:
        if item.type == "function_call":
            result = job.call(item.name, json.loads(item.arguments))
            items.append(
                {"type": "function_call_output", "call_id": item.call_id, "output": result}
            )
    last = await ask()
    thoughts = [item for item in first.output + last.output if item.type == "reasoning"]
    return last.output_text, [part.text for item in thoughts for part in item.content]
