"""LiteLLM, which gives each API the form of a chat completion."""

import json

import litellm

from conformance.clients.job import DESCRIPTION, INSTRUCTIONS, KEY, MODEL, NAME, SCHEMA

PROVIDERS = {"chat": "openai", "responses": "openai/responses", "messages": "anthropic"}
FUNCTION = {"name": NAME, "description": DESCRIPTION, "parameters": SCHEMA}


async def converse(job):
    messages = [
        {"role": "system", "content": INSTRUCTIONS},
        {"role": "user", "content": job.question},
    ]

    async def ask(expected):
        whole = await litellm.acompletion(
            f"{PROVIDERS[job.api]}/{MODEL}",
            messages,
            api_base=job.url if job.api == "messages" else f"{job.url}/v1",
            api_key=KEY,
            tools=[{"type": "function", "function": FUNCTION}],
            stream=job.stream,
        )
        if job.stream:
            whole = litellm.stream_chunk_builder([chunk async for chunk in whole])
        (choice,) = whole.choices
        assert choice.finish_reason == expected, choice
        return choice.message

    first = await ask("tool_calls")
    messages.append(first)
    for call in first.tool_calls:
        result = job.call(call.function.name, json.loads(call.function.arguments))
        messages.append({"role": "tool", "tool_call_id": call.id, "content": result})
    last = await ask("stop")
    return last.content, [getattr(each, "reasoning_content", None) for each in (first, last)]
