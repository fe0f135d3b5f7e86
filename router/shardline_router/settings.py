"""The router's settings. Each is also a flag, an environment variable and a row of the docs."""

import json
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, BaseModel, BeforeValidator, Field, SecretStr, ValidationInfo

from shardline_protos.access import MeshProtected, Secret, ShardSecret, TrustRemoteCode
from shardline_router.speculation.config import SpeculativeConfig
from shardline_router.text.parsing import REASONING_PARSERS, TOOL_CALL_PARSERS


def _fit_for_a_header(key: SecretStr) -> SecretStr:
    if not all(" " <= letter <= "~" for letter in key.get_secret_value()):
        raise ValueError("it must be printable ASCII")
    return key


def _adapter_paths(given: Any, info: ValidationInfo) -> dict[str, str]:
    """Takes a mapping, or NAME=PATH, or several of those. The first `=` ends a name."""
    if isinstance(given, Mapping):
        pairs = list(given.items())
    else:
        flags = given if isinstance(given, list | tuple) else [given]
        pairs = [str(flag).partition("=")[::2] for flag in flags]
    paths: dict[str, str] = {}
    for name, path in pairs:
        if not (name and path and isinstance(path, str | os.PathLike)):
            raise ValueError("each adapter needs a name and a path, as in NAME=PATH")
        if name in paths:
            raise ValueError(f"two adapters are named {name!r}")
        if name in (info.data.get("served_model_name") or [info.data.get("model")]):
            raise ValueError(f"{name!r} is the name of the base model")
        paths[name] = os.fspath(path)
    return paths


def _parsed(given: Any) -> Any:
    try:
        return json.loads(given) if isinstance(given, str) else given
    except ValueError as error:
        raise ValueError(f"it is not JSON: {error}") from None


def _speculative(given: dict[str, Any]) -> dict[str, Any]:
    """As it was understood, so that it can be passed to another process as JSON."""
    return SpeculativeConfig.parse(given).model_dump(exclude_defaults=True) if given else {}


def _names(given: Any) -> Any:
    """Takes one name or several."""
    names = given if isinstance(given, list | tuple) else [given]
    return [name for place, name in enumerate(names) if name and name not in names[:place]]


JsonObject = Annotated[dict[str, Any], BeforeValidator(_parsed)]
Names = Annotated[list[str], BeforeValidator(_names)]
BearerToken = Annotated[Secret, AfterValidator(_fit_for_a_header)]
AdapterPaths = Annotated[dict[str, str], BeforeValidator(_adapter_paths)]


class RouterSettings(
    BaseModel, extra="forbid", frozen=True, allow_inf_nan=False, hide_input_in_errors=True
):
    model: str = Field(
        min_length=1,
        description="A Hugging Face name, a local folder, a GGUF file, or NAME:TYPE for a GGUF "
        "model on Hugging Face.",
    )
    revision: str | None = Field(None, description="The model's branch, tag or commit.")
    tokenizer: str | None = Field(
        None,
        description="A Hugging Face name or a folder to read the tokenizer from. Default: MODEL.",
    )
    tokenizer_revision: str | None = Field(
        None, description="The tokenizer's branch, tag or commit, if it is not the model's."
    )
    trust_remote_code: TrustRemoteCode = False
    hf_overrides: JsonObject = Field(
        {}, description="A JSON object of changes to the model's config.json, such as RoPE scaling."
    )
    generation_config: str = Field(
        "auto",
        min_length=1,
        description="Where sampling defaults come from: `auto` is the model's "
        "generation_config.json, `vllm` is neutral values, and a folder is the file in it.",
    )
    override_generation_config: JsonObject = Field(
        {},
        description="A JSON object of changes to those defaults, such as `temperature`. "
        "`max_new_tokens` limits every request's output.",
    )
    served_model_name: Names = Field(
        [],
        description="The name that clients know the model by. Default: MODEL. Repeat the flag for "
        "more, or put a JSON list in the variable. Metrics use the first.",
    )
    lora: AdapterPaths = Field(
        {},
        description="NAME=PATH: a PEFT adapter, in a folder or on Hugging Face, for requests whose "
        "`model` is NAME. Repeat the flag for more, or put commas between them in the variable.",
    )
    allow_runtime_updates: bool = Field(
        False,
        description="Let callers load and unload adapters, and reload the weights. Any caller with "
        "the API key may then make shards read any checkpoint that they can reach.",
    )
    max_loras: int = Field(
        4,
        ge=1,
        le=4096,
        description="With --allow-runtime-updates: how many of the adapters that are loaded at "
        "run time a group holds at once.",
    )
    max_lora_rank: int = Field(
        32, ge=1, le=65_536, description="The highest rank that such an adapter may have."
    )
    max_model_len: int | None = Field(
        None, ge=2, description="The most tokens in a prompt and its output. Default: the model's."
    )
    chat_template: str | None = Field(
        None, description="A Jinja file, or its text, to use in place of the model's chat template."
    )
    default_chat_template_kwargs: JsonObject = Field(
        {}, description="A JSON object of variables for the chat template. A request's own win."
    )
    tool_call_parser: Literal[TOOL_CALL_PARSERS] = Field(  # type: ignore[valid-type]
        "auto", description="How the model writes tool calls. `auto` goes by the chat template."
    )
    reasoning_parser: Literal[REASONING_PARSERS] = Field(  # type: ignore[valid-type]
        "auto",
        description="How the model marks its thoughts. `auto` goes by the chat template, and "
        "`none` leaves them in the text.",
    )
    enable_prefix_caching: bool = Field(
        True, description="Let requests reuse the KV cache of others that began the same way."
    )
    speculative_config: Annotated[JsonObject, AfterValidator(_speculative)] = Field(
        {},
        description="A JSON object that turns on speculative decoding: a `method` (ngram, "
        "draft_model, eagle3 or mtp), its `model` if it needs one, and perhaps a ceiling, "
        "`num_speculative_tokens`.",
    )
    host: str = Field("127.0.0.1", description="The address to serve clients on.")
    port: int = Field(50051, ge=0, le=65535, description="The gRPC port. 0 picks a free one.")
    http_port: int = Field(8000, ge=0, le=65535, description="The HTTP port. 0 picks a free one.")
    http_keep_alive: int = Field(
        75,
        ge=1,
        description="Seconds that an idle HTTP connection stays open. It should outlast the idle "
        "time-out of any load balancer in front.",
    )
    access_log: bool = Field(
        True, description="Log a line for each request: its id, status, tokens and times."
    )
    api_key: BearerToken | None = Field(
        None, description="A key that all but health and metrics need, as `authorization: Bearer`."
    )
    tls_cert: Path | None = Field(
        None, description="A PEM certificate chain. With it, both ports speak only TLS."
    )
    tls_key: Path | None = Field(None, description="The PEM private key of --tls-cert.")
    tls_client_ca: Path | None = Field(
        None, description="Mutual TLS: admit only clients that these PEM authorities have signed."
    )
    shard_endpoint: str = Field(
        "tcp://127.0.0.1:5560", description="The ZeroMQ endpoint where shards connect."
    )
    shard_secret: ShardSecret = None
    mesh_protected: MeshProtected = False
    max_waiting: int = Field(
        4096, ge=1, description="The most requests that may wait; more are refused."
    )
    max_unread_bytes: int = Field(
        4 << 20, ge=1024, description="The most output that may wait for a client to read it."
    )
    max_request_memory: float | None = Field(
        None,
        ge=0.05,
        description="GiB of the router's memory that all open requests may hold; more are refused. "
        "Default: 1, or that for each 4,096 of a larger --max-waiting.",
    )
    recovery_timeout: float = Field(
        120, gt=0, description="Seconds that requests wait for a group before they fail."
    )
    shrink_after: float = Field(
        30,
        ge=0,
        description="Seconds that a group waits for a lost rank before the others divide its "
        "partition and go on without it. 0 is never.",
    )
    drain_timeout: float = Field(
        60, ge=0, description="Seconds that streams get to finish after SIGTERM."
    )
    shard_timeout: float = Field(
        6,
        ge=1,
        description="Seconds without a heartbeat before a shard counts as frozen. While a "
        "step waits for it, a third of that is enough, but no less than 1.5.",
    )
    trace_steps: float = Field(0.01, ge=0, le=1, description="The share of steps to trace.")

    @property
    def request_memory_bytes(self) -> int:
        return int((self.max_request_memory or max(1, self.max_waiting / 4096)) * 2**30)

    @property
    def shrink_patience(self) -> float:
        """For how long a supervisor should put up with a rank that cannot start."""
        return self.shrink_after and self.shrink_after + self.recovery_timeout
