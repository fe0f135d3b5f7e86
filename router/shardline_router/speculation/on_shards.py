"""The router's side of the drafters that are models. All it knows is how well they have done."""

from dataclasses import dataclass

from shardline_router.request import Request
from shardline_router.speculation.acceptance import Acceptance
from shardline_router.speculation.interface import Proposal

_FIRST_CHANCE = 0.8  # high, so that a drafter is tried
_FIRST_OUTPUT_TOKENS = 128
_OUTPUTS_REMEMBERED = 8


class OnShards:
    def __init__(self, depth: int, catches_up: bool) -> None:
        """A draft model `catches_up` only when it is to draft. A head takes in every step."""
        self.depth, self.catches_up = depth, catches_up
        self.output_tokens: float = _FIRST_OUTPUT_TOKENS  # of recent requests, on average
        self._by_greed = {greedy: Acceptance(_FIRST_CHANCE, 1000) for greedy in (False, True)}

    def __call__(self, request: Request) -> "_Drafter":
        everyone = self._by_greed[not request.sampling.temperature]
        return _Drafter(self, request, self.depth, Acceptance(everyone, 32))


@dataclass
class _Drafter:
    method: OnShards
    request: Request
    depth: int
    acceptance: Acceptance

    def propose(self, tokens: list[int], most: int) -> Proposal:
        chances = [self.acceptance.chance] * most
        if not self.method.catches_up:
            return Proposal(chances)
        # An output that is already longer than most is likely to go on for as long again.
        done = len(tokens) - len(self.request.prompt)
        likely = max(round(self.method.output_tokens) - done, done)
        return Proposal(chances, horizon=min(likely, self.request.max_tokens - done))

    def observe(self, drafted: int, accepted: int) -> None:
        self.acceptance.add(accepted, int(accepted < drafted))

    def finish(self, tokens: list[int]) -> None:
        surprise = len(tokens) - len(self.request.prompt) - self.method.output_tokens
        self.method.output_tokens += surprise / _OUTPUTS_REMEMBERED
