"""A GGUF model, whose file holds its own config, tokenizer and chat template."""
