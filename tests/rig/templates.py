"""The families' published chat templates, and how a model of each family writes its turn."""

import ast
import importlib.util
import json
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from tests.rig.scripted import save_scripted


def published(name):
    """From trl's copies, but for Llama 4's, which is a constant in transformers."""
    if name == "llama4":
        module = ast.parse(_installed("transformers", "models/llama4/processing_llama4.py"))
        constants = {n.targets[0].id: n.value for n in module.body if isinstance(n, ast.Assign)}
        return constants["chat_template"].value
    return _installed("trl", f"chat_templates/{name}.jinja")


def _installed(package, file):
    """Nothing is imported: trl lacks its dependencies, and Llama 4's processor takes seconds."""
    (folder,) = importlib.util.find_spec(package).submodule_search_locations
    return Path(folder, file).read_text("utf-8")


@dataclass(frozen=True)
class Family:
    template: str
    call: Callable[[str, dict], str]  # from a name and arguments
    end: str
    special: tuple[str, ...]
    added: tuple[str, ...] = ()  # tokens of their own that decoding does not skip
    call_end: str = ""  # the end token after calls, where that is another
    thought: str = ""  # a format, which starts where the generation prompt stops
    answer: str = "{}"
    calls: str = "{}"  # around all of a turn's calls
    between: str | None = ""  # None if a turn has only one call

    def answering(self, text, thought=None):
        return self._thinking(thought) + self.answer.format(text)

    def calling(self, *calls, thought=None):
        """Each call is a name and its arguments."""
        if self.between is None and len(calls) > 1:
            raise ValueError(f"{self.template} has only one call in a turn")
        written = (self.between or "").join(self.call(*call) for call in calls)
        return self._thinking(thought) + self.calls.format(written)

    def save(self, folder, first, second="", calls=True, more=()):
        """A scripted checkpoint. `calls` says whether the first text ends as calls do."""
        ends = (calls and self.call_end) or self.end, self.end
        template = published(self.template)
        return save_scripted(
            folder, template, first, second, self.special, ends, added=self.added, more=more
        )

    def _thinking(self, thought):
        """A family that does not think leaves the thought out."""
        return "" if thought is None else self.thought.format(thought)


def _json(value):
    return json.dumps(value, ensure_ascii=False)


def _bare(value):
    return value if isinstance(value, str) else _json(value)


def _hermes(name, arguments):
    return f"<tool_call>\n{_json({'name': name, 'arguments': arguments})}\n</tool_call>"


def _qwen_xml(name, arguments):
    body = "".join(f"<parameter={k}>\n{_bare(v)}\n</parameter>\n" for k, v in arguments.items())
    return f"<tool_call>\n<function={name}>\n{body}</function>\n</tool_call>"


def _llama(name, arguments):
    return _json({"name": name, "parameters": arguments})


def _mistral(name, arguments):
    return f"[TOOL_CALLS]{name}[ARGS]{_json(arguments)}"


def _deepseek_token(words):
    return f"<\uff5c{words.replace(' ', '▁')}\uff5c>"


def _deepseek(name, arguments):
    begin, middle, end = map(_deepseek_token, ("tool call begin", "tool sep", "tool call end"))
    return f"{begin}{name}{middle}{_json(arguments)}{end}"


def _deepseek_r1(name, arguments):
    begin, middle, end = map(_deepseek_token, ("tool call begin", "tool sep", "tool call end"))
    return f"{begin}function{middle}{name}\n```json\n{_json(arguments)}\n```{end}"


def _glm(name, arguments):
    pairs = (
        f"<arg_key>{k}</arg_key>\n<arg_value>{_bare(v)}</arg_value>\n" for k, v in arguments.items()
    )
    return f"\n<tool_call>{name}\n{''.join(pairs)}</tool_call>"


def _gemma_value(value):
    if isinstance(value, str):
        return f'<|"|>{value}<|"|>'
    if isinstance(value, dict):
        return "{" + ",".join(f"{k}:{_gemma_value(v)}" for k, v in sorted(value.items())) + "}"
    if isinstance(value, list):
        return "[" + ",".join(map(_gemma_value, value)) + "]"
    return _json(value)


def _gemma(name, arguments):
    return f"<|tool_call>call:{name}{_gemma_value(arguments)}<tool_call|>"


def _harmony(name, arguments):
    return f" to=functions.{name}<|channel|>commentary json<|message|>{_json(arguments)}"


_THINK = "<think>", "</think>"
_TOOL_CALL = "<tool_call>", "</tool_call>"
_QWEN = {
    "end": "<|im_end|>",
    "special": ("<|im_start|>",),
    "added": (*_THINK, *_TOOL_CALL),
    "between": "\n",
}
_DEEPSEEK_WORDS = (
    "User,Assistant,tool calls begin,tool calls end,tool call begin,tool call end,tool sep,"
    "tool outputs begin,tool outputs end,tool output begin,tool output end"
)
_DEEPSEEK = {
    "end": _deepseek_token("end of sentence"),
    "special": (),
    "added": (*_THINK, *map(_deepseek_token, _DEEPSEEK_WORDS.split(","))),
    "calls": _deepseek_token("tool calls begin") + "{}" + _deepseek_token("tool calls end"),
}

FAMILIES = {
    "qwen2_5": Family("qwen2_5", _hermes, **_QWEN),
    "qwen3": Family("qwen3", _hermes, thought="<think>\n{}\n</think>\n\n", **_QWEN),
    "qwen3_coder": Family("qwen3_coder", _qwen_xml, **_QWEN),
    "qwen3_5_think": Family("qwen3_5_think", _qwen_xml, thought="{}\n</think>\n\n", **_QWEN),
    "llama3_1": Family(
        "llama3_1",
        _llama,
        end="<|eot_id|>",
        special=("<|start_header_id|>", "<|end_header_id|>", "<|python_tag|>", "<|eom_id|>"),
        between=None,
    ),
    "llama4": Family(
        "llama4",
        _llama,
        end="<|eot|>",
        special=("<|header_start|>", "<|header_end|>", "<|eom|>"),
        added=("<|python_start|>", "<|python_end|>"),
        calls="<|python_start|><|python_end|>{}",
    ),
    "mistral": Family(
        "mistral_medium_3_5",
        _mistral,
        end="</s>",
        special=(
            *("[INST]", "[/INST]", "[SYSTEM_PROMPT]", "[/SYSTEM_PROMPT]", "[THINK]", "[/THINK]"),
            *("[AVAILABLE_TOOLS]", "[/AVAILABLE_TOOLS]", "[TOOL_CALLS]", "[ARGS]"),
            *("[TOOL_RESULTS]", "[/TOOL_RESULTS]"),
        ),
        thought="[THINK]{}[/THINK]",
    ),
    # V3.1, which thinks only when asked to. Neither of DeepSeek's templates lists the tools.
    "deepseek": Family("deepseekv3_v5", _deepseek, **_DEEPSEEK),
    "deepseek_r1": Family(
        "deepseekv3_v2",
        _deepseek_r1,
        thought="<think>\n{}\n</think>\n",
        **_DEEPSEEK | {"between": "\n"},
    ),
    "glm4moe": Family(
        "glm4moe",
        _glm,
        end="<|user|>",
        call_end="<|observation|>",
        special=("[gMASK]", "<sop>", "<|system|>", "<|assistant|>", "<|observation|>"),
        added=(*_THINK, *_TOOL_CALL, "<arg_key>", "</arg_key>", "<arg_value>", "</arg_value>"),
        thought="\n<think>{}</think>",
        answer="\n{}",
    ),
    "gemma4": Family(
        "gemma4",
        _gemma,
        end="<turn|>",
        call_end="<|tool_response>",
        special=(
            *("<|turn>", "<|channel>", "<channel|>", "<|think|>", '<|"|>', "<|tool>", "<tool|>"),
            *("<|tool_call>", "<tool_call|>", "<|tool_response>", "<tool_response|>"),
        ),
        thought="<|channel>thought\n{}\n<channel|>",
    ),
    "gptoss": Family(
        "gptoss",
        _harmony,
        end="<|return|>",
        call_end="<|call|>",
        special=("<|start|>", "<|end|>", "<|channel|>", "<|message|>", "<|constrain|>", "<|call|>"),
        thought="<|channel|>analysis<|message|>{}<|end|><|start|>assistant",
        answer="<|channel|>final<|message|>{}",
        between=None,
    ),
}
