"""Ways to reshape a conversation's turns, each for some template that would not take them whole."""

import json
import re
from collections.abc import Callable, Iterator
from hashlib import blake2b
from itertools import count, groupby, takewhile
from typing import Any

Turn = dict[str, Any]
Turns = list[Turn]

THOUGHT_KEYS = "reasoning_content", "reasoning", "thinking"


def one_system_turn(turns: Turns) -> Iterator[Turn]:
    if systems := [*takewhile(lambda turn: turn["role"] == "system", turns)]:
        yield systems[0] | {"content": "\n\n".join(turn["content"] for turn in systems)}
    yield from turns[len(systems) :]


def system_in_user_turn(turns: Turns) -> Turns:
    """Mistral Nemo's puts it there itself, but only if the user has the last word."""
    users = [index for index, turn in enumerate(turns) if turn["role"] == "user"]
    if not users or turns[0]["role"] != "system" or turns[-1]["role"] == "user":
        return turns
    system, last = turns[0], users[-1]
    user = turns[last] | {"content": f"{system['content']}\n\n{turns[last]['content']}"}
    return [*turns[1:last], user, *turns[last + 1 :]]


def no_empty_answer(turns: Turns) -> Iterator[Turn]:
    for turn in turns:
        is_empty = turn["role"] == "assistant" and not (turn["content"] or "tool_calls" in turn)
        yield turn | {"content": " "} if is_empty else turn


def answer_after_results(turns: Turns) -> Iterator[Turn]:
    for before, turn in zip([{}, *turns], turns, strict=False):
        if (before.get("role"), turn["role"]) == ("tool", "user"):
            yield {"role": "assistant", "content": " "}
        yield turn


def arguments_as_text(turns: Turns) -> Turns:
    for function in (call["function"] for turn in turns for call in turn.get("tool_calls", ())):
        if not isinstance(function["arguments"], str):
            function["arguments"] = json.dumps(function["arguments"], ensure_ascii=False)
    return turns


def calls_as_text(turns: Turns) -> Turns:
    for turn in turns:
        if calls := [call["function"] for call in turn.pop("tool_calls", ())]:
            turn["content"] += json.dumps(calls, ensure_ascii=False)
    return turns


def text_before_calls(turns: Turns) -> Iterator[Turn]:
    """Gemma 4's would write it after their results, as the end of the model's turn."""
    for turn in turns:
        if turn["content"] and "tool_calls" in turn:
            yield {"role": turn["role"], "content": turn["content"]}
            turn["content"] = ""
        yield turn


def text_in_thought(turns: Turns) -> Turns:
    """gpt-oss's takes only one of the two beside a call."""
    for turn in turns:
        if turn["content"] and "tool_calls" in turn and "reasoning" in turn:
            thought, turn["content"] = f"{turn['reasoning']}\n{turn['content']}", ""
            turn |= dict.fromkeys(THOUGHT_KEYS, thought)
    return turns


def one_call_a_turn(turns: Turns) -> Iterator[Turn]:
    """Parallel calls become a row of rounds, each of a call and its result."""
    pending: Turns = []
    for is_result, group in groupby(turns, lambda turn: turn["role"] == "tool"):
        run = list(group)
        if is_result:
            order = {turn["tool_calls"][0]["id"]: n for n, turn in enumerate(pending)}
            run.sort(key=lambda result: order.get(result.get("tool_call_id"), len(order)))
            for index, result in enumerate(run):
                yield from pending[index : index + 1]
                yield result
            pending = pending[len(run) :]
            continue
        for turn in run:
            yield from pending
            pending = [
                (turn if n == 0 else {"role": turn["role"], "content": ""}) | {"tool_calls": [call]}
                for n, call in enumerate(turn.get("tool_calls", ()))
            ]
            if not pending:
                yield turn
    yield from pending


def short_ids(turns: Turns) -> Turns:
    """Mistral's takes only nine letters and digits."""

    def short(given: str, _: str) -> str:
        fits = re.fullmatch("[a-zA-Z0-9]{9}", given)
        return given if fits else blake2b(given.encode()).hexdigest()[:9]

    return _with_ids(turns, short)


def numbered_ids(turns: Turns) -> Turns:
    """Kimi reads a call's function from its id."""
    numbers = count()
    return _with_ids(turns, lambda _, name: f"functions.{name}:{next(numbers)}")


def _with_ids(turns: Turns, new_id: Callable[[str, str], str]) -> Turns:
    renamed: dict[str, str] = {}
    for turn in turns:
        for call in turn.get("tool_calls", ()):
            given = call["id"]
            call["id"] = renamed[given] = new_id(given, call["function"]["name"])
        if turn["role"] == "tool" and (given := turn.get("tool_call_id", "")) in renamed:
            turn["tool_call_id"] = renamed[given]
    return turns
