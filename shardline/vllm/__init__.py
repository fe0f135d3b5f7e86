"""What vLLM's arguments mean here, as flags of `vllm serve` and as keywords of `LLM`."""
