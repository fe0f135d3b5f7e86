"""What speculative decoding gains and costs on real text, beside llama.cpp's own."""
