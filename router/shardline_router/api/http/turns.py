"""A conversation that came as items or blocks, gathered into the turns that templates expect."""

from collections.abc import Iterable, Iterator
from itertools import groupby

from shardline_protos import inference_pb2 as api


def join_turns(pieces: Iterable[api.ChatMessage]) -> Iterator[api.ChatMessage]:
    """Neighbours with one role become one turn, since many templates insist that roles alternate.

    Each tool's result stays a turn of its own.
    """
    for role, neighbours in groupby(pieces, lambda piece: piece.role):
        if role == "tool":
            yield from neighbours
            continue
        run = list(neighbours)
        turn = api.ChatMessage(
            role=role,
            content="\n".join(piece.content for piece in run if piece.content),
            reasoning="\n".join(piece.reasoning for piece in run if piece.reasoning),
            tool_calls=[call for piece in run for call in piece.tool_calls],
        )
        for index, call in enumerate(turn.tool_calls):
            call.index = index
        yield turn
