"""OpenAI's HTTP API, as a translation to and from the messages of the gRPC one."""

from shardline_router.api.openai.app import create_app

__all__ = ["create_app"]
