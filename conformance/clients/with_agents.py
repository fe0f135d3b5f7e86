"""The OpenAI Agents SDK, whose tools are strict."""

import agents
import openai

from conformance.clients.job import INSTRUCTIONS, KEY, MODEL, Sighting

MODELS = {"responses": agents.OpenAIResponsesModel, "chat": agents.OpenAIChatCompletionsModel}


async def converse(job):
    async with openai.AsyncOpenAI(base_url=f"{job.url}/v1", api_key=KEY) as client:
        agent = agents.Agent(
            name="Finder",
            instructions=INSTRUCTIONS,
            model=MODELS[job.api](MODEL, client),
            tools=[agents.function_tool(job.tool())],
            output_type=Sighting if job.typed else None,
        )
        if job.stream:
            run = agents.Runner.run_streamed(agent, job.question)
            async for _ in run.stream_events():
                pass
        else:
            run = await agents.Runner.run(agent, job.question)
    assert len(run.raw_responses) == 2, run.raw_responses
    items = [item.raw_item for item in run.new_items if item.type == "reasoning_item"]
    thoughts = [part.text for item in items for part in item.content or item.summary]
    return run.final_output.model_dump() if job.typed else run.final_output, thoughts
