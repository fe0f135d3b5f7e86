"""OpenAI's completions, as a translation to and from the messages of the gRPC API."""
