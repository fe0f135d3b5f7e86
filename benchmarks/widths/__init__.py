"""Shardline against llama.cpp and OpenVINO at 16, 8 and 4 bits: speed beside perplexity."""
