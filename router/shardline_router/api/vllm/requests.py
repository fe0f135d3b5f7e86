"""Translates vLLM's GenerateRequest into ours."""

from typing import Any

from smg_grpc_proto import vllm_engine_pb2 as vllm  # type: ignore[import-untyped]

from shardline_protos import inference_pb2 as api
from shardline_router.api.validation import (
    check_one_for_each_token,
    check_prompt_length,
    check_token_ids,
)
from shardline_router.errors import FieldError
from shardline_router.limits import MAX_N, UNBOUNDED, check_range
from shardline_router.model import ServedModel

_AS_THEY_ARE = {
    "stop",
    "stop_token_ids",
    "ignore_eos",
    "logprobs",
    "prompt_logprobs",
    "truncate_prompt_tokens",
}
_CONSTRAINTS = {"json_schema", "json_object", "regex", "grammar", "choice"}
_COUNTS = {"max_tokens", "min_tokens"}
_SAMPLING = set(api.Sampling.DESCRIPTOR.fields_by_name)
# The first three shape text, and only tokens are sent back. The last is always so here.
_WITHOUT_EFFECT = {
    "skip_special_tokens",
    "spaces_between_special_tokens",
    "include_stop_str_in_output",
    "grammar_from_first_token",
}
_PARAMS = {"n", *_AS_THEY_ARE, *_CONSTRAINTS, *_COUNTS, *_SAMPLING, *_WITHOUT_EFFECT}
_FIELDS = {"request_id", "tokenized", "text", "sampling_params", "stream", "data_parallel_rank"}


def translate(given: vllm.GenerateRequest, model: ServedModel) -> api.GenerateRequest:
    params = given.sampling_params
    _refuse_all_but(_FIELDS, given, "")
    _refuse_all_but(_PARAMS, params, "sampling_params.")
    check_range("data_parallel_rank", given.data_parallel_rank, 0, 0)
    check_range("sampling_params.n", params.n, 0, MAX_N)
    for name in ("logit_bias", "stop_token_ids"):
        check_one_for_each_token(f"sampling_params.{name}", getattr(params, name), model)
    if not params.HasField("truncate_prompt_tokens"):
        check_prompt_length("tokenized.input_ids", given.tokenized.input_ids, model)
    prompt = given.tokenized.input_ids[-model.spec.max_model_len :]
    # vLLM's integers are unsigned, so these may not even fit in ours.
    check_token_ids("tokenized.input_ids", prompt, model)
    check_token_ids("sampling_params.stop_token_ids", params.stop_token_ids, model)

    fields: dict[str, Any] = {}
    for field, value in params.ListFields():
        if field.name in _COUNTS:
            fields[field.name] = min(value, UNBOUNDED)
        elif field.name == "choice":
            if not value.choices:  # which ours could not tell from no constraint
                raise FieldError("sampling_params.choice", "is empty")
            fields["choice"] = value.choices
        elif field.name in _AS_THEY_ARE | _CONSTRAINTS:
            fields[field.name] = value
    return api.GenerateRequest(
        prompt=given.text or None,
        prompt_token_ids=prompt,
        sampling=_sampling(params),
        **fields,
    )


def _sampling(params: vllm.SamplingParams) -> api.Sampling:
    """Sets every field, since the gateway has applied the model's defaults already."""
    return api.Sampling(
        temperature=params.temperature if params.HasField("temperature") else 1,
        top_k=min(params.top_k, UNBOUNDED),
        top_p=params.top_p or 1,  # vLLM's message cannot tell zero from unset.
        min_p=params.min_p,
        seed=params.seed % 2**64 if params.HasField("seed") and params.seed != -1 else None,
        repetition_penalty=params.repetition_penalty or 1,
        presence_penalty=params.presence_penalty,
        frequency_penalty=params.frequency_penalty,
        logit_bias=dict(params.logit_bias),
    )


def _refuse_all_but(honoured: set[str], message: Any, prefix: str) -> None:
    """An allow-list, so that a field that a later release adds is refused and not ignored."""
    for field, _ in message.ListFields():
        if field.name not in honoured:
            raise FieldError(prefix + field.name, "is not supported")
