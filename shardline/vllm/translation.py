"""Turns vLLM's flags into the settings of `serve`, and notes on those that are not needed."""

import json
import os
from collections import defaultdict
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from shardline.settings import ServeSettings, describe
from shardline.vllm.errors import FlagError, UnsupportedError
from shardline.vllm.flags import FLAGS, GUARDS, OBJECTS, Given
from shardline.vllm.values import check_unicode, json_object, size
from shardline_protos import PAGE_TOKENS
from shardline_router.speculation.config import METHODS

_RENAMED = {
    "port": "http_port",
    "grpc-port": "port",
    "tensor-parallel-size": "tp",
    "data-parallel-size": "replicas",
    "device-memory-utilization": "gpu_memory_utilization",
    "kv-offloading-size": "swap_space",
    "ssl-certfile": "tls_cert",
    "ssl-keyfile": "tls_key",
    "shutdown-timeout": "drain_timeout",
    "max-num-queued-reqs": "max_waiting",
}
_OPPOSITES = {
    "disable-uvicorn-access-log": "access_log",
    "disable-prefix-caching": "enable_prefix_caching",
}
_SPECULATIVE = {  # Each is a key of --speculative-config.
    "spec-method": "method",
    "spec-model": "model",
    "speculative-model": "model",
    "spec-tokens": "num_speculative_tokens",
    "num-speculative-tokens": "num_speculative_tokens",
    "ngram-prompt-lookup-min": "prompt_lookup_min",
}
# vLLM's methods that are missing here. Serving without one changes only speed.
_OTHER_METHODS = ["eagle", "medusa", "mlp_speculator", "suffix", "dflash", "dspark"]
_VARIABLES = {"download-dir": "HF_HUB_CACHE", "hf-token": "HF_TOKEN"}
# By setting, and then by our word. Under None are those that leave the choice to the checkpoint.
_SYNONYMS: dict[str, dict[str | None, str]] = {
    "dtype": {"float16": "half", "float32": "float"},
    "kv_cache_dtype": {"fp8": "fp8_e4m3", "auto": "bfloat16"},
    "model_impl": {"native": "vllm"},
    "max_model_len": {None: "auto -1"},
    "log_level": {"error": "critical"},
    "load_format": {
        "auto": "hf safetensors pt npcache gguf mistral fastsafetensors instanttensor "
        "runai_streamer"
    },
    "quantization": {
        "awq": "awq_marlin auto_awq",
        "gptq": "gptq_marlin auto_gptq marlin",
        "modelopt": "modelopt_fp4",
        "fp8": "fp8_per_channel",
        "int8": "int8_per_channel_weight_only",
        None: "moe_wna16 mxfp4 gpt_oss_mxfp4",
    },
}
_CHOICES = *_SYNONYMS, "device"
_BUDGETS = "max_num_seqs", "max_num_batched_tokens"
_EMPTY: tuple[object, ...] = "{}", {}, []


class Translation:
    """`settings` to serve with, `variables` for their environment, and `notes` to log."""

    def __init__(self, given: Given, defaults: Mapping[str, Any]) -> None:
        self.variables: dict[str, str] = {}
        self.notes: list[str] = []
        self._values = dict(defaults)
        self._sources: dict[str, str] = {}  # the flag behind each setting, for errors
        # To vLLM, these are ways to leave a flag unset.
        self._given = {n: v for n, v in given.items() if n in GUARDS or v not in (None, "None", "")}

        self._sort_out()
        if "kv-offloading-size" in self._given and "swap-space" in self._given:
            del self._given["swap-space"]  # Only the other sizes vLLM's cache in host memory.
            self._overridden("swap-space", "kv-offloading-size")
        for name, value in self._given.items():
            self._honour(name, value)
        self._scale_rope()
        self._speculate()
        self._secure()
        if self._given.get("grpc") and "grpc-port" not in self._given:
            self._set("port", self._values["http_port"], "port")
            self._values["http_port"] = 0
        self.settings = self._place_ranks(self._validated())
        if folder := self.variables.get("HF_HUB_CACHE"):
            _make_folder(folder)

    def _sort_out(self) -> None:
        """Refuses every flag at once, so that nobody has to find them one by one."""
        not_needed, refusals = defaultdict(list), {}
        for name, value in self._given.items():
            flag = FLAGS[name]
            if flag.usual and str(value) not in flag.usual:
                refusals[name] = f"{flag} {value!s:.80} is not supported: {flag.reason}"
            elif flag.fate == "refused" and (flag.usual or value is False or value in _EMPTY):
                not_needed["it is so already"].append(_as_written(name, value))
            elif flag.fate == "refused":
                refusals[name] = f"{flag} is not supported: {flag.reason}"
            elif flag.fate == "not needed":
                not_needed[flag.reason].append(_as_written(name, value))
        if refusals:
            message = "\n".join(refusals.values())
            missing = [name for name in refusals if FLAGS[name].fate == "refused"]
            raise UnsupportedError(message, missing) if missing else FlagError(message)
        for reason, flags in not_needed.items():
            self._not_needed(", ".join(flags), reason)

    def _not_needed(self, flags: str, reason: str) -> None:
        self.notes.append(f"{flags}: not needed here; {reason}")

    def _overridden(self, loser: str, winner: str) -> None:
        self.notes.append(f"--{loser} is overridden by --{winner}, which sets the same thing here")

    def _honour(self, name: str, value: Any) -> None:
        if name in OBJECTS:
            value = json_object(f"--{name}", value)
        if name in _VARIABLES:
            if str(value).lower() not in ("true", "false"):  # Both leave this machine's own.
                self.variables[_VARIABLES[name]] = _for_the_environment(name, str(value))
        elif name in _OPPOSITES:
            self._set(_OPPOSITES[name], not value, name)
        elif name == "api-key":
            if len(value) != 1:
                raise FlagError(f"--api-key takes one key here, and was given {len(value)}")
            self._set("api_key", value[0], name)
        elif name in ("lora", "lora-modules") and "lora-modules" in self._given:
            self._set("lora", self._adapters(), "lora-modules")
        elif name == "num-gpu-blocks-override":
            block = self._count("block-size") if "block-size" in self._given else PAGE_TOKENS
            self._set("kv_cache_tokens", self._count(name) * block, name)
        elif name == "structured-outputs-config":
            self._structure(value)
        elif (setting := _RENAMED.get(name, name.replace("-", "_"))) in ServeSettings.model_fields:
            self._set(setting, self._in_our_words(name, setting, value), name)

    def _set(self, setting: str, value: Any, flag: str) -> None:
        earlier = self._sources.get(setting, flag)
        if earlier != flag and self._values[setting] != value:
            self._overridden(earlier, flag)
        self._values[setting], self._sources[setting] = value, flag

    def _adapters(self) -> list[str]:
        """Those of --lora and of --lora-modules."""
        own = self._given.get("lora", [])
        pairs = [f"{name}={path}" for name, path in own.items()] if isinstance(own, dict) else own
        return [*pairs, *(_adapter(module) for module in self._given["lora-modules"] if module)]

    def _count(self, name: str) -> int:
        if not (text := str(self._given[name])).isdecimal() or len(text) > 18:
            raise FlagError(f"--{name} is {text!r:.80}; it must be a whole number")
        return int(text)

    def _in_our_words(self, name: str, setting: str, value: Any) -> Any:
        for ours, theirs in _SYNONYMS.get(setting, {}).items():
            if str(value).lower() in theirs.split():
                if setting != "max_model_len" and ours in ("auto", None):
                    self._not_needed(f"--{name} {value}", "the checkpoint and the device decide it")
                return ours
        if setting in _BUDGETS:
            schema = ServeSettings.model_json_schema()["properties"][setting]
            most, wanted = schema["anyOf"][0]["maximum"], str(size(value))
            if wanted.isdecimal() and float(wanted) > most:
                self.notes.append(f"--{name} is lowered to its limit here, {most:,}")
                return most
        if setting in (*_BUDGETS, "max_model_len", "kv_cache_tokens"):
            return size(value)
        return value.lower() if setting in _CHOICES and isinstance(value, str) else value

    def _structure(self, config: dict[str, Any]) -> None:
        if parser := config.pop("reasoning_parser", None):
            self._set("reasoning_parser", parser, "structured-outputs-config.reasoning_parser")
        for field, value in config.items():
            flag = f"--structured-outputs-config.{field}"
            if value and field not in ("backend", "disable_fallback"):
                raise FlagError(f"{flag} is not supported: grammars have no such setting")
            self._not_needed(flag, FLAGS["guided-decoding-backend"].reason)

    def _scale_rope(self) -> None:
        for name in "rope-scaling", "rope-theta":
            if (value := self._given.get(name)) is None:
                continue
            overrides = json_object("--hf-overrides", self._values.get("hf_overrides", {}))
            try:
                value = json.loads(value) if isinstance(value, str) else value
            except (ValueError, RecursionError):
                raise FlagError(f"--{name} is {value!r:.80}; it must be a number") from None
            if overrides.get(field := name.replace("-", "_"), value) != value:
                self._overridden(f"hf-overrides.{field}", name)
            self._values["hf_overrides"] = json_object(f"--{name}", overrides | {field: value})

    def _speculate(self) -> None:
        config = json_object("--speculative-config", self._values.get("speculative_config", {}))
        for name, key in _SPECULATIVE.items():
            if name in self._given:
                config[key] = (
                    self._count(name) if key.startswith(("num", "prompt")) else self._given[name]
                )
        if (method := config.get("method")) in _OTHER_METHODS:
            self.notes.append(
                f"--speculative-config: {method} is missing here, so the model is served without "
                f"it; these are: {', '.join(METHODS)}"
            )
            config = {}
        self._values["speculative_config"] = config

    def _secure(self) -> None:
        if "ssl-certfile" in self._given and not self._values.get("tls_key"):  # One file has both.
            self._values["tls_key"] = self._values["tls_cert"]
        authorities = self._given.get("ssl-ca-certs")
        demand = str(self._given.get("ssl-cert-reqs", 0))
        if demand not in ("0", "2"):
            raise FlagError(
                f"--ssl-cert-reqs {demand:.80} is not supported: a client's certificate is either "
                "not asked for (0) or required (2)"
            )
        if demand == "2" and not authorities:
            raise FlagError("--ssl-cert-reqs 2 needs --ssl-ca-certs")
        if demand == "2":
            self._set("tls_client_ca", authorities, "ssl-ca-certs")
        elif authorities:
            self._not_needed("--ssl-ca-certs", "only --ssl-cert-reqs 2 checks clients")

    def _validated(self) -> ServeSettings:
        try:
            settings = ServeSettings.model_validate(self._values)
        except ValidationError as error:
            setting, fault = describe(error)
            raise FlagError(f"{self._flag_for(setting)} {fault}") from None
        for setting, value in self._values.items():
            check_unicode(self._flag_for(setting), value)
        return settings

    def _flag_for(self, setting: str) -> str:
        return f"--{self._sources.get(setting, setting.replace('_', '-'))}"

    def _place_ranks(self, settings: ServeSettings) -> ServeSettings:
        local = "data-parallel-size-local"
        if local in self._given and self._count(local) != settings.replicas:
            raise FlagError(f"--{local} must equal --data-parallel-size: {FLAGS['nnodes'].reason}")
        if not self._given.get("enable-expert-parallel"):
            return settings
        if settings.replicas == 1:
            self._not_needed("--enable-expert-parallel", "a group's ranks divide the experts")
            return settings
        # vLLM then spreads one copy of the experts over them all. A copy in each might not fit.
        ranks = settings.replicas * settings.tp
        size = ranks * settings.pipeline_parallel_size
        self.notes.append(f"--enable-expert-parallel: all {size} ranks form one group")
        return settings.model_copy(update={"tp": ranks, "replicas": 1})


def _as_written(name: str, value: Any) -> str:
    return f"--no-{name}" if value is False else f"--{name}"


def _for_the_environment(name: str, value: str) -> str:
    try:
        return os.fsdecode(os.fsencode(value))
    except UnicodeError:
        raise FlagError(f"--{name} is not valid UTF-8") from None


def _make_folder(folder: str) -> None:
    try:
        Path(folder).expanduser().mkdir(parents=True, exist_ok=True)
    except (OSError, RuntimeError) as error:  # The second is for an unknown ~user.
        reason = getattr(error, "strerror", error)
        raise FlagError(f"cannot use {folder} (--download-dir): {reason}") from None


def _adapter(module: object) -> str:
    """As NAME=PATH, from that or from JSON."""
    if isinstance(module, str) and not module.lstrip().startswith("{"):
        return module
    fields = json_object("--lora-modules", module)
    name, path = fields.get("name"), fields.get("path")
    if not (isinstance(name, str) and isinstance(path, str)) or "=" in name:
        raise FlagError("--lora-modules needs a path for each adapter, and a name without `=`")
    return f"{name}={path}"
