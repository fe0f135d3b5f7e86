"""How far logprobs are from transformers' in float32, beside how far its own bfloat16 is.

Where the kernels round to FP8, so does that bfloat16 run. Both runs are on the CPU, so the bound
owes nothing to the GPU under test.
"""

import json
from contextlib import nullcontext
from typing import NamedTuple

import torch
import transformers
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from tests.rig.checkpoints import VOCABULARY
from tests.rig.oracle import load_reference, reference_logits

GREEDY = {"temperature": 0, "logprobs": 8, "ignore_eos": True}
SCORED = GREEDY | {"prompt_logprobs": 8}
# How many times transformers' error ours may be. The largest of a few hundred errors is noisier.
FACTORS = {"median": 1.5, "max": 2}
FP8, FP8_MAX = torch.float8_e4m3fn, 448


class Accuracy(NamedTuple):
    errors: dict[str, tuple[float, float]]  # by statistic: ours, and transformers'
    is_greedy: bool

    @property
    def is_right(self):
        """NaN is within no bound."""
        return self.is_greedy and all(
            ours <= FACTORS[name.split()[-1]] * theirs
            for name, (ours, theirs) in self.errors.items()
        )

    def __str__(self):
        ratios = (f"{name} {ours / theirs:.2f}" for name, (ours, theirs) in self.errors.items())
        remark = "" if self.is_greedy else "; a greedy token was not the likeliest"
        return f"of transformers' error: {', '.join(ratios)}{remark}"


def check(stage, what, *operands, **rounding):
    accuracy = compare(*operands, **rounding)
    stage.check(what, str(accuracy), accuracy.is_right, errors=accuracy.errors)


def compare(folder, prompts, wholes, fp8_units=False, fp8_cache=False):
    """With `fp8_units`, activations are rounded to FP8 wherever they meet FP8 weights."""
    narrow = load_reference(folder, torch.bfloat16)
    block = fp8_units and fp8_block(folder)
    # Apart, or the many tokens of prompts would hide a fault in decoding.
    errors = {"prefill": [], "decode": []}
    for prompt, whole in zip(prompts, wholes, strict=True):
        context = prompt + [token % VOCABULARY for token in whole.token_ids[:-1]]
        exact = reference_logits(folder, context).log_softmax(-1)
        with torch.no_grad(), Fp8Activations(narrow, block) if block else nullcontext():
            cache = Fp8Cache() if fp8_cache else None
            theirs = narrow(torch.tensor([context]), past_key_values=cache).logits[0]
        theirs = theirs.float().log_softmax(-1)
        scored = [*enumerate(whole.prompt_logprobs), *enumerate(whole.logprobs, len(prompt) - 1)]
        for position, entry in scored:
            phase = "prefill" if position < len(prompt) else "decode"
            errors[phase].append(_errors(entry, exact[position], theirs[position]))

    figures = {}
    for phase, pairs in errors.items():
        figures[f"{phase} median"] = tuple(torch.stack(pairs).quantile(0.5, dim=0).tolist())
    # A near tie between experts may go either way, and moves a token by far more than rounding.
    if not getattr(narrow.config, "num_experts_per_tok", 0):
        figures["max"] = tuple(torch.stack(errors["prefill"] + errors["decode"]).amax(0).tolist())
    entries = [entry for whole in wholes for entry in whole.logprobs]
    return Accuracy(figures, all(entry.logprob >= entry.top[0].logprob for entry in entries))


def _errors(entry, exact, theirs):
    """Ours and theirs at one position: each a root mean square over the tokens that we scored."""
    scored = [entry, *entry.top]
    ids = [each.token_id % VOCABULARY for each in scored]  # A faulty kernel's may be anything.
    both = torch.stack([torch.tensor([each.logprob for each in scored]), theirs[ids]])
    return (both - exact[ids]).square().mean(1).sqrt()


def fp8_block(folder):
    """How many inputs share a scale, or 0 if the checkpoint's weights are not FP8."""
    config = json.loads((folder / "config.json").read_text()).get("quantization_config")
    return config.get("weight_block_size", [1, 1 << 30])[1] if config else 0


def round_to_fp8(x, block):
    """With a scale for each token and `block` inputs, which makes them span FP8's range."""
    parts = x.float().split(block, dim=-1)
    scales = [part.abs().amax(-1, keepdim=True).clamp(min=1e-20) / FP8_MAX for part in parts]
    rounded = [(p / scale).to(FP8).float() * scale for p, scale in zip(parts, scales, strict=True)]
    return torch.cat(rounded, dim=-1).to(x.dtype)


class Fp8Activations(TorchFunctionMode):
    """Not hooks, since an expert's projections are no modules."""

    def __init__(self, model, block):
        super().__init__()
        self._block = block
        self._plain = {id(model.get_output_embeddings().weight)}
        self._plain |= {id(p) for name, p in model.named_parameters() if ".gate.weight" in name}

    def __torch_function__(self, function, types, args=(), kwargs=None):
        if function is functional.linear and id(args[1]) not in self._plain:
            args = round_to_fp8(args[0], self._block), *args[1:]
        return function(*args, **kwargs or {})


class Fp8Cache(transformers.DynamicCache):
    def update(self, keys, values, *rest, **options):
        rounded = (x.clamp(-FP8_MAX, FP8_MAX).to(FP8).to(x.dtype) for x in (keys, values))
        return super().update(*rounded, *rest, **options)
