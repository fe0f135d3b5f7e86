"""Queues one step on the device: draft, run the model, score, sample. It never waits for it."""

import gc
from collections.abc import Callable, Mapping
from dataclasses import dataclass

from torch import Tensor

from shardline_protos import rank_among
from shardline_protos import wire_pb2 as wire
from shardline_shard.collectives.interface import Collective
from shardline_shard.devices.interface import Device
from shardline_shard.models.interface import Model
from shardline_shard.runner.caches import CacheLayout, Counts, Pool
from shardline_shard.runner.drafting import Drafted, Drafting
from shardline_shard.runner.forward import Forward, Pass
from shardline_shard.runner.rollback import Rollback
from shardline_shard.runner.rows import RowTable
from shardline_shard.runner.sampler import Sampled, Sampler
from shardline_shard.runner.scoring import PromptScorer, Scores
from shardline_shard.runner.stopwatch import Stopwatch
from shardline_shard.runner.swap import Swap

LateMasks = Callable[[], Mapping[int, bytes]]
OnDrafts = Callable[[Drafted], None]


@dataclass
class Launched:
    """A step on its way through the device."""

    step: wire.Step
    stopwatch: Stopwatch
    done: Callable[[], bool]
    prompt_scores: Scores | None
    sampled: Sampled | None

    def result(self) -> wire.StepResult:
        """Only once it is done."""
        result = wire.StepResult(number=self.step.number, counts=[0] * len(self.step.rows))
        if self.prompt_scores:
            self.prompt_scores.add_to(result)
        if self.sampled:
            self.sampled.add_to(result)
        return result


class Runner:
    def __init__(
        self,
        model: Model,
        layout: CacheLayout,
        device: Device,
        capacity: wire.Capacity,
        eager: bool,
        drafter: Model | None = None,
    ) -> None:
        self.model, self.layout, self.capacity, self.drafter = model, layout, capacity, drafter
        self._rank, self._device = model.rank, device
        self._eager, self._recorded = eager, False
        self._stage = model.context.stage
        self._carried = model.carried if capacity.stages else None
        vocabulary = model.output.partition.total if self._stage.is_last else None
        self._rows = RowTable(capacity, device, vocabulary)
        self._pages = layout.allocate(Counts(capacity.pages + 1, max(capacity.states, 1)))
        self._bind_pages()
        self._swap: Swap | None = None
        self._sampler = Sampler(model, device, self._rows, self._rows.lengths, capacity.draws)
        self._score_prompts = PromptScorer(model, device, self._rows.tokens)
        self.drafter_fingerprint = ""  # which every stage knows, though only the last has a drafter
        self._types = " ".join(map(str, model.context.weights.precision))

    @property
    def weights(self) -> list[str]:
        """Digests of what a page depends on besides tokens: the model, then each adapter."""
        checkpoint, adapters, *_ = self.model.context.weights.source
        base = f"{checkpoint.fingerprint} {self._types} {self._rank.place.type}"
        if self.drafter_fingerprint:  # Its layers are in the same pages.
            base += f" with {self.drafter_fingerprint}"
        return [base, *(adapter.checkpoint.fingerprint for adapter in adapters)]

    @property
    def partition(self) -> wire.Rank:
        stage, rank = self._stage, self._rank
        return rank_among(
            stage.number * rank.size + rank.index, stage.stages * rank.size, stage.stages
        )

    @property
    def padding(self) -> str:
        """The flags that decide what steps are padded to, where they are."""
        rows, tokens = self.capacity.rows, self.capacity.step_tokens
        sizes = f"--max-num-seqs {rows} --max-num-batched-tokens {tokens}"
        return "" if not self._device.pads else "--enforce-eager" if self._eager else sizes

    @property
    def collective(self) -> Collective:
        return self._rank.collective

    def join(self, collective: Collective) -> None:
        """Swaps the collective. Rows and pages need no clearing: the router says what they hold."""
        if self._rank.size > 1:  # First, since NCCL's abort waits for the graphs to go.
            self._forward.forget_recordings()
            self._sampler.forget_recordings()
            if self._drafting:
                self._drafting.forget_recordings()
            self._recorded = False
            gc.collect()  # A capture that failed may be held by the cycle in its traceback.
        self._rank.collective.close()
        self._rank.collective = collective

    def use_memory(self, pages: Pool | None, slots: Pool, capacity: wire.Capacity) -> None:
        """Takes a swap space, and perhaps other pages for its own. They include the spare one."""
        self.capacity = capacity
        if pages is not None:
            self._rows.pad_with(capacity.pages)
            self._pages, self._recorded = self._pages | pages, False
            self._bind_pages()
        self._swap = Swap(self.model, self._device, self._pages, slots)

    def record_ahead(self, on_progress: Callable[[float], None]) -> None:
        if not (self._eager or self._recorded) and self.collective.recordable:
            self._forward.record_ahead(on_progress)
            if self._stage.is_last:
                self._sampler.record_ahead(lambda: on_progress(1))
            if self._drafting and self.drafter and self.drafter.recordable:
                self._drafting.record_ahead(lambda: on_progress(1))
            self._recorded = True

    def launch(
        self, step: wire.Step, late_masks: LateMasks = dict, on_drafts: OnDrafts | None = None
    ) -> Launched:
        """If masks follow the step, `late_masks` is asked for them after the forward pass. If they
        depend on the drafter's drafts, `on_drafts` is given those before it."""
        traced = bool(step.traceparent or step.recorded)
        stopwatch = Stopwatch(self._device, self.collective, traced)
        if self._rollback and step.state_moves:
            self._rollback.move(step.state_moves)
        finish_copies = self._swap.start(step) if self._swap else None
        # A step that only copies goes down a pipeline too, so that its result vouches for all.
        carried = None if self._carried is None else self._carried[: sum(step.counts) or 1]
        prompt_scores, sampled = None, None
        if step.rows:
            prompt_scores, sampled = self._compute(step, stopwatch, carried, late_masks, on_drafts)
        elif carried is not None:
            self.collective.receive(carried)
        if finish_copies:
            finish_copies()
        if carried is not None:
            self.collective.send(carried)
        stopwatch.stop()
        return Launched(step, stopwatch, self._device.fence(), prompt_scores, sampled)

    def _compute(
        self,
        step: wire.Step,
        stopwatch: Stopwatch,
        carried: Tensor | None,
        late_masks: LateMasks,
        tell: OnDrafts | None,
    ) -> tuple[Scores | None, Sampled | None]:
        chunks = self._rows.update(step)
        if self._drafting and step.drafting.rows:
            token_ids = self._drafting.draft(step.drafting)
            stopwatch.drafted()
            if tell and step.drafting.reported:
                tell(Drafted(step, token_ids, self._device.fence()))
        # What these do once the step has sampled depends on where the rows stood before it.
        afterwards = [each.start(chunks) for each in (self._rollback, self._drafting) if each]
        forward = self._forward.prepare(chunks)
        if carried is not None:
            self.collective.receive(carried)
        stopwatch.lap()
        hidden = forward()
        stopwatch.lap()
        if not self._stage.is_last:
            return None, None
        prompt_scores = self._score_prompts(hidden, chunks)
        masks = {**step.masks, **late_masks()} if step.masks_follow else step.masks
        sampled = self._sampler(hidden, chunks, masks)
        for finish in filter(None, afterwards):
            finish()
        return prompt_scores, sampled

    def _bind_pages(self) -> None:
        """Makes all that holds their addresses."""
        model, device, rows, capacity = self.model, self._device, self._rows, self.capacity
        caches, own = self.layout.by_layer(self._pages), len(model.cache_specs)
        way = Pass(model, model, caches[:own], rows.tokens, rows.lengths, device.buckets(capacity))
        self._forward = Forward(way, device, rows, capacity)
        self._rollback = (
            Rollback(device, rows, self._pages, bool(capacity.stages))
            if self.layout.recurrent
            else None
        )
        self._drafting = (
            Drafting(self.drafter, caches[own:], device, rows, capacity) if self.drafter else None
        )
