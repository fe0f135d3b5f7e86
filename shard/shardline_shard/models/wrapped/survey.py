"""Finds out what a model's code asks of attention, and proves that we can serve it.

A step packs the tokens of many sequences into one row, and only attention may look across them. So
the model is run twice, on made-up weights that take no memory: once on a short sequence with its
own attention, and once as a step would run it, out of order and beside a stranger. All must agree.
"""

import sys
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor, nn

from shardline_kernels import Batch, reference
from shardline_protos import PAGE_TOKENS
from shardline_shard.layers.caches import Cache
from shardline_shard.layers.context import Rank
from shardline_shard.models.wrapped.attention import Call, Mask, PagedAttention
from shardline_shard.models.wrapped.skeleton import Linear, Skeleton

_TOKENS = 13
_MOST_COPIED = 1 << 28  # elements, of the weights that every rank must hold whole
_KNOWN_TENSORS = "s_aux", "position_ids", "cache_position"
_RANK = Rank(0, 1, reference, torch.device("cpu"), torch.float32)


@dataclass
class Survey:
    calls: list[Call] = field(default_factory=list)
    active: dict[str, int] = field(default_factory=dict)  # experts for a token, in each stack
    by_token: set[str] = field(default_factory=set)  # matmuls that take one row for each token
    logit_scale: float = 1
    logit_cap: float | None = None


def survey(skeleton: Skeleton, longest: int) -> Survey:
    """For sequences of up to `longest` tokens. Raises an error if it cannot be served."""
    if any(isinstance(module, nn.Conv1d) for module in skeleton.names):
        raise TypeError("it has convolutions or recurrent layers")
    if getattr(skeleton.net.config, "attn_temperature_tuning", False):
        raise TypeError("attn_temperature_tuning goes by a token's place in its batch")
    stated = getattr(skeleton.net.config, "rope_parameters", None) or {}
    for rope in stated, *(each for each in stated.values() if isinstance(each, dict)):
        if rope.get("rope_type") == "longrope":
            _check_short(rope, longest)
    return _Surveyor(skeleton, longest).run()


class _Surveyor:
    def __init__(self, skeleton: Skeleton, longest: int) -> None:
        self._skeleton, self._longest, self._found = skeleton, longest, Survey()
        self._tokens, self._copied = min(_TOKENS, longest), 0
        self._seen: list[tuple[Tensor, ...]] = []  # each call's queries, keys, values and result
        self._random, self._reach = torch.Generator().manual_seed(0), cache(self._reach_of)
        self._mixing = cache(self._new_mixing)
        self._ramp = torch.linspace(-20, 20, skeleton.head.outputs)
        self._ramp[-2:] = torch.tensor([1e-3, 1e9])

        width = skeleton.tokens.embedding_dim
        angles = torch.rand(width, generator=self._random)
        skeleton.replace(skeleton.tokens, lambda ids: ((ids[..., None] + 1) * angles * 9).sin())
        for name, linear in skeleton.linears.items():
            skeleton.replace(linear.module, partial(self._project, name, linear))
        for name, stack in skeleton.stacks.items():
            skeleton.replace(stack.module, partial(self._route, name))
        skeleton.fill_the_rest(self._made_up)

    def run(self) -> Survey:
        skeleton, count, found = self._skeleton, self._tokens, self._found
        ids = torch.randint(skeleton.head.outputs, [count + 1], generator=self._random)
        stop, hidden = skeleton.head.module.forward, list[Tensor]()

        def head(x: Tensor) -> Tensor:
            hidden.append(x.reshape(count, -1))
            return self._ramp.expand(*x.shape[:-1], -1).clone()

        skeleton.replace(skeleton.head.module, head)
        self._fit_logits(skeleton.logits(self._attend_alone, ids[:count], None))
        if not found.calls:
            raise TypeError("it does not use the attention interface")

        skeleton.replace(skeleton.head.module, stop)
        order = torch.randperm(count, generator=self._random)
        positions = torch.cat([order, torch.tensor([self._longest - 1])])
        attend = partial(self._attend_packed, order, iter(self._seen))
        packed = skeleton.hidden(attend, torch.cat([ids[order], ids[count:]]), positions)
        _check_unmoved(packed[:count], hidden[0][order])
        return found

    def _attend_alone(
        self, module: nn.Module, q: Tensor, k: Tensor, v: Tensor, *mask: Any, **options: Any
    ) -> Tensor:
        [mask] = mask or [options.pop("attention_mask")]
        tensors = {name for name, value in options.items() if isinstance(value, Tensor)}
        if unknown := tensors.difference(_KNOWN_TENSORS):
            raise TypeError(f"its attention takes {', '.join(sorted(unknown))}")
        if not isinstance(mask, Mask) or {len(q), len(k)} != {1} or k.shape[2] != self._tokens:
            raise TypeError("it makes masks or keys of its own")
        scale = options.get("scaling") or q.shape[3] ** -0.5
        sizes = q.shape[1], k.shape[1], q.shape[3], v.shape[3]
        call = Call(*sizes, float(scale), options.get("softcap"), *self._reach(mask))
        self._found.calls.append(call)

        allowed = mask.dense(torch.arange(self._tokens), self._tokens)
        bias = torch.zeros(1, 1, *allowed.shape).masked_fill(~allowed, -1e30)
        theirs = sys.modules[type(module).__module__].eager_attention_forward
        for queries in 10 * q, q:  # Only large scores show a cap.
            out: Tensor = theirs(module, queries, k, v, bias, **options)[0]
            if not _close(self._attend_paged(call, queries, k, v, options), out):
                raise TypeError("its attention is not a plain softmax of scaled scores")
        self._seen.append((q.clone(), k.clone(), v.clone(), out.clone()))
        return out

    def _attend_paged(self, call: Call, q: Tensor, k: Tensor, v: Tensor, options: Any) -> Tensor:
        attention, positions = PagedAttention(_RANK, call), torch.arange(self._tokens).int()
        page = attention.cache_spec.entry.allocate(1, reference, _RANK.dtype, _RANK.place)
        table, starts = positions.new_zeros(1, 1), positions.new_tensor([0, self._tokens])
        assert self._tokens <= PAGE_TOKENS
        batch = Batch(positions, positions * 0, table, starts, decode_only=False)
        return attention(q, k, v, Cache(page, batch), options)

    @staticmethod
    def _attend_packed(
        order: Tensor, seen: Iterator[tuple[Tensor, ...]], _: nn.Module, *given: Tensor, **__: Any
    ) -> Tensor:
        *inputs, out = next(seen)
        for packed, alone in zip(given, inputs, strict=False):
            _check_unmoved(packed[:, :, :-1], alone[:, :, order])
        return torch.cat([out[:, order], out[:, :1]], dim=1)

    def _reach_of(self, mask: Mask) -> tuple[int | None, bool]:
        """Its window, and whether that starts afresh at each multiple of its size."""
        longest, keys = self._longest, torch.arange(self._longest)
        unseen = (~mask.allows(*torch.tensor([0, 0]), keys, keys * 0)).nonzero()
        window = int(unseen[0]) if len(unseen) else longest
        queries = torch.tensor([0, 1, window, window + 1, 2 * window, longest // 2, longest])
        queries = queries.clamp(max=longest - 1)
        allowed, ends = mask.dense(queries, longest), queries[:, None]
        for chunked in (False, True) if window else ():
            starts = ends // window * window if chunked else ends - window + 1
            if torch.equal(allowed, (starts <= keys) & (keys <= ends)):
                return window if window < longest else None, chunked
        raise TypeError("its attention is not causal, windowed or chunked")

    def _fit_logits(self, logits: Tensor) -> None:
        """A model may scale what its head gives, and cap it."""
        if logits.shape[1] != self._skeleton.net.config.vocab_size:
            raise TypeError("its logits are not one for each of vocab_size tokens")
        small, large = (logits[0, -2:].double() / self._ramp[-2:]).tolist()
        cap = float(logits[0, -1]) if large < small / 2 else None
        scale = large if cap is None else round(small, 6)
        scaled = self._ramp * scale
        expected = cap * (scaled / cap).tanh() if cap else scaled
        if not torch.allclose(logits, expected.expand_as(logits), rtol=1e-4, atol=1e-5):
            raise TypeError("it does more to its logits than scale and cap them")
        self._found.logit_scale, self._found.logit_cap = scale, cap

    def _project(self, name: str, linear: Linear, x: Tensor) -> Tensor:
        """Each output mixes two inputs."""
        if x.numel() == (self._tokens + 1) * linear.inputs and "expert" not in name.replace(
            "shared_expert", ""
        ):
            self._found.by_token.add(name)
        sources, weights = self._mixing(linear.outputs, linear.inputs)
        return (x[..., sources] * weights).sum(-1)

    def _new_mixing(self, outputs: int, inputs: int) -> tuple[Tensor, Tensor]:
        sources = torch.randint(inputs, (outputs, 2), generator=self._random)
        return sources, 0.7 * torch.randn(outputs, 2, generator=self._random)

    def _route(self, name: str, x: Tensor, choices: Tensor, weights: Tensor) -> Tensor:
        if choices.shape != weights.shape or len(x) not in (self._tokens, self._tokens + 1):
            raise TypeError("it routes its experts in a way of its own")
        self._found.active[name] = choices.shape[1]
        return x * (weights * choices.cos()).sum(1, keepdim=True)

    def _made_up(self, name: str, like: Tensor) -> Tensor:
        if like.ndim > 2 and "experts" in name:
            raise TypeError("its experts are not plain gated MLPs")
        self._copied += like.numel()
        if self._copied > _MOST_COPIED:
            raise TypeError(f"it has large weights, such as {name}, that no matmul of ours takes")
        if not like.is_floating_point():
            raise TypeError(f"it has a table of integers, {name}")
        values = torch.randn(like.shape, generator=self._random)
        return 1 + values / 4 if like.ndim < 2 else values * like.shape[-1] ** -0.5


def _check_short(rope: dict[str, Any], longest: int) -> None:
    """transformers picks LongRoPE's factors by the last position in a whole step."""
    original = rope["original_max_position_embeddings"]
    changes = any(rope.get(f"short_{x}") != rope.get(f"long_{x}") for x in ("factor", "mscale"))
    if changes and longest > original:
        raise TypeError(f"LongRoPE needs --max-model-len {original} or less")


def _close(one: Tensor, other: Tensor) -> bool:
    return bool((one - other).norm() <= 1e-3 * other.norm())


def _check_unmoved(packed: Tensor, alone: Tensor) -> None:
    if not _close(packed, alone):
        raise TypeError("outside attention, a token depends on more than its id and position_ids")
