"""Anthropic's package. What comes back is sent again as it is."""

import anthropic

from conformance.clients.job import DESCRIPTION, INSTRUCTIONS, KEY, MODEL, NAME, SCHEMA


async def converse(job):
    messages = [{"role": "user", "content": job.question}]
    request = {
        "model": MODEL,
        "max_tokens": 1024,  # which has no default
        "system": INSTRUCTIONS,
        "messages": messages,
        "tools": [{"name": NAME, "description": DESCRIPTION, "input_schema": SCHEMA}],
    }

    async def ask(expected):
        if job.stream:
            async with client.messages.stream(**request) as stream:
                whole = await stream.get_final_message()
        else:
            whole = await client.messages.create(**request)
        assert whole.stop_reason == expected, whole
        return whole.content

    async with anthropic.AsyncAnthropic(base_url=job.url, api_key=KEY) as client:
        first = await ask("tool_use")
        results = [
            {"type": "tool_result", "tool_use_id": use.id, "content": job.call(use.name, use.input)}
            for use in first
            if use.type == "tool_use"
        ]
        messages += [{"role": "assistant", "content": first}, {"role": "user", "content": results}]
        last = await ask("end_turn")
    answer = "".join(block.text for block in last if block.type == "text")
    return answer, [block.thinking for block in first + last if block.type == "thinking"]
