"""Starts a router and two shards, streams a chat answer over gRPC, and stops."""

from shardline import LLM, Client

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
QUESTION = "In two sentences, why is the sky blue?"

with LLM(MODEL, tensor_parallel_size=2, log_level="info") as llm, Client(llm.address) as client:
    status = client.status()
    shards = ", ".join(str(shard.pid) for shard in status.groups[0].shards)
    print(f"\nRouter: pid {status.router_pid}. Shards: pids {shards}.\n\n> {QUESTION}")

    messages = [{"role": "user", "content": QUESTION}]
    for response in client.chat(messages, temperature=0, max_tokens=160):
        print(response.text, end="", flush=True)
    print(f"\n\n({response.usage.completion_tokens} tokens)\n", flush=True)
