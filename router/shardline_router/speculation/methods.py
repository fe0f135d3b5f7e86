"""The one place that knows which methods of drafting there are."""

from shardline_router.speculation.config import SpeculativeConfig
from shardline_router.speculation.interface import Method
from shardline_router.speculation.ngram import Ngram
from shardline_router.speculation.on_shards import OnShards


def method_of(config: SpeculativeConfig | None) -> Method | None:
    if config is None:
        return None
    if config.method == "ngram":
        return Ngram(config.depth, config.prompt_lookup_min)
    return OnShards(config.depth, catches_up=config.method == "draft_model")
