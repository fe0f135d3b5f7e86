"""Tools on their way from a request to its prompt, and from a stream's tokens to its calls."""

import asyncio
import json
import shutil

import pytest

from shardline import SamplingParams
from shardline.outputs import join
from shardline_protos import inference_pb2 as api
from shardline_router.api.validation import build_request
from shardline_router.errors import RequestError, StartError
from shardline_router.model import resolve_model
from shardline_router.scheduling.scheduler import Output
from shardline_router.settings import RouterSettings
from shardline_router.stream import Stream
from tests.rig.checkpoints import END, byte_level_tokenizer
from tests.router.outputs import calls_of

ARGUMENTS = {"city": 'a "}" \\', "days": [1, {"é": None}]}
A = json.dumps(ARGUMENTS, ensure_ascii=False)
WEATHER = ("weather", ARGUMENTS)
CALL = f'{{"name": "weather", "arguments": {A}}}'
TOOLS = [{"type": "function", "function": {"name": "weather", "description": "Forecasts."}}]
HISTORY = [
    {"role": "user", "content": "Rain?"},
    {
        "role": "assistant",
        "tool_calls": [{"id": "c1", "function": {"name": "weather", "arguments": A}}],
    },
    {"role": "tool", "tool_call_id": "c1", "content": "Yes"},
]
MISTRAL_LIKE = (
    "{{ tools | tojson if tools }}{{ mood }}{% for m in messages %}\n{{ m.content }}"
    "{% for c in m.tool_calls %}[TOOL_CALLS]{{ c.function.arguments.days }}{% endfor %}"
    "{{ m.tool_call_id }}{% endfor %}"
)


def request_for(model, **options):
    return asyncio.run(build_request(SamplingParams(**options).request(messages=HISTORY), model))


def prompt_for(model, **options):
    return asyncio.run(model.tokenizer.decode(request_for(model, **options).prompt, False))


@pytest.fixture
def with_tools(llama, tmp_path):
    """The tiny model, with a template from a Windows editor and a special token for calls."""
    folder, tokenizer = shutil.copytree(llama, tmp_path / "model"), byte_level_tokenizer()
    tokenizer.add_special_tokens({"additional_special_tokens": ["[TOOL_CALLS]"]})
    tokenizer.save_pretrained(folder)
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | {"vocab_size": len(tokenizer)}))
    (tmp_path / "t.jinja").write_text(MISTRAL_LIKE, encoding="utf-8-sig", newline="\r\n")
    return resolve_model(RouterSettings(model=str(folder), chat_template=str(tmp_path / "t.jinja")))


def test_a_template_gets_tools_past_calls_and_variables(with_tools):
    prompt = prompt_for(with_tools, tools=TOOLS, chat_template_kwargs={"mood": "calm"})
    assert prompt.startswith('[{"type": "function", "function": {"name": "weather"')
    assert prompt.endswith("calmRain?[TOOL_CALLS][1, {'é': None}]Yesc1")


def test_auto_finds_a_call_after_a_special_token_and_resumes_in_the_middle_of_it(with_tools):
    output = [*asyncio.run(with_tools.tokenizer.encode(f"Hm[TOOL_CALLS][{CALL}]")), END]

    async def responses(start, end):
        given = SamplingParams(tools=TOOLS, seed=1, max_tokens=500).request(messages=HISTORY)
        given.resume_token_ids.extend(output[:start])
        stream = Stream(await build_request(given, with_tools), with_tools.tokenizer, 1 << 20)
        for token_id in output[start:end]:
            reason = api.FINISH_REASON_STOP if token_id == END else api.FINISH_REASON_UNSPECIFIED
            stream.push(Output(stream.sequence, token_id, None, reason))
            stream.wake()
        return await anext(aiter(stream))

    clean = join([asyncio.run(responses(0, None))])
    assert (clean.text, calls_of(clean)) == ("Hm", [WEATHER])
    assert clean.finish_reason == api.FINISH_REASON_TOOL_CALLS
    for cut in range(1, len(output), 3):
        assert join([asyncio.run(responses(0, cut)), asyncio.run(responses(cut, None))]) == clean


def test_a_template_that_ignores_tools_loses_nothing_silently(llama):
    model = resolve_model(RouterSettings(model=str(llama), tool_call_parser="hermes"))
    with pytest.raises(RequestError, match="the chat template ignores them"):
        request_for(model, tools=TOOLS)
    prompt = prompt_for(model, tools=TOOLS, tool_choice="required")
    assert "Forecasts." in prompt
    assert A in prompt


@pytest.mark.parametrize("template", ["missing.jinja", "{{ unclosed"])
def test_a_bad_template_stops_the_start(llama, template):
    with pytest.raises(StartError, match="--chat-template"):
        resolve_model(RouterSettings(model=str(llama), chat_template=template))
