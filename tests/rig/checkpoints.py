"""Tiny random checkpoints, saved by transformers as a user's would be."""

import json

import torch
import transformers
from safetensors.torch import load_file, save_file
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers

SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"
GPT2 = "openai-community/gpt2"

VOCABULARY = 331  # a prime, so that no rank count splits it evenly
END = 0
PROSE = (
    "The router holds every request's tokens, and the shards hold nothing but weights and a cache. "
    "When a shard dies, its streams pause, and then they go on where they were. Café, 東京, 🙂! "
)
TEMPLATE = (
    "{% for m in messages %}"
    "{% if m.role == 'narrator' %}{{ raise_exception('no narrators') }}{% endif %}"
    "<|turn|>{{ m.role }}: {{ m.content }}<|end|>{% endfor %}"
    "{% if add_generation_prompt %}<|turn|>assistant:{% endif %}"
)


def byte_level_tokenizer():
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    trainer = trainers.BpeTrainer(
        vocab_size=VOCABULARY,
        special_tokens=["<|end|>", "<|turn|>"],
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    tokenizer.train_from_iterator([PROSE], trainer)
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=tokenizer, eos_token="<|end|>", chat_template=TEMPLATE
    )


def save_llama(
    folder, dtype=torch.float32, max_shard_size="1GB", spread=0.2, kind="llama", **overrides
):
    """Or any other `kind` of model whose config has Llama's words."""
    shape = {
        "hidden_size": 72,
        "intermediate_size": 101,
        "num_hidden_layers": 2,
        "num_attention_heads": 9,
        "num_key_value_heads": 3,
        "max_position_embeddings": 2048,
        "tie_word_embeddings": False,
    }
    return _save(kind, shape | overrides, folder, dtype, max_shard_size, spread)


def save_gpt2(folder, dtype=torch.float32, spread=0.2, **overrides):
    shape = {"n_embd": 48, "n_layer": 2, "n_head": 3, "n_positions": 257}
    return _save("gpt2", shape | overrides, folder, dtype, "1GB", spread)


def auto_class(config):
    has_eyes = hasattr(config, "vision_config")
    return getattr(transformers, f"AutoModelFor{'ImageTextToText' if has_eyes else 'CausalLM'}")


def edit_config(folder, file="config.json", **changes):
    path = folder / file
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def edit_weights(folder, change, file="model.safetensors"):
    """`change` alters the dictionary of tensors in place."""
    tensors = {name: tensor.clone() for name, tensor in load_file(folder / file).items()}
    change(tensors)
    save_file(tensors, folder / file, {"format": "pt"})


_TOKENS = {"vocab_size": VOCABULARY, "bos_token_id": END, "eos_token_id": END}


def _save(kind, options, folder, dtype, max_shard_size, spread):
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(kind, **_TOKENS | options)
    return save_random(
        transformers.AutoModelForCausalLM.from_config(config), folder, dtype, max_shard_size, spread
    )


def save_random(model, folder, dtype=torch.float32, max_shard_size="1GB", spread=0.2):
    # Transformers starts norms at one and biases at zero, which would hide their being ignored.
    for parameter in model.parameters():
        is_gain = parameter.ndim == 1 and bool((parameter == 1).all())
        parameter.data.normal_(mean=float(is_gain), std=spread)
    for name, buffer in model.named_buffers():
        if name.endswith(("e_score_correction_bias", "layer_scalar")):
            buffer += spread * torch.randn(buffer.shape)
    model.to(dtype).save_pretrained(folder, max_shard_size=max_shard_size)
    byte_level_tokenizer().save_pretrained(folder)
    return folder
