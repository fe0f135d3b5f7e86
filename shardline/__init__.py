"""Shardline: a tensor-parallel LLM inference server that loses no stream when a shard dies."""

from shardline.adapters import LoRARequest
from shardline.client import AsyncClient, Client
from shardline.errors import LaunchError, RequestError
from shardline.inputs import TextPrompt, TokensPrompt
from shardline.llm import LLM
from shardline.outputs import CompletionOutput, Logprob, RequestOutput
from shardline.sampling_params import SamplingParams
from shardline.structured_outputs import GuidedDecodingParams, StructuredOutputsParams

__all__ = [
    "LLM",
    "AsyncClient",
    "Client",
    "CompletionOutput",
    "GuidedDecodingParams",
    "LaunchError",
    "LoRARequest",
    "Logprob",
    "RequestError",
    "RequestOutput",
    "SamplingParams",
    "StructuredOutputsParams",
    "TextPrompt",
    "TokensPrompt",
]
