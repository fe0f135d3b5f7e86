"""A stand-in for a group of shards, whose every token depends on all that its pages hold."""

import zlib

from shardline_protos import PAGE_TOKENS
from shardline_protos import inference_pb2 as api
from shardline_protos import wire_pb2 as wire
from shardline_router.request import Request
from shardline_router.scheduling.sequence import Sequence


def capacity(pages=64, rows=8, step_tokens=32, sequence_tokens=4096):
    return wire.Capacity(
        pages=pages, rows=rows, step_tokens=step_tokens, sequence_tokens=sequence_tokens
    )


def sequence(prompt, max_tokens=4, **options):
    return Sequence(
        Request(prompt=list(prompt), max_tokens=max_tokens, sampling=api.Sampling(), **options)
    )


def next_token(context):
    return zlib.crc32(bytes(context)) % 50


def expected_tokens(request, limit):
    tokens = list(request.prompt)
    while len(tokens) < min(limit, len(request.prompt) + request.max_tokens):
        tokens.append(next_token(tokens))
        if tokens[-1] in request.stop_token_ids:
            break
    return tokens


class SimulatedGroup:
    def __init__(self):
        self.rows, self.slots = {}, {}

    def run(self, step):
        for admission in step.admissions:
            self.rows[admission.row] = admission
        for row, index, page in zip(*[iter(step.new_pages)] * 3, strict=True):
            assert index == len(self.rows[row].pages)
            self.rows[row].pages.append(page)

        result = wire.StepResult(number=step.number)
        for index, start, count in zip(step.rows, step.starts, step.counts, strict=True):
            row, end = self.rows[index], start + count
            places = [(row.pages[i // PAGE_TOKENS], i % PAGE_TOKENS) for i in range(end)]
            # A slot holds a digest of its whole prefix, as a real key does.
            digests = [zlib.crc32(bytes(row.token_ids[: i + 1])) for i in range(end)]
            assert [self.slots.get(place) for place in places[:start]] == digests[:start]
            self.slots.update(zip(places[start:], digests[start:], strict=True))
            if row.HasField("prompt_logprobs"):
                for token_id in row.token_ids[start + 1 : min(end + 1, row.prompt_tokens)]:
                    result.scores[index].prompt.add(token_id=token_id)
            result.counts.append(int(end == len(row.token_ids)))
            if end == len(row.token_ids):
                row.token_ids.append(next_token(row.token_ids[:]))
                result.token_ids.append(row.token_ids[-1])
        return result
