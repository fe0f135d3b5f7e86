"""Hidden states to tokens. Every rank draws the same ones, so none has to be told."""

from collections.abc import Mapping

import numpy as np
import torch
from torch import Tensor

from shardline_kernels import Biases, Draws, Penalties
from shardline_shard.devices.interface import Device
from shardline_shard.layers.embedding import Output
from shardline_shard.layers.lora import choose_adapters
from shardline_shard.layers.rank import Rank
from shardline_shard.rows import NO_LOGPROBS, Array, RowTable
from shardline_shard.scoring import Scores


class _Options:
    """What does not change for as long as the same sequences draw together, on the device."""

    def __init__(self, rows: Array, table: RowTable, device: Device) -> None:
        self.key = rows.tobytes(), table.admissions
        options = table.options.take(rows)
        self.needs_all_logits = options["needs_all_logits"].any()
        scored = np.flatnonzero(options["logprobs"] != NO_LOGPROBS)
        self.scored_rows, self.alternatives = rows[scored], options["logprobs"][scored]
        *self.sampling, self.adapters, self.scored = device.upload(
            *(options[name] for name in ("temperature", "top_k", "top_p", "min_p")),
            options["seed"].view(np.int64),
            options["adapter"],
            scored,
        )

        self.penalties = self.biases = None
        if len(draws := _indices(options["penalized"])):
            names = "prompt_tokens", "repetition", "presence", "frequency"
            columns = (options[name][draws] for name in names)
            self.penalties = Penalties(*device.upload(draws, rows[draws], *columns))
        if len(draws := _indices(options["biased"])):
            each = [table.biases[row] for row in rows[draws].tolist()]
            entries = np.frombuffer(b"".join(each), each[0].dtype)  # np.concatenate is far slower
            columns = (entries[name] for name in ("token_id", "value", "banned_until"))
            self.biases = Biases(*device.upload(draws.repeat([*map(len, each)]), *columns))


class Sampler:
    def __init__(self, rank: Rank, device: Device, output: Output, table: RowTable) -> None:
        self._rank, self._device, self._output, self._table = rank, device, output, table
        self._options: _Options | None = None

    def __call__(
        self,
        hidden: Tensor,
        places: Array,
        rows: Array,
        positions: Array,
        masks: Mapping[int, bytes],
    ) -> tuple[Tensor, Scores | None]:
        """Draws from `hidden[places]` a token for each row, and writes it there at its position.

        Returns the tokens, and the scores of those that asked. `masks` go by row.
        """
        rank, table, vocabulary = self._rank, self._table, self._output.share.total
        options = self._options
        if not options or options.key != (rows.tobytes(), table.admissions):
            options = self._options = _Options(rows, table, self._device)
        slots = rows.astype(np.int64) * table.tokens.shape[1] + positions
        indices, targets, at = self._device.upload(places, slots, positions)
        every_token_draws = places[-1] < len(places)
        hidden = hidden[: len(places)] if every_token_draws else hidden.index_select(0, indices)
        temperature, top_k, top_p, min_p, seed = options.sampling
        draws = Draws(temperature, top_k, top_p, min_p, seed, at)
        if rank.adapters:
            choose_adapters(rank, options.adapters)

        unadjusted = None
        if options.needs_all_logits or masks:
            logits = self._output.all_logits(hidden)
            if len(options.scored_rows):
                unadjusted = logits.index_select(0, options.scored)
            if options.penalties:
                rank.kernels.penalize(logits, options.penalties, at, table.tokens)
            if options.biases:
                rank.kernels.add_biases(logits, options.biases, at)
            if masks:
                self._apply_masks(logits, rows, masks)
            _, ids = self._best(logits, 0, draws)
        else:
            own = self._output.own_logits(hidden)
            ids = self._best_of_ranks(*self._best(own, self._output.share.start, draws))

        # The next step is already planned, and reads its input here. It must be a valid id even if
        # no logit was finite, or a collective was cut short and left garbage.
        valid = ids.clamp(0, vocabulary - 1)
        table.tokens.put_(targets, valid)
        return ids, None if unadjusted is None else self._score(unadjusted, valid, options)

    def _apply_masks(self, logits: Tensor, rows: Array, masks: Mapping[int, bytes]) -> None:
        size = -(-logits.shape[1] // 8)
        given = {n: masks[row] for n, row in enumerate(rows.tolist()) if row in masks}
        joined = b"".join(mask[:size].ljust(size, b"\0") for mask in given.values())
        draws, bits = self._device.upload(np.int32([*given]), np.frombuffer(joined, np.uint8))
        self._rank.kernels.apply_masks(logits, draws, bits.view(-1, size))

    def _score(self, logits: Tensor, token_ids: Tensor, options: _Options) -> Scores:
        rows, alternatives = options.scored_rows, options.alternatives
        scores = Scores("output", rows, alternatives, logits.shape[1], self._device)
        token_ids = token_ids.index_select(0, options.scored)
        self._rank.kernels.score(logits, token_ids, scores.logprobs, scores.ids)
        scores.download(self._device)
        return scores

    def _best(self, logits: Tensor, first_id: int, draws: Draws) -> tuple[Tensor, Tensor]:
        scores, ids = torch.empty_like(draws.temperature), torch.empty_like(draws.position)
        self._rank.kernels.sample(logits, first_id, draws, scores, ids)
        return scores, ids

    def _best_of_ranks(self, scores: Tensor, ids: Tensor) -> Tensor:
        """Ranks exchange their winners, not their logits. The lowest rank wins a tie."""
        if self._rank.size == 1:
            return ids
        winners = scores.new_empty(len(ids), self._rank.size * 2)
        # float32 holds any token id exactly.
        self._rank.collective.all_gather(torch.stack([scores, ids.float()], dim=1), winners)
        best = winners[:, 0::2].argmax(dim=1, keepdim=True)
        return winners[:, 1::2].gather(1, best).squeeze(1).int()


def _indices(flags: Array) -> Array:
    return np.flatnonzero(flags).astype(np.int32)
