"""Made-up steps that between them call every kernel, and take the most memory that any step can."""

from collections.abc import Iterator

from shardline_protos import wire_pb2 as wire
from shardline_protos.inference_pb2 import Sampling


def warm_up_steps(capacity: wire.Capacity, drafts: bool) -> Iterator[wire.Step]:
    """All of their sequences write to page 0, so they need no real cache. `drafts` says whether
    there is a drafter."""
    longest = capacity.sequence_tokens - 1
    rows = min(capacity.rows, capacity.step_tokens)
    costly = Sampling(temperature=1, top_k=2, top_p=0.5, repetition_penalty=2)
    plain = Sampling(top_p=1, repetition_penalty=1)

    # Every row samples, one from the longest history, and prompts take the rest of the budget.
    zero = bytes(4)  # as a token id, and as a value
    step = wire.Step(biases={0: wire.Bias(token_ids=zero, values=zero, banned_token_ids=zero)})
    spare = capacity.step_tokens - rows
    counts = []
    for _ in range(rows):
        counts.append(min(1 + spare, longest))
        spare -= counts[-1] - 1
    for row, count in enumerate(sorted(counts)):
        start = longest - count if row == 0 else 0
        admission = _add(step, row, start, count, costly)
        admission.logprobs = admission.prompt_logprobs = 1
        admission.bias = 0
        step.masks[row] = b"\xff"
    if drafts:  # It catches up on as much as it can at once.
        most = min(longest, capacity.step_tokens)
        step.drafting.MergeFrom(wire.Drafting(rows=[0], unseen=[most], counts=[most], depths=[0]))
    yield step

    for count in (min(2, longest, capacity.step_tokens), 1):
        step = wire.Step()
        _add(step, 0, 0, count, plain)
        yield step

    if longest > 2 and capacity.draws > 1:  # That last row goes on, with a draft.
        step = wire.Step(rows=[0], counts=[2], draws=[2], states=[0, 0], draft_states=[0])
        step.state_moves[:] = 0, 0
        if drafts:
            step.drafting.MergeFrom(wire.Drafting(rows=[0], unseen=[0], counts=[1], depths=[1]))
        else:
            step.draft_token_ids.append(0)
        yield step


def _add(step: wire.Step, row: int, start: int, count: int, sampling: Sampling) -> wire.Admission:
    step.rows.append(row)
    step.draws.append(1)
    step.counts.append(count)
    length = start + count
    return step.admissions.add(
        row=row,
        cached_tokens=start,
        token_ids=[0] * length,
        prompt_tokens=length,
        sampling=sampling,
    )
