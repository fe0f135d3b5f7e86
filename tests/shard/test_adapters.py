"""LoRA adapters against peft."""

import shutil
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from safetensors.torch import load_file, save_file

from shardline.outputs import join
from shardline_shard.errors import StartError
from tests.rig import oracle
from tests.rig.checkpoints import edit_config, edit_weights
from tests.rig.families import FAMILIES, save_adapter
from tests.rig.faults import FaultyServer
from tests.rig.local import LocalEngine
from tests.rig.tiny import save_tiny

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:peft")

SCORED = {"temperature": 0, "logprobs": 3, "prompt_logprobs": 2}
WEIGHTS = "adapter_model.safetensors"
FULL = pytest.mark.full


@pytest.fixture(scope="module")
def adapters(llama, tmp_path_factory):
    styles = {
        "all": {},
        "narrow": {"r": 2, "target_modules": ["q_proj", "v_proj"], "layers_to_transform": 0},
        "odd": {
            "target_modules": ["k_proj", "down_proj", "embed_tokens", "lm_head"],
            "use_rslora": True,
            "rank_pattern": {"k_proj": 19},
            "alpha_pattern": {r"layers\.0\.mlp\.down_proj": 1},
        },
    }
    return {
        name: save_adapter(tmp_path_factory.mktemp(f"lora {name}"), llama, seed, **style)
        for seed, (name, style) in enumerate(styles.items())
    }


def flags(adapters):
    return [f"{name}={folder}" for name, folder in adapters.items()]


@pytest.mark.parametrize(
    ("kernels", "ranks"),
    [("auto", 1), ("auto", 2), ("auto", 3)]
    + [pytest.param("triton", n, marks=[FULL, pytest.mark.triton]) for n in (1, 2, 3)],
)
def test_adapters_and_the_base_in_one_batch_agree_with_peft(llama, adapters, kernels, ranks):
    engine = LocalEngine(llama, ranks=ranks, lora=flags(adapters), kernels=kernels)
    prompt, tokens = (oracle.random_prompt(40), 8) if kernels == "auto" else ([5, 6, 7], 2)
    sources = {"": llama} | adapters
    requests = [engine.request(prompt, model=name, max_tokens=tokens, **SCORED) for name in sources]
    for source, whole in zip(sources.values(), engine.run(requests), strict=True):
        oracle.assert_agrees(source, prompt, whole)


@pytest.mark.parametrize(
    ("family", "targets"),
    [
        ("gpt2", ["c_attn", "c_proj", "c_fc"]),
        ("gemma2", ["q_proj", "up_proj", "embed_tokens"]),
        ("opt, norms after", ["v_proj", "fc1", "project_in", "project_out"]),
        ("mixtral", ["q_proj", "o_proj"]),
        ("llama fp8, channels", "all-linear"),
        (
            "deepseek fp8, yarn",
            ["q_a_proj", "q_b_proj", "kv_a_proj_with_mqa", "kv_b_proj", "o_proj"],
        ),
        ("qwen3 next", ["in_proj_qkvz", "in_proj_ba", "out_proj", "q_proj"]),
        pytest.param("qwen3.5", "all-linear", marks=FULL),
        pytest.param("phi3", "all-linear", marks=FULL),
        pytest.param("gemma3", "all-linear", marks=FULL),
        pytest.param("gemma4, shared kv", "all-linear", marks=FULL),
        pytest.param("gemma4, experts", ["k_proj", "o_proj"], marks=FULL),
        pytest.param("gpt-oss", ["q_proj", "o_proj"], marks=FULL),
        pytest.param("glm4 moe", ["v_proj", "o_proj"], marks=FULL),
        pytest.param("llama4", ["q_proj", "up_proj"], marks=FULL),
    ],
)
def test_adapters_of_other_families_agree_with_peft(tmp_path, family, targets):
    base, prompt = FAMILIES[family](tmp_path / "base"), oracle.random_prompt(20)
    adapter = save_adapter(tmp_path / "adapter", base, target_modules=targets)
    engine = LocalEngine(base, ranks=2, lora=[f"a={adapter}"])
    oracle.assert_agrees(adapter, prompt, engine.generate(prompt, model="a", **SCORED))


def test_an_adapter_of_a_multimodal_model_may_also_adapt_its_tower(tmp_path):
    base, prompt = save_tiny(tmp_path / "base", "gemma3"), oracle.random_prompt(20)
    adapter = save_adapter(tmp_path / "adapter", base, target_modules=["q_proj"])
    engine = LocalEngine(base, lora=[f"a={adapter}"])
    oracle.assert_agrees(adapter, prompt, engine.generate(prompt, model="a", **SCORED))


def test_bits_depend_neither_on_other_adapters_nor_on_their_cached_pages(llama, adapters):
    prompt, options = oracle.random_prompt(50), {"temperature": 0, "logprobs": 1}
    shared = LocalEngine(llama, lora=flags(adapters))
    for name in ("all", "", "odd", "narrow"):
        alone = LocalEngine(llama, lora=flags({name: adapters[name]}) if name else [])
        expected = alone.generate(prompt, model=name, **options)
        assert shared.generate(prompt, model=name, **options) == expected


def test_an_adapter_may_be_a_pickle_and_append_tokens(llama, adapters, tmp_path, caplog):
    folder, prompt = shutil.copytree(adapters["odd"], tmp_path / "a"), oracle.random_prompt(20)
    tensors = load_file(folder / WEIGHTS)
    for name, tensor in tensors.items():
        if "embedding_A" in name:
            tensors[name] = torch.cat([tensor, torch.ones(len(tensor), 4)], dim=1)
        elif "base_layer" in name or "lm_head.lora_B" in name:
            tensors[name] = torch.cat([tensor, torch.ones(4, tensor.shape[1])])
    torch.save(tensors, folder / "adapter_model.bin")
    (folder / WEIGHTS).unlink()
    whole = LocalEngine(llama, ranks=2, lora=[f"a={folder}"]).generate(prompt, model="a", **SCORED)
    oracle.assert_agrees(adapters["odd"], prompt, whole)
    assert "adds 4 tokens to lm_head" in caplog.text


def test_an_adapter_of_a_model_that_was_given_a_pad_token_is_served(llama, tmp_path):
    import peft

    base, prompt = oracle.load_reference(llama, torch.float32), oracle.random_prompt(9)
    base.resize_token_embeddings(base.config.vocab_size + 1)
    model = peft.get_peft_model(base, peft.LoraConfig(init_lora_weights=False))
    model.save_pretrained(tmp_path / "resized")
    model.save_pretrained(tmp_path / "plain", save_embedding_layers=False)
    assert "base_model.model.lm_head.weight" in load_file(tmp_path / "resized" / WEIGHTS)
    engine = LocalEngine(llama, ranks=2, lora=[f"a={tmp_path / 'resized'}"])
    oracle.assert_agrees(tmp_path / "plain", prompt, engine.generate(prompt, model="a", **SCORED))


def test_an_adapter_of_internlm2s_wqkv_agrees_with_its_merged_weights(tmp_path):
    base, prompt = FAMILIES["internlm2"](tmp_path / "base"), oracle.random_prompt(9)
    merged, name = shutil.copytree(base, tmp_path / "merged"), "model.layers.1.attention.wqkv"
    generator = torch.Generator().manual_seed(0)
    down, up = (torch.randn(shape, generator=generator) / 5 for shape in [(4, 72), (120, 4)])
    edit_weights(merged, lambda tensors: tensors[f"{name}.weight"].add_(2 * up @ down))
    (adapter := tmp_path / "adapter").mkdir()
    (adapter / "adapter_config.json").write_text('{"peft_type": "LORA", "r": 4, "lora_alpha": 8}')
    pattern = f"base_model.model.{name}.lora_{{}}.weight"
    save_file({pattern.format("A"): down, pattern.format("B"): up}, adapter / WEIGHTS)

    expected = LocalEngine(merged).generate(prompt, **SCORED).logprobs
    whole = LocalEngine(base, ranks=4, lora=[f"a={adapter}"]).generate(prompt, model="a", **SCORED)
    assert [e.logprob for e in whole.logprobs] == pytest.approx(
        [e.logprob for e in expected], abs=1e-3
    )


def change_config(**changes):
    return lambda folder: edit_config(folder, "adapter_config.json", **changes)


def change_weights(change):
    return lambda folder: edit_weights(folder, change, WEIGHTS)


K_UP = "base_model.model.model.layers.0.self_attn.k_proj.lora_B.weight"
K_DOWN = K_UP.replace("_B", "_A")


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (change_config(use_dora=True), "'a' has use_dora True"),
        (change_config(peft_type="IA3"), "peft_type 'IA3'"),
        (change_config(modules_to_save=["norm"]), "modules_to_save"),
        (change_config(init_lora_weights="pissa"), "init_lora_weights 'pissa'"),
        (change_config(use_next_idea=True), "use_next_idea"),
        (change_config(lora_alpha="2r"), "lora_alpha '2r'"),
        (change_config(rank_pattern={"(": 3}), "invalid rank_pattern"),
        (change_config(alpha_pattern=[1]), "invalid alpha_pattern"),
        (change_config(r=5.0), r"lora_embedding_A .* has shape \[4, 331\]"),
        (change_weights(lambda t: t.pop(K_UP)), "'a' has no tensor layers.0.self_attn.k_proj"),
        (change_weights(lambda t: t.pop(K_DOWN)), "'a' has no tensor layers.0.self_attn.k_proj"),
        (change_weights(lambda t: [t.pop(K_UP), t.pop(K_DOWN)]), "but target_modules has it"),
        (change_weights(lambda t: t.update(extra=t[K_UP].clone())), "no use for, such as extra"),
        (change_weights(lambda t: t.clear()), "'a' has no tensors"),
        (lambda folder: (folder / WEIGHTS).unlink(), "has no weights"),
    ],
)
def test_an_adapter_that_cannot_be_served_is_refused(llama, adapters, tmp_path, damage, message):
    damage(folder := shutil.copytree(adapters["odd"], tmp_path / "a"))
    with pytest.raises(StartError, match=message):
        LocalEngine(llama, lora=[f"a={folder}"])


def test_streams_keep_their_adapters_when_a_shard_dies(llama, adapters):
    prompt, options = oracle.random_prompt(40), {"max_tokens": 20, "ignore_eos": True, **SCORED}
    arguments = [word for flag in flags(adapters) for word in ("--lora", flag)]
    sources = {"": llama} | adapters
    with FaultyServer(llama, "--tp", 2, *arguments, armed=[(50, 0)]) as server:

        def complete(name):
            return join(server.client.generate(prompt, model=name, **options))

        with ThreadPoolExecutor(len(sources)) as pool:
            wholes = list(pool.map(complete, sources))
        server.wait_until_ready(after_epoch=1)
    for source, whole in zip(sources.values(), wholes, strict=True):
        oracle.assert_agrees(source, prompt, whole)
