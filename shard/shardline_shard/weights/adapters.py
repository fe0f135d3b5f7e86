"""PEFT's LoRA adapters: which ones can be served, and each one's two factors of a matrix."""

import json
import logging
import math
import re
from dataclasses import replace
from typing import Any, Literal

import torch
from torch import Tensor

from shardline_protos import wire_pb2 as wire
from shardline_shard.errors import StartError
from shardline_shard.weights.checkpoint import Stored
from shardline_shard.weights.identity import WeightFile
from shardline_shard.weights.partitions import Partition, Slice, whole
from shardline_shard.weights.retrained import Retrained

log = logging.getLogger(__name__)

Role = Literal["projection", "embedding", "output"]

# Settings that are honoured, or that only say how it was trained. Any other must be switched off,
# so that a variant of LoRA that is yet to be invented is refused and not served as a plain one.
_FREE = re.compile(
    r"r|rank_pattern|lora_alpha|alpha_pattern|use_rslora|lora_dropout|fan_in_fan_out|merge_weights"
    r"|(target|exclude)_modules|layers_(to_transform|pattern)|eva_config|ensure_weight_tying"
    r"|megatron_core|qalora_group_size|runtime_config|inference_mode|task_type|peft_version"
    r"|auto_mapping|base_model_name_or_path|revision|modules_to_(save|tie)|trainable_token_indices"
)
# The other initialisations change the base model's weights as well.
_ALLOWED: dict[str, list[object]] = {
    "peft_type": ["LORA"],
    "bias": ["none"],
    "init_lora_weights": [True, "gaussian", "eva", "orthogonal"],
}
_NOT_IN_SLOTS = re.compile(
    r"\.lora_embedding_|^(lm_head|output)\.|\.(kv_b_proj|token_adapter)\.|(?<!lora_[AB])\.weight$"
)
# With a resized table, PEFT saves all that its wrapper holds, and reads none of this back.
_DUPLICATES = r".*\.(original_module|modules_to_save|trainable_tokens_original)(\..*)?"


def adapter_config(spec: wire.Adapter) -> dict[str, Any]:
    config: dict[str, Any] = {"peft_type": "unstated", "r": 8, "lora_alpha": 8}
    config |= json.loads(spec.config_json)
    for key, value in config.items():
        if value and not _FREE.fullmatch(key) and value not in _ALLOWED.get(key, []):
            raise StartError(
                f"the adapter {spec.name!r} has {key} {value!r:.80}, which is not supported"
            )
    return config


class Adapter:
    def __init__(self, spec: wire.Adapter, files: list[WeightFile], prefix: str) -> None:
        self._config, self._title = adapter_config(spec), f"the adapter {spec.name!r}"
        prefix = rf"base_model\.model\.(?:{prefix})?"
        self.checkpoint = Stored(files, prefix, title=self._title)
        if not self.checkpoint.names:
            raise StartError(f"{self._title} has no tensors")
        self.retrained = Retrained(self.checkpoint, self._config, self._title)

    def check_all_read(self, skipped: list[str], ignorable: str) -> None:
        self.checkpoint.skip(skipped)
        try:
            self.checkpoint.check_all_read(f"{ignorable}|{_DUPLICATES}")
        except StartError as error:
            if not self._config.get("modules_to_save"):
                raise
            raise StartError(
                f"{error}; modules_to_save may have only the embedding, the head, and a native "
                "family's norms and projections"
            ) from None

    def check_fits_a_slot(self, most: int) -> None:
        """A spare slot has room only in those projections that keep each adapter apart."""
        for name in sorted(self.checkpoint.names):
            if _NOT_IN_SLOTS.search(name):
                raise StartError(f"{self._title} has {name}, so it can only be loaded with --lora")
            if ".lora_A." in name and (rank := sum(self.checkpoint.shape(name)[:1])) > most:
                raise StartError(
                    f"{self._title} has rank {rank}; the limit is {most} (--max-lora-rank)"
                )

    def width(self, name: str, role: Role) -> int:
        """The rank of what it adds to a matrix, or 0. This reads none of the values."""
        down, _ = _factor_names(name, role)
        return sum(self.checkpoint.shape(down)[:1]) if down in self.checkpoint.names else 0

    def factors(self, piece: Slice, role: Role) -> tuple[Tensor, Tensor] | None:
        """It adds `up @ down` to the slice. Returns (down, up), or None if it adds nothing.

        An embedding's inputs are its entries.
        """
        down, up = _factor_names(piece.name, role)
        inputs, outputs = piece.inputs, piece.outputs
        if role == "embedding":
            table = replace(piece, outputs=inputs, inputs=outputs)
            inputs = self._vocabulary(table, down, dimension=-1)
        elif role == "output":
            outputs = self._vocabulary(piece, up, dimension=0)
        if down not in self.checkpoint.names:
            if role == "projection" and self._must_adapt(piece.name):
                raise StartError(f"{self._title} has no tensor {down}, but target_modules has it")
            return None
        module = self.checkpoint.names[down].removeprefix("base_model.model.").split(".lora_")[0]
        width = int(self._setting("r", "rank_pattern", module))
        alpha = self._setting("lora_alpha", "alpha_pattern", module)
        divisor = width**0.5 if self._config.get("use_rslora") else width
        return (
            self.checkpoint.read(down, whole(width), inputs).to(torch.float32, copy=True),
            self.checkpoint.read(up, outputs, whole(width)).float() * (alpha / divisor),
        )

    def _must_adapt(self, module: str) -> bool:
        """By a plain list of targets. With a pattern or exceptions, the tensors alone decide."""
        targets = self._config.get("target_modules")
        exceptions = map(self._config.get, ["exclude_modules", "layers_to_transform"])
        is_plain = isinstance(targets, list) and all(each in (None, []) for each in exceptions)
        if not is_plain or self.retrained.copy_of(module):
            return False
        return f".{module}".endswith(tuple(f".{target}" for target in targets or []))

    def _vocabulary(self, table: Slice, factor: str, dimension: int) -> Partition:
        """The rank's entries of a table. Appended ones have no place in the served tokenizer."""
        names, entries = self.checkpoint.names, table.outputs
        copy = self.retrained.copy_of(table.name)
        sizes = self.checkpoint.shape(copy)[:1] if copy else []
        sizes += [self.checkpoint.shape(factor)[dimension]] if factor in names else []
        entries = replace(entries, total=max([entries.total, *sizes]))
        if (added := entries.total - table.outputs.total) and entries.start == 0:
            log.warning(
                "%s adds %d tokens to %s; they will never be read or written",
                self._title,
                added,
                table.name,
            )
        return entries

    def _setting(self, key: str, exceptions: str, module: str) -> float:
        try:
            patterns = dict(self._config.get(exceptions) or {}).items()
            matches = [value for p, value in patterns if re.fullmatch(rf"(.*\.)?({p})", module)]
        except (TypeError, ValueError, re.error) as error:
            raise StartError(f"{self._title} has an invalid {exceptions}: {error}") from None
        value = matches[0] if matches else self._config[key]
        if not isinstance(value, int | float) or not 0 < value < math.inf:
            raise StartError(f"{self._title} has {key} {value!r}; it must be a positive number")
        return value


def _factor_names(name: str, role: Role) -> tuple[str, str]:
    pattern = "{}.lora_embedding_{}" if role == "embedding" else "{}.lora_{}.weight"
    return pattern.format(name, "A"), pattern.format(name, "B")
