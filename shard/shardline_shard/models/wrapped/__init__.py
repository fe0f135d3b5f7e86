"""The transformers back end: a model's own code, on our attention and matmuls."""
