"""The real scheduler and runner joined in one process, with no sockets between them."""

import asyncio
import functools
import json
import threading
from collections import defaultdict
from dataclasses import replace

from shardline import SamplingParams
from shardline_protos import inference_pb2 as api
from shardline_protos import wire_pb2 as wire
from shardline_router.api.validation import build_request
from shardline_router.masks import forced_tokens, look_ahead, next_masks
from shardline_router.model import resolve_model
from shardline_router.scheduling.scheduler import Scheduler
from shardline_router.scheduling.sequence import Sequence
from shardline_router.settings import RouterSettings
from shardline_shard.collectives.rendezvous.epoch import Epoch
from shardline_shard.devices import open_device
from shardline_shard.holdings import Holdings
from shardline_shard.progress import Progress
from shardline_shard.runner.loading import Loading
from shardline_shard.service.kept_cache import KeptCache
from shardline_shard.settings import ShardSettings
from tests.rig.lockstep import Lockstep
from tests.rig.processes import PATIENCE, wait_for
from tests.rig.simulation import TIMING, having_measured


@functools.cache
def served_model(folder, lora=(), speculation="{}"):
    settings = RouterSettings(model=str(folder), lora=lora, speculative_config=speculation)
    return resolve_model(settings)


def load(spec, settings, device):
    rank, holdings = wire.Rank(index=settings.rank, size=settings.tp), Holdings()
    try:
        return Loading(spec, rank, settings, device, Progress(), holdings).finish()
    finally:
        holdings.close()


class LocalEngine:
    def __init__(self, folder, make_device=open_device, ranks=1, lora=(), kept=False, **settings):
        """`lora` has `NAME=PATH`s. Of a larger `tp` than `ranks`, only rank 0 is there.

        A lone rank's cache can be `kept` as a server's is, with a swap space.
        """
        speculation = json.dumps(settings.pop("speculative_config", {}), default=str)
        self.model = served_model(folder, tuple(lora), speculation)
        runners = []
        for rank in reversed(range(ranks)):
            own = ShardSettings(**{"device": "cpu", "tp": ranks, "rank": rank} | settings)
            self.device = make_device(own)
            runners.insert(0, load(self.model.spec, own, self.device))
        self.device.use_threads(1)  # Tiny models gain nothing from more, and tests run two at once.
        self.runner = runners[0]
        if kept:
            self._cache = KeptCache(self.runner, self.device, Holdings(), own)
            self._cache.join(Epoch(wire.Epoch(), wire.Rank(size=1), print, PATIENCE, Progress()))
        else:
            self.runner.capacity.slots = 0
        native = self.device.kernels.__name__.endswith(".cpu")
        self._launch = Lockstep(runners, native).launch if ranks > 1 else self.runner.launch
        for runner in runners:
            runner.record_ahead(lambda _: None)
        scheduler = Scheduler(self.runner.capacity, tuple(self.runner.weights))
        self.scheduler, self.steps = having_measured(scheduler), 0

    def request(self, prompt, grammar=None, **options):
        given = SamplingParams(**{"ignore_eos": True} | options).request(prompt)
        request = asyncio.run(build_request(given, self.model))
        return replace(request, grammar=grammar) if grammar else request

    def generate(self, prompt, **options):
        return self.run([self.request(prompt, **options)])[0]

    def run(self, requests, drafters=()):
        sequences, wholes = [Sequence(r) for r in requests], defaultdict(api.GenerateResponse)
        for sequence, drafter in zip(sequences, drafters, strict=False):
            sequence.drafter = drafter
        for sequence in sequences:
            _find_mask(sequence)
            self.scheduler.add(sequence)
        while self.scheduler.waiting or self.scheduler.running or self.scheduler.in_flight:
            outputs = self.turn()
            for output in outputs:
                whole = wholes[output.sequence]
                whole.token_ids.append(output.token_id)
                whole.logprobs.extend([output.scores] if output.scores else [])
                whole.finish_reason = output.finish_reason
            for sequence in {output.sequence for output in outputs}:
                if not wholes[sequence].finish_reason:
                    _find_mask(sequence)
        for sequence in sequences:
            wholes[sequence].prompt_logprobs.extend(sequence.prompt_scores)
        return [wholes[sequence] for sequence in sequences]

    def turn(self):
        """Runs the oldest step in flight. Its timing is made up, so that depths are repeatable."""
        scheduler, told, lock = self.scheduler, [], threading.Lock()
        while scheduler.plan():
            pass

        @functools.cache
        def late_masks():
            for drafted in told[:1]:
                wait_for(drafted.done, "the device", pause=1e-4)
                scheduler.take_drafts(drafted.message())
            for sequence, drafts in scheduler.unmasked_drafts().items():
                sequence.lookahead = look_ahead(sequence, sequence.mask, drafts)
            return scheduler.masks().masks

        def for_each_rank():
            with lock:
                return late_masks()

        launched = self._launch(scheduler.in_flight[0].encode(), for_each_rank, told.append)
        self.steps += 1
        wait_for(launched.done, "the device", pause=1e-4)
        (result := launched.result()).timing.CopyFrom(TIMING)
        return scheduler.apply(result)


def _find_mask(sequence):
    if sequence.constrained:
        [mask] = next_masks([sequence])
        assert isinstance(mask, bytes), mask
        sequence.mask, sequence.forced = mask, forced_tokens(sequence, mask)
