"""What a model's generation_config.json says of when to stop and how to sample."""

from typing import Any

from google.protobuf.json_format import ParseDict, ParseError

from shardline_protos.inference_pb2 import Sampling
from shardline_router.checkpoint.repository import Repository
from shardline_router.errors import RequestError, StartError
from shardline_router.limits import check_sampling

_FILE = "generation_config.json"
_NEUTRAL = {"temperature": 1.0, "top_k": 0, "top_p": 1.0, "min_p": 0.0, "repetition_penalty": 1.0}


def end_token_ids(repository: Repository, config: Any, tokenizer: Any) -> frozenset[int]:
    end = _given(repository).get("eos_token_id", getattr(config, "eos_token_id", None))
    ends: list[Any] = end if isinstance(end, list) else [end]
    # These name the end of a document, and only their tokenizer names the end of a turn.
    if hasattr(config, "wrapper_type") or config.model_type.startswith("qwen3_5"):
        ends.append(tokenizer.eos_token_id)
    return frozenset(i for i in ends if i in range(config.vocab_size))


def default_sampling(repository: Repository) -> Sampling:
    given = _given(repository)
    try:
        defaults = {field: given.get(field, neutral) for field, neutral in _NEUTRAL.items()}
        sampling = ParseDict(defaults, Sampling())
        sampling.top_k = max(0, sampling.top_k)  # Some models write -1 for "all".
        check_sampling(sampling)
    except (ParseError, RequestError) as error:
        raise StartError(f"{repository.where(_FILE)} is not valid: {error}") from None
    return sampling


def _given(repository: Repository) -> dict[str, Any]:
    repository.fetch(_FILE)
    return {name: value for name, value in repository.read_json(_FILE).items() if value is not None}
