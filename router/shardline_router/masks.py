"""Which tokens a constrained sequence may draw: next, and after each of some drafts.

All of this runs on the masker's threads. No sequence gets a token until its masks are done, so
nothing that it reads changes meanwhile.
"""

from collections.abc import Iterator
from itertools import islice

from shardline_router.errors import RequestError
from shardline_router.request import Grammar
from shardline_router.scheduling.sequence import Lookahead, Sequence
from shardline_router.text.grammars import advance_together
from shardline_router.text.restriction import DeadEndError


def next_masks(sequences: list[Sequence]) -> list[bytes | RequestError]:
    """First gives each grammar the tokens that have come since its last mask."""
    moves = []
    for sequence in sequences:
        new, grammar = sequence.tokens[sequence.masked_length :], sequence.request.grammar
        sequence.masked_length = len(sequence.tokens)
        if grammar and new:
            for token_id in new[:-1]:
                grammar.advance(token_id)
            moves.append((grammar, new[-1]))
    advance_together(moves)
    return [_mask(each, each.request.grammar, each.tokens) for each in sequences]


def look_ahead(sequence: Sequence, mask: bytes, drafts: list[int]) -> Lookahead:
    """It stops at a draft that is not allowed, since that one is sure to be rejected."""
    trial, masks = _Trial(sequence), list[bytes]()
    for token_id in drafts:
        allowed = token_id >> 3 < len(mask) and mask[token_id >> 3] >> (token_id & 7) & 1
        if not (allowed and (mask := trial.mask_after(token_id))):
            break
        masks.append(mask)
    return Lookahead(drafts, masks)


def forced_tokens(sequence: Sequence, mask: bytes) -> list[int]:
    """Its next tokens, for as long as only one is allowed. They are drafts that cannot be wrong."""

    def each(mask: bytes) -> Iterator[int]:
        trial = _Trial(sequence)
        while (bits := int.from_bytes(mask, "little")).bit_count() == 1:
            yield (token_id := bits.bit_length() - 1)
            mask = trial.mask_after(token_id)

    if sequence.forced or not sequence.drafter:
        return sequence.forced
    return [*islice(each(mask), 2 * sequence.drafter.depth + 1)]


class _Trial:
    """A sequence as it would be with more tokens. Its own grammar stays where it is."""

    def __init__(self, sequence: Sequence) -> None:
        self._sequence = sequence
        self._grammar: Grammar | None = None
        self._tokens: list[int] = []

    def mask_after(self, token_id: int) -> bytes:
        """Empty if that would end it, or leave it no way on."""
        request = self._sequence.request
        if token_id in request.stop_token_ids:
            return b""
        if request.grammar:
            self._grammar = self._grammar or request.grammar.copy()
            self._grammar.advance(token_id)
        if request.restriction:
            self._tokens = self._tokens or self._sequence.tokens[:]
            self._tokens.append(token_id)
        mask = _mask(self._sequence, self._grammar, self._tokens)
        return mask if isinstance(mask, bytes) else b""


def _mask(sequence: Sequence, grammar: Grammar | None, tokens: list[int]) -> bytes | RequestError:
    request, mask = sequence.request, grammar.mask() if grammar else None
    if grammar and grammar.error:
        return RequestError(f"the grammar cannot be enforced further: {grammar.error}")
    try:
        if request.restriction:
            mask = request.restriction.mask(tokens, len(request.prompt), mask)
    except DeadEndError as error:
        return RequestError(str(error))
    assert mask is not None
    return mask
