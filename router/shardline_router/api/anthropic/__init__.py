"""Anthropic's Messages API, as a translation to and from the messages of the gRPC one."""
