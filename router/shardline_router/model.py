"""Resolves MODEL into what the router needs of it: everything but the weights."""

import json
from collections.abc import Iterable
from dataclasses import dataclass

from grpc import StatusCode

from shardline_protos import wire_pb2 as wire
from shardline_protos.inference_pb2 import GenerateRequest, Sampling
from shardline_router.adapters import Adapters, LiveAdapter
from shardline_router.checkpoint.adapters import resolve_adapter
from shardline_router.checkpoint.config import context_length, load_config, to_json
from shardline_router.checkpoint.drafter import resolve_drafter
from shardline_router.checkpoint.end_tokens import (
    end_token_ids,
    named_by_tokenizer,
    warn_of_plain_text,
)
from shardline_router.checkpoint.generation import GenerationConfig
from shardline_router.checkpoint.gguf.repository import open_model
from shardline_router.checkpoint.tokenizer import find_tokenizer, load_tokenizer
from shardline_router.errors import FieldError, StartError
from shardline_router.request import Request
from shardline_router.settings import RouterSettings
from shardline_router.speculation.config import SpeculativeConfig
from shardline_router.text.chat import Chat, Json
from shardline_router.text.detokenizer import spaces_stripped
from shardline_router.text.grammars import Grammars
from shardline_router.text.parsing import OutputFormat, output_format
from shardline_router.text.tokenizer import Tokenizer


@dataclass(frozen=True)
class ServedModel:
    name: str
    spec: wire.Model  # what shards are told. A reload changes it, and the default sampling.
    adapters: Adapters
    tokenizer: Tokenizer
    tokenizer_source: str
    vocab_size: int
    end_token_ids: frozenset[int]
    default_sampling: Sampling
    grammars: Grammars
    output_format: OutputFormat
    template_variables: Json  # where a request does not set them
    prefix_caching: bool
    aliases: tuple[str, ...] = ()  # the base model's other names
    max_new_tokens: int | None = None  # the most that any request may generate
    speculation: SpeculativeConfig | None = None
    spaces_stripped: int = 0  # the most that its tokenizer takes off the start of a text

    def strip_spaces(self, given: GenerateRequest, chat: Chat) -> int:
        """An answer is a new text. Output that continues one keeps its first space.

        So does output whose every character the client has laid down, or it would not match.
        """
        is_exact = given.regex or given.choice or given.grammar
        return self.spaces_stripped if chat.messages and not (chat.prefill or is_exact) else 0

    def name_of(self, request: Request) -> str:
        """The base model's first name, or its adapter's."""
        if request.live_adapter:
            return request.live_adapter.spec.name
        return self.spec.adapters[request.adapter - 1].name if request.adapter else self.name

    def adapter(self, name: str) -> int | LiveAdapter:
        """The number 0 is the base model, which is also what no name means."""
        if not name or name == self.name or name in self.aliases:
            return 0
        if name not in self.adapters.by_name:
            names = [self.name, *self.aliases, *self.adapters.by_name]
            served = f"{', '.join(map(repr, names)):.1000} {'are' if names[1:] else 'is'}"
            raise FieldError(
                "model", f"{name!r:.200} is not served here; {served}", StatusCode.NOT_FOUND
            )
        return self.adapters.by_name[name]


def resolve_model(settings: RouterSettings, found: Iterable[wire.Adapter] = ()) -> ServedModel:
    """`found` are the adapters of --lora, if an earlier router has found them."""
    adapters = [*found] or [resolve_adapter(name, path) for name, path in settings.lora.items()]
    repository = open_model(settings.model, settings.revision)
    vocabulary = find_tokenizer(settings, repository)

    config = load_config(repository, settings.trust_remote_code, settings.hf_overrides)
    config_json, pretrained = to_json(config), load_tokenizer(vocabulary, settings)
    if settings.tokenizer and pretrained.vocab_size > config.vocab_size:
        raise StartError(
            f"--tokenizer has {pretrained.vocab_size:,} tokens; the model has {config.vocab_size:,}"
        )
    generation = GenerationConfig(repository, settings)
    tokenizer, named = Tokenizer(pretrained), named_by_tokenizer(vocabulary, pretrained)
    ends = end_token_ids(repository, settings, config, generation, named)
    warn_of_plain_text(ends, pretrained)
    parsers = settings.tool_call_parser, settings.reasoning_parser
    written = output_format(*parsers, tokenizer.template.source)
    ends |= {i for i in tokenizer.added_token_ids(written.end_tokens) if i < config.vocab_size}
    speculation, drafter = resolve_drafter(settings, config, pretrained)
    name, *aliases = settings.served_model_name or [settings.model]
    return ServedModel(
        name=name,
        spec=wire.Model(
            source=repository.source,
            revision=repository.revision(config_json),
            config_json=config_json,
            max_model_len=context_length(config, settings.max_model_len),
            adapters=adapters,
            gguf_files=repository.gguf_files,
            overrides=json.dumps(settings.hf_overrides, sort_keys=True),
            drafter=drafter,
            adapter_slots=settings.max_loras * settings.allow_runtime_updates,
            adapter_rank=settings.max_lora_rank * settings.allow_runtime_updates,
        ),
        adapters=Adapters(adapters),
        tokenizer=tokenizer,
        tokenizer_source=vocabulary.source,
        vocab_size=config.vocab_size,
        end_token_ids=ends,
        default_sampling=generation.default_sampling(),
        grammars=Grammars(pretrained.backend_tokenizer.to_str(), config.vocab_size, ends),
        output_format=written,
        template_variables=settings.default_chat_template_kwargs,
        prefix_caching=settings.enable_prefix_caching,
        aliases=tuple(aliases),
        max_new_tokens=generation.max_new_tokens(),
        speculation=speculation,
        spaces_stripped=spaces_stripped(pretrained),
    )
