"""OpenAI's Responses API without its storage, as a translation to and from the gRPC one."""
