"""One prompt of an `LLM`'s batch, from its call to its result."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any

from shardline.client import Client
from shardline.errors import RequestError
from shardline.outputs import CompletionOutput, RequestOutput, by_token, completion_output, join
from shardline.sampling_params import Conversation, SamplingParams, token_ids
from shardline_protos import inference_pb2 as api


def complete_prompt(client: Client, prompt: Any, params: SamplingParams) -> RequestOutput:
    text = prompt if isinstance(prompt, str) else None
    tokens = token_ids(prompt) if text is None else client.tokenize(text, params)
    wholes = [join(client.generate(tokens, each)) for each in _choices(params)]
    return _result(text, tokens, wholes, params)


def complete_chat(
    client: Client, messages: Conversation, params: SamplingParams, calls_in_text: bool = False
) -> RequestOutput:
    tokens = client.tokenize(messages, params)
    answer = partial(_answer_with_calls_in_text, client) if calls_in_text else client.chat
    wholes = [join(answer(messages, each)) for each in _choices(params)]
    return _result(client.detokenize(tokens), tokens, wholes, params)


def as_answer(result: RequestOutput, tokenizer: Any, params: SamplingParams) -> RequestOutput:
    """For a chat that was sent as a prompt, so that the server kept its output's first space."""
    given = params.request()
    if given.regex or given.choice or given.grammar:  # which its text must match as it is
        return result

    def stripped(output: CompletionOutput) -> CompletionOutput:
        alone = tokenizer.decode(output.token_ids, skip_special_tokens=params.skip_special_tokens)
        stray = max(0, _leading_spaces(output.text) - _leading_spaces(alone))
        return replace(output, text=output.text[stray:])

    return replace(result, outputs=[*map(stripped, result.outputs)])


def _leading_spaces(text: str) -> int:
    return len(text) - len(text.lstrip(" "))


def _answer_with_calls_in_text(
    client: Client, messages: Conversation, params: SamplingParams
) -> list[api.GenerateResponse]:
    """vLLM leaves calls as the model wrote them, for the script to parse, whatever their format."""
    try:
        whole = join(client.chat(messages, params))
    except RequestError as error:
        is_strict = any(tool.strict for tool in params.request().tools)
        if is_strict or not error.details().startswith("tool_choice"):
            raise
        return list(client.chat(messages, params, tool_choice="none"))
    if whole.tool_calls:
        end = -1 if whole.finish_reason == api.FINISH_REASON_TOOL_CALLS else None
        written = whole.token_ids[whole.usage.reasoning_tokens : end]
        whole.text = client.detokenize(written, params.skip_special_tokens)
        if stop := whole.matched_stop:
            kept = stop if params.include_stop_str_in_output else ""
            whole.text = _cut_at(stop, kept, whole.text, written, client)
    return [whole]


def _cut_at(stop: str, kept: str, text: str, tokens: Sequence[int], client: Client) -> str:
    """`text` is that of the tokens. It may lack special ones that the stop string has."""
    if stop in text:
        return text.rpartition(stop)[0] + kept
    before, found, _ = client.detokenize(tokens).rpartition(stop)
    if not found:  # It began in the thought.
        return text
    while not before.startswith(spelled := client.detokenize(tokens)):
        tokens = tokens[:-1]
    # What is left over is the start of one token, which counts unless that token is hidden.
    shown, left_over = client.detokenize(tokens, True), before[len(spelled) :]
    return shown + (left_over if text.startswith(shown + left_over) else "") + kept


def _choices(params: SamplingParams) -> list[SamplingParams]:
    if params.n < 1:
        raise ValueError(f"n is {params.n}; it must be at least 1")
    return [
        replace(params, n=1, best_of=None, seed=(params.seed or 0) + n) for n in range(params.n)
    ]


def _result(
    text: str | None, tokens: list[int], wholes: list[api.GenerateResponse], params: SamplingParams
) -> RequestOutput:
    first, scored = wholes[0], params.prompt_logprobs is not None
    outputs = [
        completion_output(n, whole, params.stop_token_ids or ()) for n, whole in enumerate(wholes)
    ]
    if not params.detokenize:
        outputs = [replace(output, text="", reasoning=None) for output in outputs]
    return RequestOutput(
        request_id="",
        prompt=text,
        prompt_token_ids=tokens[-first.usage.prompt_tokens :],  # It may have been truncated.
        prompt_logprobs=[None, *map(by_token, first.prompt_logprobs)] if scored else None,
        outputs=outputs,
        num_cached_tokens=first.usage.cached_tokens,
    )
