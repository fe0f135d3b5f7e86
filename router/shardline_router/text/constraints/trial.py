"""The sandbox's process. It tries each grammar in a fork, which dies if that costs too much.

The first line that it reads describes a vocabulary. Each later one is a grammar and the seconds
that it may take, and gets a line in answer. All are JSON.
"""

import ctypes
import json
import os
import re
import resource
import signal
import sys
from typing import Any

from llguidance import LLTokenizer
from llguidance.gbnf_to_lark import any_to_lark

from shardline_router.text.constraints import Unenforceable
from shardline_router.text.constraints.lowering import lower
from shardline_router.text.constraints.matching import explain, new_matcher
from shardline_router.text.constraints.sandbox import MAX_MEMORY

_STACK, _ = resource.getrlimit(resource.RLIMIT_STACK)
_THREAD_STACK = 2 << 20 if _STACK == resource.RLIM_INFINITY else _STACK  # as glibc chooses it
_LIMITS = {
    resource.RLIMIT_DATA: MAX_MEMORY,
    resource.RLIMIT_STACK: _THREAD_STACK * 7 // 8,
    resource.RLIMIT_CORE: 0,
}
# Strings, special tokens, comments and regexes are matched only so that they are passed over.
_LARK = re.compile(
    r'(?P<schema>%json\s*)|"(?:\\.|[^"\\])*"|<[^<>\s]+>|(?://|#).*|/(?:\\.|[^/\\])+/'
)


class _Mallinfo(ctypes.Structure):
    _fields_ = (("counts", ctypes.c_int * 10),)


def main() -> None:
    tokenizer = LLTokenizer(*json.loads(sys.stdin.readline()))
    new_matcher(tokenizer, "start: %json {}")  # llguidance sets itself up once, for every fork.
    for line in sys.stdin:
        if not (child := os.fork()):
            print(json.dumps(_answer(tokenizer, *json.loads(line))), flush=True)
            os._exit(0)
        if os.waitpid(child, 0)[1]:
            print("{}", flush=True)


def _answer(tokenizer: LLTokenizer, grammar: str, seconds: float) -> dict[str, object]:
    for kind, limit in _LIMITS.items():
        resource.setrlimit(kind, (limit, limit))
    signal.setitimer(signal.ITIMER_PROF, seconds)
    try:
        grammar, before = _prepared(grammar), _allocated()
        matcher = new_matcher(tokenizer, grammar)
        matcher.compute_bitmask()
        if matcher.is_error():
            raise Unenforceable(explain(matcher))
        return {"grammar": grammar, "size": _allocated() - before}
    except ValueError as error:
        return {"error": f"{error!s:.500}"}
    finally:
        signal.setitimer(signal.ITIMER_PROF, 0)


def _allocated() -> int:
    mallinfo = ctypes.CDLL(None).mallinfo
    mallinfo.restype = _Mallinfo
    counts = mallinfo().counts
    return int(counts[4] + counts[7])  # the bytes in use: in mappings of their own, and in the heap


def _prepared(grammar: str) -> str:
    """It is GBNF, Lark, or llguidance's list of several."""
    if not grammar.startswith("{"):
        return _with_lowered_schemas(_as_lark(grammar))
    parts = json.loads(grammar)["grammars"]
    lowered = [part | {"lark_grammar": _prepared(part["lark_grammar"])} for part in parts]
    return json.dumps({"grammars": lowered})


def _as_lark(text: str) -> str:
    try:
        return any_to_lark(text)
    except Exception as error:  # The converter has no exception of its own.
        raise Unenforceable(f"it is neither GBNF nor Lark: {error!s:.200}") from None


def _with_lowered_schemas(lark: str) -> str:
    pieces, done = list[str](), 0
    while found := _LARK.search(lark, done):
        pieces.append(lark[done : (done := found.end())])
        if found["schema"]:
            try:
                schema, done = json.JSONDecoder().raw_decode(lark, done)
            except (ValueError, RecursionError) as error:
                raise Unenforceable(f"%json is not followed by JSON: {error!s:.200}") from None
            pieces.append(json.dumps(_lowered(schema)))
    return "".join([*pieces, lark[done:]])


def _lowered(schema: Any) -> Any:
    if not isinstance(schema, dict):
        return schema
    return lower(schema) | {"x-guidance": schema.get("x-guidance", {})}


if __name__ == "__main__":
    main()
