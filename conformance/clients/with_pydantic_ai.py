"""Pydantic AI, which asks for a typed answer as one more tool."""

from pydantic_ai import Agent
from pydantic_ai.models.anthropic import AnthropicModel
from pydantic_ai.models.openai import OpenAIChatModel, OpenAIResponsesModel
from pydantic_ai.providers.anthropic import AnthropicProvider
from pydantic_ai.providers.openai import OpenAIProvider

from conformance.clients.job import INSTRUCTIONS, KEY, MODEL, Sighting


def model_for(job):
    if job.api == "messages":
        return AnthropicModel(MODEL, provider=AnthropicProvider(base_url=job.url, api_key=KEY))
    kind = OpenAIChatModel if job.api == "chat" else OpenAIResponsesModel
    return kind(MODEL, provider=OpenAIProvider(base_url=f"{job.url}/v1", api_key=KEY))


async def converse(job):
    agent = Agent(
        model_for(job),
        instructions=INSTRUCTIONS,
        tools=[job.tool()],
        output_type=Sighting if job.typed else str,
    )
    async with agent:
        if job.stream:
            async with agent.run_stream(job.question) as run:
                output = await run.get_output()
        else:
            run = await agent.run(job.question)
            output = run.output
    turns = [message for message in run.all_messages() if message.kind == "response"]
    assert len(turns) == 2, turns
    parts = [part for turn in turns for part in turn.parts if part.part_kind == "thinking"]
    # Its Responses model keeps a thought apart from the summary, which is its content.
    thoughts = [part.content or "".join(part.provider_details["raw_content"]) for part in parts]
    return output.model_dump() if job.typed else output, thoughts
