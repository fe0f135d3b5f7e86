"""LangChain's agent, over langchain-openai and langchain-anthropic."""

from langchain.agents import create_agent
from langchain_anthropic import ChatAnthropic
from langchain_openai import ChatOpenAI

from conformance.clients.job import INSTRUCTIONS, KEY, MODEL


def model_for(job):
    if job.api == "messages":
        return ChatAnthropic(model=MODEL, base_url=job.url, api_key=KEY)
    chosen = {"use_responses_api": True} if job.api == "responses" else {}
    return ChatOpenAI(model=MODEL, base_url=f"{job.url}/v1", api_key=KEY, **chosen)


async def converse(job):
    agent = create_agent(model_for(job), [job.tool()], system_prompt=INSTRUCTIONS)
    state = {"messages": [{"role": "user", "content": job.question}]}
    if job.stream:
        events = [each async for each in agent.astream(state, stream_mode=["messages", "values"])]
        assert any(mode == "messages" and it[0].type == "AIMessageChunk" for mode, it in events)
        *_, state = (it for mode, it in events if mode == "values")
    else:
        state = await agent.ainvoke(state)
    first, last = (message for message in state["messages"] if message.type == "ai")
    blocks = first.content_blocks + last.content_blocks
    return last.text, [block.get("reasoning") for block in blocks if block["type"] == "reasoning"]
