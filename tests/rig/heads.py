"""What an EAGLE-3 head or an MTP layer drafts, by the published designs, with no cache.

Row i of a head reads the target's state at position i and the token at position i + 1, and predicts
the token at i + 2. Past the target's last state, it reads its own output from the row before.

Weights and states are float64. Inside transformers' layers, norms and RoPE angles are still
float32, so results are good to about 1e-5.
"""

import copy
import json
from pathlib import Path

import torch
import transformers
from safetensors.torch import load_file
from torch.nn.functional import linear, silu
from transformers.models.llama.modeling_llama import LlamaRotaryEmbedding

from tests.rig.eagle_checkpoints import ABSENT, FORMATS, eagle3
from tests.rig.mtp_checkpoints import MTP_FAMILIES, stack_experts, with_mtp
from tests.rig.oracle import load_reference

__all__ = ["ABSENT", "FORMATS", "MTP_FAMILIES", "draft_logits", "eagle3", "reference", "with_mtp"]


def draft_logits(target_folder, head_folder, tokens, drafts):
    """Row j predicts the token after `tokens + drafts[:j]`, over the target's vocabulary.

    The target has computed all of `tokens` but the last. With no `head_folder`, its own MTP layer
    drafts.
    """
    return reference(target_folder, head_folder)(tokens, drafts)


def reference(target_folder, head_folder):
    """`draft_logits` as a function of tokens and drafts, which loads the models only once."""
    target = load_reference(target_folder, torch.float64)
    head = _Eagle3(Path(head_folder), target) if head_folder else _Mtp(Path(target_folder), target)

    @torch.no_grad()
    def logits(tokens, drafts):
        states, rows = head.target_states(torch.tensor([list(tokens[:-1])])), []
        for count in range(len(drafts) + 1):
            row, recycled = head.last_row(torch.tensor([*tokens[1:], *drafts[:count]]), states)
            rows.append(row)
            states = torch.cat([states, recycled[None]])
        return torch.stack(rows)

    return logits


def _read_weights(folder):
    if (pickled := folder / "pytorch_model.bin").exists():
        tensors = torch.load(pickled, weights_only=True)
    else:
        tensors = load_file(folder / "model.safetensors")
    return {name: t.double() if t.is_floating_point() else t for name, t in tensors.items()}


def _rms_norm(x, gain, epsilon):
    return gain * x / (x.square().mean(-1, keepdim=True) + epsilon).sqrt()


def tapped_boundaries(config, layers):
    """Boundary k is the residual stream after k of the target's `layers`: the input of layer k."""
    if ids := config.get("eagle_aux_hidden_state_layer_ids"):
        return sorted(ids)
    if ids := config.get("eagle_config", {}).get("eagle_aux_hidden_state_layer_ids"):
        # SpecForge counts outputs, and its lists start at 1. Others put boundaries in the same
        # field. SGLang tells the two apart by the first id.
        return sorted(index + (ids[0] == 1) for index in ids)
    return [2, layers // 2, layers - 3]


class _Eagle3:
    def __init__(self, folder, target):
        config = json.loads((folder / "config.json").read_text())
        layer = {"model_type": "llama"} | config.get("transformer_layer_config", config)
        self.layer = transformers.AutoConfig.for_model(**layer)
        self.target = target
        self.taps = tapped_boundaries(config, target.config.get_text_config().num_hidden_layers)
        self.options = {
            "norm_before_residual": "speculators_model_type" in config,
            "use_aux_hidden_state": True,
            **config,
            **config.get("eagle_config", {}),
        }
        stored = _read_weights(folder)
        self.weights = {
            # The bare table: a head does not scale its embeddings, even where its target does.
            "embed_tokens.weight": target.get_input_embeddings().weight,
            "lm_head.weight": target.get_output_embeddings().weight,
        } | {name.replace("midlayer.", "layers.0."): tensor for name, tensor in stored.items()}
        self.rope = LlamaRotaryEmbedding(self.layer)  # for its frequencies, scaled as configured

    def target_states(self, token_ids):
        output = self.target.base_model(
            token_ids, use_cache=False, output_hidden_states=True, tie_last_hidden_states=False
        )
        if not self.options["use_aux_hidden_state"]:
            return output.last_hidden_state[0]
        joined = torch.cat([output.hidden_states[tap][0] for tap in self.taps], dim=-1)
        if self.options.get("norm_before_fc"):
            joined = self._norm("input_norm", joined)
        if self.options.get("fc_norm"):
            parts = enumerate(joined.chunk(len(self.taps), dim=-1))
            joined = torch.cat([self._norm(f"fc_norm.{n}", part) for n, part in parts], dim=-1)
        return self._linear("fc", joined)

    def last_row(self, token_ids, states):
        """The logits of the last row, and the state that the next row reads."""
        embedded = self.weights["embed_tokens.weight"][token_ids]
        normed = self._norm("layers.0.hidden_norm", states)
        x = normed if self.options["norm_before_residual"] else states
        for index in range(self.layer.num_hidden_layers):
            at = f"layers.{index}"
            if index == 0:
                read = torch.cat([self._norm(f"{at}.input_layernorm", embedded), normed], dim=-1)
            else:
                read = self._norm(f"{at}.input_layernorm", x)
            x = x + self._attention(f"{at}.self_attn", read)
            x = x + self._mlp(f"{at}.mlp", self._norm(f"{at}.post_attention_layernorm", x))
        final = self._norm("norm", x[-1])
        recycled = final if self.options.get("norm_output") else x[-1]
        return self._in_target_vocabulary(self._linear("lm_head", final)), recycled

    def _in_target_vocabulary(self, logits):
        """`d2t` holds the distance from each draft id to its target id."""
        vocabulary = self.target.config.get_text_config().vocab_size
        spread = torch.full((vocabulary,), -torch.inf, dtype=torch.float64)
        spread[torch.arange(len(logits)) + self.weights.get("d2t", 0)] = logits
        return spread

    def _attention(self, at, x):
        size = self.layer.head_dim
        q, k, v = (self._linear(f"{at}.{n}_proj", x).unflatten(-1, (-1, size)) for n in "qkv")
        if self.layer.model_type == "qwen3":
            q, k = self._norm(f"{at}.q_norm", q), self._norm(f"{at}.k_norm", k)
        group = q.shape[1] // k.shape[1]
        k, v = (each.repeat_interleave(group, dim=1) for each in (k, v))
        scores = torch.einsum("ihd,jhd->hij", self._rotated(q), self._rotated(k)) / size**0.5
        future = torch.ones(len(x), len(x), dtype=torch.bool).triu(1)
        shares = scores.masked_fill(future, -torch.inf).softmax(-1)
        return self._linear(f"{at}.o_proj", torch.einsum("hij,jhd->ihd", shares, v).flatten(1))

    def _rotated(self, x):
        """Each head's two halves are the real and imaginary parts."""
        angles = torch.arange(len(x))[:, None, None] * self.rope.inv_freq.double()
        turned = torch.complex(*x.chunk(2, dim=-1)) * (1j * angles).exp()
        return torch.cat([turned.real, turned.imag], dim=-1) * self.rope.attention_scaling

    def _mlp(self, at, x):
        gated = silu(self._linear(f"{at}.gate_proj", x)) * self._linear(f"{at}.up_proj", x)
        return self._linear(f"{at}.down_proj", gated)

    def _linear(self, name, x):
        return linear(x, self.weights[f"{name}.weight"], self.weights.get(f"{name}.bias"))

    def _norm(self, name, x):
        return _rms_norm(x, self.weights[f"{name}.weight"], self.layer.rms_norm_eps)


class _Mtp:
    """States are taken after the final norm, both the target's and the layer's own.

    The first row keeps its embedding, as in SGLang and transformers. vLLM zeroes it for DeepSeek.
    """

    def __init__(self, folder, target):
        self.target, config = target, copy.deepcopy(target.config.get_text_config())
        stored = _read_weights(twin if (twin := folder / "twin").exists() else folder)
        if "mtp.fc.weight" in stored:
            layer = _under("mtp.layers.0.", stored)
            names = "pre_fc_norm_embedding", "pre_fc_norm_hidden", "fc", "norm"
            enorm, hnorm, self.projection, norm = (stored[f"mtp.{name}.weight"] for name in names)
            self.gains = 1 + enorm, 1 + hnorm  # Qwen stores a gain as its distance from one.
            config.update({"layer_types": ["full_attention"], "mlp_only_layers": []})
        else:
            layer = _under(f"model.layers.{config.num_hidden_layers}.", stored)
            names = "enorm", "hnorm", "eh_proj", "shared_head.norm"
            *self.gains, self.projection, norm = (layer.pop(f"{name}.weight") for name in names)
            for copied in "embed_tokens.weight", "shared_head.head.weight":
                layer.pop(copied, None)
            config.first_k_dense_replace = 0

        # The rest is a model of the target's family with one layer, from embeddings to final norm.
        config.num_hidden_layers = 1
        stack_experts(layer, "mlp.experts")
        self.model = type(target.get_decoder())(config).double().eval()
        self.model.load_state_dict(
            {"embed_tokens.weight": target.get_input_embeddings().weight, "norm.weight": norm}
            | {f"layers.0.{name}": tensor for name, tensor in layer.items()}
        )

    def target_states(self, token_ids):
        return self.target.get_decoder()(token_ids, use_cache=False).last_hidden_state[0]

    def last_row(self, token_ids, states):
        """The logits of the last row, and the state that the next row reads."""
        halves = zip((self.model.embed_tokens(token_ids), states), self.gains, strict=True)
        epsilon = self.model.config.rms_norm_eps
        joined = torch.cat([_rms_norm(x, gain, epsilon) for x, gain in halves], dim=-1)
        output = self.model(inputs_embeds=linear(joined, self.projection)[None], use_cache=False)
        final = output.last_hidden_state[0, -1]
        return self.target.get_output_embeddings()(final), final


def _under(prefix, tensors):
    return {name.removeprefix(prefix): t for name, t in tensors.items() if name.startswith(prefix)}
