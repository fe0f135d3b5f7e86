"""Builds and fills a drafter beside its target. The two share ranks, types and workspace."""

import json
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import cast

import torch

from shardline_protos import wire_pb2 as wire
from shardline_shard.drafters.eagle3 import Eagle3, tap_layers
from shardline_shard.drafters.mtp import Mtp
from shardline_shard.drafters.vocabulary import Remapped
from shardline_shard.errors import StartError
from shardline_shard.layers.caches import CacheSpec, PagedCache, RecurrentState, SharedCache
from shardline_shard.layers.stage import Stage
from shardline_shard.models import TOWERS, architecture_of
from shardline_shard.models.interface import Config, Model, Origin
from shardline_shard.settings import Quantization, ShardSettings
from shardline_shard.weights.checkpoint import Checkpoint, fingerprint_of
from shardline_shard.weights.identity import WeightFile
from shardline_shard.weights.loader import Source, WeightLoader
from shardline_shard.weights.readers import Readers


class DrafterLoading:
    def __init__(self, spec: wire.Drafter, settings: ShardSettings, longest: int) -> None:
        self._method, self._own, self._quantization = spec.method, spec.model, spec.quantization
        if not spec.HasField("model"):
            return
        self._config = Config(**json.loads(spec.model.config_json))
        origin = Origin(spec.model.source, spec.model.revision, settings.trust_remote_code, longest)
        quantization = cast(Quantization, spec.quantization) or None
        with self._named():
            self._readers = Readers(spec.model, self._config, quantization)
            self._family = (
                Eagle3 if spec.method == "eagle3" else architecture_of(self._config, "auto", origin)
            )

    @property
    def is_head(self) -> bool:
        return self._method != "draft_model"

    def fingerprint(self, files: list[WeightFile]) -> str:
        return f"{self._method} {self._quantization} {fingerprint_of(files)}"

    def build(self, target: Model, files: list[WeightFile]) -> Model | None:
        """Before its target is filled or recorded. With no files, its weights are made up.

        Only a pipeline's last stage has one.
        """
        with self._named():
            tapped = tap_layers(target, self._config) if self._method == "eagle3" else None
            if not target.context.stage.is_last:
                return None
            theirs, rank = target.context.weights, target.rank
            checkpoint = (
                theirs.source.checkpoint if self._method == "mtp" else self._open(target, files)
            )
            weights = WeightLoader(Source(checkpoint), rank.kernels, rank.place, theirs.precision)
            context = replace(target.context, weights=weights, stage=Stage())
            if self._method == "mtp":
                return Mtp(context, target)
            if tapped is not None:
                return Eagle3(self._config, context, target, tapped)
            return _fitted(self._family(self._config, context), target)

    def fill(self, drafter: Model, on_progress: Callable[[float], None]) -> None:
        weights, towers = drafter.context.weights, hasattr(drafter.config, "wrapper_type") * TOWERS
        with self._named():
            weights.fill(weights.source, f"{drafter.ignorable}|{towers}", on_progress)

    def _open(self, target: Model, files: list[WeightFile]) -> Checkpoint:
        family, place = self._family, (target.rank.kernels, target.rank.place)
        if files:
            return self._readers.stored(files, family.prefix, family.arrange, *place)
        wanted = target.context.weights.precision.matrices
        return self._readers.made_up(
            wanted or getattr(torch, self._config.dtype or "float32"), *place
        )

    @contextmanager
    def _named(self) -> Iterator[None]:
        try:
            yield
        except StartError as error:
            which = self._own.source and f" the drafter {self._own.source}:"
            raise StartError(f"--speculative-config:{which} {error}") from None


def cache_specs(drafter: Model, first_layer: int) -> list[CacheSpec]:
    """Its layers follow its target's, in the same pages. None gives up those behind its window,
    since a draft model may go back over a whole sequence."""

    def placed(spec: CacheSpec) -> CacheSpec:
        if isinstance(spec, SharedCache):
            return SharedCache(first_layer + spec.layer)
        return PagedCache(spec.entry) if isinstance(spec, PagedCache) else spec

    return [*map(placed, drafter.cache_specs)]


def _fitted(drafter: Model, target: Model) -> Model:
    if any(isinstance(spec, RecurrentState) for spec in drafter.cache_specs):
        raise StartError("a draft model cannot have recurrent layers; use mtp or ngram")
    own, vocabulary = drafter.output.partition.total, target.output.partition.total
    if own != vocabulary:  # Models of one family pad the same tokens to different numbers.
        shared = torch.arange(min(own, vocabulary), device=drafter.rank.place)
        drafter.output = Remapped(drafter.context, drafter.output, shared, vocabulary)
    return drafter
