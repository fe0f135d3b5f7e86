"""A transformers model with no weights, whose large parts are there to be replaced."""

import re
from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from transformers.integrations import moe
from transformers.pytorch_utils import Conv1D

from shardline_kernels import Activation
from shardline_shard.models.wrapped.attention import IMPLEMENTATION, handler

PREFIX = r"(?:model\.|transformer\.)?(?:language_model\.)?(?:model\.)?"
_ACTIVATIONS: dict[Activation, Callable[[Tensor], Tensor]] = {
    "silu": nn.functional.silu,
    "gelu": nn.functional.gelu,
    "gelu_tanh": nn.GELU("tanh"),
}


class Linear(NamedTuple):
    module: nn.Module
    outputs: int
    inputs: int
    bias: bool
    transposed: bool


class Stack(NamedTuple):
    """Gated experts, in transformers' standard form."""

    module: nn.Module
    experts: int
    hidden: int
    inner: int
    activation: Activation


class Skeleton:
    """Its parts are known by the names that a checkpoint gives them."""

    def __init__(self, kind: Any, config: Any, dtype: torch.dtype, place: torch.device) -> None:
        hook: Any = _without_memory
        with nn.modules.module.register_module_parameter_registration_hook(hook):
            net = kind._from_config(config, dtype=dtype, attn_implementation=IMPLEMENTATION)
        self.net, self._place = net.eval(), place
        self.names = {module: shortened(name) for name, module in net.named_modules()}
        self.tokens = net.get_input_embeddings()
        self.linears = {name: each for m, name in self.names.items() if (each := _as_linear(m))}
        self.stacks = {name: stack for m, name in self.names.items() if (stack := _as_stack(m))}
        self.head_name = self.names.get(net.get_output_embeddings(), "")
        if self.head_name not in self.linears or not isinstance(self.tokens, nn.Embedding):
            raise TypeError("it has no plain embedding and head")
        self.head = self.linears.pop(self.head_name)
        self.tied = self.head.module.weight is self.tokens.weight
        self._replaced: set[nn.Module] = set()
        self.replace(self.head.module, _stop)

    def replace(self, module: nn.Module, forward: Callable[..., Tensor]) -> None:
        """Code may still ask its weights for their type or shape. Their values are NaN."""
        self._replaced.add(module)
        for name, weight in [*module.named_parameters(recurse=False)]:
            nan = torch.full((), torch.nan, dtype=weight.dtype, device=self._place)
            delattr(module, name)
            setattr(module, name, nan.expand(weight.shape))
        if isinstance(module, nn.Embedding) and (kind := type(module)) is not nn.Embedding:
            module.__class__ = type(kind.__name__, (kind, _Lookup), {})  # It may scale the result.
            vars(module)["look_up"] = forward
        else:
            vars(module)["forward"] = forward

    def fill_the_rest(self, make: Callable[[str, Tensor], Tensor]) -> None:
        """`make` gives each stored tensor that is left, from its name and its likeness."""
        stored = {*map(shortened, self.net.state_dict())}
        for module, prefix in self.names.items():
            for attribute, like in [*_tensors_of(module)]:
                name = f"{prefix}.{attribute}".removeprefix(".")
                tensor = make(name, like) if name in stored else like.to(self._place)
                delattr(module, attribute)
                module.register_buffer(attribute, tensor)

    def logits(
        self, attend: Callable[..., Tensor], ids: Tensor, positions: Tensor | None
    ) -> Tensor:
        handler.set(attend)
        with torch.inference_mode():
            result = self.net(
                input_ids=ids.long()[None],
                position_ids=None if positions is None else positions.long()[None],
                # Without one, it would wait for the device to find where each sequence starts.
                attention_mask=torch.ones_like(ids, dtype=torch.bool)[None],
                use_cache=False,
            )
        logits: Tensor = result.logits[0]
        return logits

    def hidden(self, attend: Callable[..., Tensor], ids: Tensor, positions: Tensor) -> Tensor:
        """What its head is given."""
        try:
            self.logits(attend, ids, positions)
        except _ReachedHead as reached:
            return reached.hidden.reshape(len(ids), -1)
        raise TypeError("it never calls its head")


def shortened(name: str) -> str:
    return re.sub(f"^{PREFIX}", "", f"{name}.").removesuffix(".")


class _ReachedHead(BaseException):
    def __init__(self, hidden: Tensor) -> None:
        self.hidden = hidden


def _stop(hidden: Tensor) -> Tensor:
    raise _ReachedHead(hidden)


class _Lookup(nn.Embedding):
    look_up: Callable[[Tensor], Tensor]

    def forward(self, input: Tensor) -> Tensor:
        return self.look_up(input)


def _without_memory(module: nn.Module, name: str, given: nn.Parameter) -> nn.Parameter | None:
    """Buffers, such as RoPE's frequencies, are still computed. Tied weights stay one."""
    return None if given.is_meta else nn.Parameter(given.to("meta"), requires_grad=False)


def _tensors_of(module: nn.Module) -> Iterator[tuple[str, Tensor]]:
    yield from module.named_parameters(recurse=False)
    yield from module.named_buffers(recurse=False, remove_duplicate=False)


def _as_linear(module: Any) -> Linear | None:
    if type(module).forward not in (nn.Linear.forward, Conv1D.forward):
        return None
    transposed = isinstance(module, Conv1D)
    outputs, inputs = (module.weight.T if transposed else module.weight).shape
    return Linear(module, outputs, inputs, module.bias is not None, transposed)


def _as_stack(module: Any) -> Stack | None:
    unusual = "has_bias", "is_transposed", "has_post_expert_norm"
    if getattr(type(module), "_apply_gate", None) is not moe._default_apply_gate:
        return None
    if any(getattr(module, each, False) for each in unusual) or not module.has_gate:
        return None
    (count, hidden, inner), ramp = module.down_proj.shape, torch.linspace(-4, 4, 17)
    with suppress(RuntimeError):  # An activation with weights of its own has none yet.
        for name, known in _ACTIVATIONS.items():
            if torch.allclose(module.act_fn(ramp), known(ramp), atol=1e-6):
                is_plain = len(module.gate_up_proj) == count
                return Stack(module, count, hidden, inner, name) if is_plain else None
    return None
