"""The requests. Their code and prose come from this Python's own library and language reference."""

import colorsys
import fnmatch
import inspect
import re
import shlex
from pydoc_data.topics import topics
from typing import NamedTuple

EDIT_TOKENS, STREAM_TOKENS = 320, 64
ONLY_CODE = "Reply with only the code."


class Request(NamedTuple):
    message: str
    max_tokens: int  # It may end sooner. Text forced past its end repeats, which flatters n-grams.
    temperature: float = 0
    seed: int = 0


def prose(topic, words):
    """The first whole sentences of a topic's plain paragraphs that reach so many words."""
    paragraphs = [each for each in topics[topic].split("\n\n") if re.match(r"[A-Z].*\n\w", each)]
    text = " ".join(" ".join(paragraphs).split())
    return re.match(rf"(\S+ ){{{words - 1}}}.*?(\.(?= )|$)", text)[0]


def code_of(function):
    return f"```python\n{inspect.getsource(function)}```"


def renaming(function, name):
    instruction = f"Rewrite this function with the new name `{name}`. {ONLY_CODE}"
    return Request(f"{instruction}\n\n{code_of(function)}", EDIT_TOKENS)


def documenting(function):
    instruction = f"Add a one-line docstring to this function. {ONLY_CODE}"
    return Request(f"{code_of(function)}\n\n{instruction}", EDIT_TOKENS)


def correction(topic):
    words = prose(topic, 60).split()
    for index in [index for index, word in enumerate(words) if len(word) > 6][1::4]:
        word = words[index]
        words[index] = word[:2] + word[3] + word[2] + word[4:]
    instruction = "Correct the spelling mistakes in this text, and change nothing else."
    return Request(f"{instruction}\n\n{' '.join(words)}", EDIT_TOKENS)


def summary(topic):
    return Request(f"{prose(topic, 120)}\n\nSummarize the text above in two sentences.", 64)


def free_writing(*messages):
    return [Request(text, 80, temperature=1, seed=seed) for seed, text in enumerate(messages, 1)]


# Edits that the 360M does make. Asked for most others, it returns the code unchanged.
EDITS = [
    renaming(shlex.quote, "shell_escape"),
    correction("objects"),
    renaming(fnmatch.filter, "select_names"),
    correction("exceptions"),
    documenting(colorsys.rgb_to_hsv),
]
SUMMARIES = [*map(summary, ["execmodel", "debugger", "specialnames"])]
WRITING = free_writing(
    "Write a story about a lighthouse keeper who finds a letter in a bottle.",
    "I have a free weekend and little money. What could I do with it?",
    "Explain to a child why the sky is blue.",
    "Write an email that invites my neighbours to a street party.",
    "What should I know before I adopt a dog?",
    "Describe a market in a port city, early in the morning.",
    "Is it better to learn the piano or the guitar first?",
    "Write a poem about the first snow of the year.",
)
MIX = [*EDITS, *SUMMARIES, *WRITING]

# Each is a list of turns, and the requests of one turn are sent at once.
WORKLOADS = {
    "editing": [[request] for request in EDITS],
    "summaries": [[request] for request in SUMMARIES],
    "writing": [[request] for request in WRITING[:4]],
    "streams": [[request._replace(max_tokens=STREAM_TOKENS) for request in MIX]],
}
TITLES = {
    "editing": "Editing, greedy",
    "summaries": "Summaries, greedy",
    "writing": "Writing, temperature 1",
    "streams": f"{len(MIX)} streams, mixed",
}


def warm_up(streams):
    """One turn that shares no text with those above."""
    return [Request(f"What happened in the year {1900 + 7 * n}?", 32) for n in range(streams)]
