"""Each package's tool loop, as its users write it. These run in .venv-conformance-agents.

A module has `async def converse(job)`, which returns the final answer and the thoughts it saw.
"""
