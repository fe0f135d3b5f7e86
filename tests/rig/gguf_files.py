"""GGUF files, written by their makers' library as llama.cpp's converter writes them.

`twin_of` gives the same weights back as a plain checkpoint, by that library's own dequantizing.
"""

import json
import re
import shutil
import subprocess
from pathlib import Path

import gguf
import numpy as np
import pytest
import torch
import transformers
from safetensors.torch import load_file

from tests.rig.checkpoints import edit_weights

Type = gguf.GGMLQuantizationType
ARCHITECTURES = {"mistral": "llama", "mixtral": "llama", "qwen3_moe": "qwen3moe"}
K_FACTORS = {"Q4_K": slice(0, 4), "Q5_K": slice(0, 4), "Q6_K": slice(208, 210)}
EXPERT = re.compile(r"(?<=experts\.)(\d+)\.")

needs_llama_cpp = pytest.mark.skipif(
    not shutil.which("llama-quantize"), reason="needs llama.cpp's llama-quantize"
)


def llama_quantize(source, target, kind):
    subprocess.run(["llama-quantize", source, target, kind], check=True, capture_output=True)
    return target


def encode(values, kind):
    """The library cannot make K-quants, so they get random blocks of about the right size."""
    if kind not in K_FACTORS:
        return gguf.quantize(values, Type[kind])
    dice, shape = (
        np.random.default_rng(values.size),
        gguf.quant_shape_to_byte_shape(values.shape, Type[kind]),
    )
    blocks = dice.integers(256, size=(values.size // 256, gguf.GGML_QUANT_SIZES[Type[kind]][1]))
    blocks, size = (
        blocks.astype(np.uint8),
        values.std() / {"Q4_K": 200, "Q5_K": 400, "Q6_K": 1300}[kind],
    )
    factors = {"Q4_K": [1, 7.5], "Q5_K": [1, 15.5], "Q6_K": [1]}[kind]
    factors = size * dice.uniform(0.7, 1.3, (len(blocks), 1)) * factors
    blocks[:, K_FACTORS[kind]] = factors.astype(np.float16).view(np.uint8)
    return blocks.reshape(shape)


class Converter:
    def __init__(self, folder):
        self.folder, self.config = Path(folder), transformers.AutoConfig.from_pretrained(folder)
        kind = self.config.model_type
        self.architecture = ARCHITECTURES.get(kind, kind)
        [enum] = [k for k, name in gguf.MODEL_ARCH_NAMES.items() if name == self.architecture]
        self._names = gguf.TensorNameMap(enum, self.config.num_hidden_layers)
        width, heads = self.config.hidden_size, self.config.num_attention_heads
        self.head_size = getattr(self.config, "head_dim", None) or width // heads

    def name(self, theirs):
        return self._names.get_name(EXPERT.sub("", theirs), try_suffixes=[".weight", ".bias"])

    def turn(self, name, tensor, back=False):
        if self.architecture == "llama" and re.search(r"[qk]_proj", name):
            pairs = (self.head_size // 2, 2) if back else (2, self.head_size // 2)
            return tensor.unflatten(0, (-1, *pairs)).transpose(1, 2).flatten(0, 2)
        if self.architecture == "gemma2" and name.endswith("norm.weight"):
            return tensor - 1 if back else tensor + 1
        is_conv1d = self.architecture == "gpt2" and ".h." in name and tensor.ndim == 2
        return tensor.T if is_conv1d else tensor

    def write(self, path, kind="F32", change=lambda writer: None, pre="gpt-2", **options):
        """`kind` is the matrices' type, or a function from a tensor's name to its type."""
        writer, stacks = gguf.GGUFWriter(path, self.architecture, **options), {}
        self._describe(writer)
        self._add_tokenizer(writer, pre)
        tensors = load_file(self.folder / "model.safetensors")
        for name in sorted(tensors, key=lambda name: int((EXPERT.findall(name) or [0])[0])):
            stacks.setdefault(self.name(name), []).append(self.turn(name, tensors[name].float()))
        for name, stack in stacks.items():
            values = (torch.stack(stack) if "_exps" in name else stack[0]).contiguous().numpy()
            stays = values.ndim == 1 or re.search("gate_inp|position_embd", name)
            own = "F32" if stays else kind(name) if callable(kind) else kind
            writer.add_tensor(name, encode(values, own), raw_dtype=Type[own])
        change(writer)
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_tensors_to_file()
        writer.close()
        return path

    def twin_of(self, path, folder):
        stored = {each.name: each for each in gguf.GGUFReader(path).tensors}

        def replace(tensors):
            for name in tensors:
                tensor = stored[self.name(name)]
                values = torch.tensor(gguf.dequantize(tensor.data, tensor.tensor_type))
                values = values[int(expert[1])] if (expert := EXPERT.search(name)) else values
                tensors[name] = self.turn(name, values, back=True).contiguous()

        edit_weights(shutil.copytree(self.folder, folder), replace)
        return folder

    def _describe(self, writer):
        config = self.config
        writer.add_context_length(config.max_position_embeddings)
        writer.add_block_count(config.num_hidden_layers)
        writer.add_embedding_length(config.hidden_size)
        writer.add_head_count(config.num_attention_heads)
        if self.architecture == "gpt2":
            writer.add_feed_forward_length(config.n_inner or 4 * config.n_embd)
            writer.add_layer_norm_eps(config.layer_norm_epsilon)
            return
        writer.add_feed_forward_length(config.intermediate_size)
        writer.add_head_count_kv(config.num_key_value_heads)
        writer.add_key_length(self.head_size)
        writer.add_value_length(self.head_size)
        writer.add_rope_dimension_count(self.head_size)
        writer.add_layer_norm_rms_eps(config.rms_norm_eps)
        writer.add_rope_freq_base(config.rope_parameters["rope_theta"])
        for field, add in {
            "num_local_experts": writer.add_expert_count,
            "num_experts_per_tok": writer.add_expert_used_count,
            "moe_intermediate_size": writer.add_expert_feed_forward_length,
            "attn_logit_softcapping": writer.add_attn_logit_softcapping,
            "final_logit_softcapping": writer.add_final_logit_softcapping,
        }.items():
            if value := getattr(config, field, None):
                add(value)
        if self.architecture == "gemma2":
            writer.add_sliding_window(config.sliding_window)

    def _add_tokenizer(self, writer, pre):
        saved = json.loads((self.folder / "tokenizer.json").read_bytes())
        kinds = {each["id"]: 3 if each["special"] else 4 for each in saved["added_tokens"]}
        vocabulary = saved["model"]["vocab"] | {
            t["content"]: t["id"] for t in saved["added_tokens"]
        }
        writer.add_tokenizer_model("gpt2")
        writer.add_tokenizer_pre(pre)
        writer.add_token_list(sorted(vocabulary, key=vocabulary.get))
        writer.add_token_types([kinds.get(index, 1) for index in range(len(vocabulary))])
        gguf.SpecialVocab(self.folder, load_merges=True).add_to_gguf(writer, quiet=True)
